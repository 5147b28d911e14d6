"""Scores candidate defaults on validation data, over seeds, on unlike tasks.

python -m benchmarks.defaults [--tasks ...] [--candidates ...] [--seeds 3]
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import bayesconv as bc
from bayesconv import datasets
from benchmarks import fashion, networks, timing


def with_gain(gain):
    """The default posterior, with log-scales that Adam moves `gain` times as fast as means."""
    return type("WithGain", (bc.posteriors.MeanField,), {"_GAIN": gain})()


CANDIDATES = {
    "defaults": {},
    "scale=0.001": {"posterior": bc.posteriors.MeanField(0.001)},
    "scale=0.05": {"posterior": bc.posteriors.MeanField(0.05)},
    "gain=1": {"posterior": with_gain(1.0)},
    "gain=3": {"posterior": with_gain(3.0)},
    "prior=fan-in": {"prior": bc.priors.Normal(2**0.5, fan_in=True)},
    "flipout": {"estimator": "flipout"},
    "local": {"estimator": "local"},
    "kl_weight=0.01": {"kl_weight": 0.01},
}


def digits(size):
    """A part of the training digits, and 347 others of them."""
    (x, y), _ = datasets.digits()
    return x[:size], y[:size], x[1000:], y[1000:]


def signals():
    """The amplitude of a noisy sine of random frequency and phase."""
    rng = np.random.default_rng(0)
    amplitude, frequency, phase = rng.uniform([0, 0.2, 0], [2, 1, 6.3], (1500, 1, 1, 3)).T
    wave = amplitude.T * np.sin(frequency.T * np.arange(32)[:, None] + phase.T)
    x, y = np.float32(wave + 0.5 * rng.normal(size=wave.shape)), amplitude.ravel()
    return x[:500], y[:500], x[500:], y[500:]


def regressor(k, x):
    return k.dense(k.average(k.conv(k.conv(x, 16, 5, relu=True), 16, 5, relu=True)), 1)


# The network, its data, the likelihood, the batch size and the epochs.
TASKS = {
    "small": (networks.reference_cnn, lambda: digits(300), "categorical", 30, 40),
    "resnet20": (networks.resnet, lambda: digits(640), "categorical", 32, 5),
    "small-long": (networks.reference_cnn, lambda: digits(300), "categorical", 30, 600),
    "regression": (regressor, signals, "gaussian", 25, 30),
    "fashion": (networks.reference_cnn, fashion.validation_split, "categorical", 128, 5),
}


def evaluate(task, options, seeds):
    build, load, likelihood, batch_size, epochs = TASKS[task]
    data, scores, model, options = load(), [], None, dict(options)
    kl_weight = options.pop("kl_weight", 1.0)
    keras.config.set_dtype_policy("mixed_bfloat16" if task == "fashion" else "float32")
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        net = networks.bayesian(build, data[0].shape[1:], **options)
        fresh = bc.BayesianModel(net, likelihood, kl_weight=kl_weight)
        if model is None:
            model = fresh
            model.compile("adam")
        else:  # Reusing the traced step saves more time than the small tasks take.
            model.set_weights(fresh.get_weights())
            for variable in model.optimizer.variables:
                if variable.name != "learning_rate":
                    variable.assign(0 * variable)
        # One long epoch, since starting one costs more than a small task's steps.
        size, stream = len(data[0]), tf.data.Dataset.from_tensor_slices(data[:2])
        stream = stream.shuffle(size).repeat(epochs).batch(batch_size, drop_remainder=True)
        bc.set_dataset_size(model, size)
        model.fit(stream, shuffle=False, verbose=0)
        if task == "fashion":
            scores.append(fashion.score(model.draw(16, seed), data)[0])
        else:
            report = bc.metrics.report(
                model.predict_distribution(data[2], 16, seed, verbose=False), data[3]
            )
            scores.append(list(report.values())[:2])
    return " / ".join(f"{value:.4f}" for value in np.mean(scores, 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    timing.print_header("Accuracy or RMSE / NLL (/ ECE / AUROC)", *options.tasks)
    for name in options.candidates:
        cells = (evaluate(task, CANDIDATES[name], options.seeds) for task in options.tasks)
        timing.print_row(name, *cells)


if __name__ == "__main__":
    main()
