"""Quality on Fashion-MNIST's test images.

python -m benchmarks.quality protocol   # All defaults, five epochs, three seeds.
python -m benchmarks.quality recipe     # The best recipe, one seed.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import bayesconv as bc
from benchmarks import fashion, networks, timing


def protocol(data):
    found = []
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        model = bc.BayesianModel(networks.bayesian(networks.reference_cnn, fashion.SHAPE))
        model.compile("adam")
        model.fit(data.x, data.y, batch_size=128, epochs=5, verbose=0)
        scores, _, p = fashion.score(model.draw(32, seed), data)
        found.append(scores)
        timing.print_row(f"seed {seed}", *fashion.cells(found[-1]))
    timing.print_row("mean", *fashion.cells(np.mean(found, 0)))
    fashion.print_conformal_coverage(p, data.y_eval)


def jitter(image, label):
    """A mirror image half of the time, moved by up to a pixel."""
    image = tf.image.random_crop(tf.pad(image, [(1, 1), (1, 1), (0, 0)]), fashion.SHAPE)
    return tf.image.random_flip_left_right(image), label


def fit_recipe(data, epochs=24, batch_size=128):
    """Stock convolutions under a mean-field last layer, with one cycle of learning rate."""
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    layers = [keras.Input(fashion.SHAPE)]
    for depth, pools in [(32, True), (64, False), (64, True), (128, False), (128, False)]:
        layers.append(keras.layers.Conv2D(depth, 3, padding="same", use_bias=False))
        layers += [keras.layers.MaxPooling2D()] * pools
        layers += [bc.layers.BatchNormalization(momentum=0.9), keras.layers.ReLU()]
    layers += [keras.layers.Flatten(), keras.layers.Dropout(0.4), bc.layers.Dense(10)]
    model = bc.BayesianModel(keras.Sequential(layers), dataset_size=len(data.x), kl_weight=0.1)
    steps = len(data.x) // batch_size
    schedule = keras.optimizers.schedules.CosineDecay(
        1e-4, (epochs - 1) * steps, warmup_target=3e-3, warmup_steps=steps
    )
    model.compile(keras.optimizers.AdamW(schedule, weight_decay=0.1))
    batches = tf.data.Dataset.from_tensor_slices((data.x, data.y)).shuffle(len(data.x))
    batches = batches.map(jitter).batch(batch_size, drop_remainder=True).prefetch(2)
    model.fit(batches, epochs=epochs, shuffle=False, verbose=2)
    return model


def recipe(data):
    """Trains without the validation images, on which the recipe is judged."""
    held = fashion.validation_split()
    draws = fit_recipe(held).draw(32, 0)
    for name, split in [("validation", held), ("test", data)]:
        timing.print_row(name, *fashion.cells(fashion.score(draws, split)[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=["protocol", "recipe"])
    run = {"protocol": protocol, "recipe": recipe}[parser.parse_args().run]
    print(timing.machine())
    timing.print_header("", *fashion.SCORES)
    run(fashion.test_split())


if __name__ == "__main__":
    main()
