"""One of the two workers that `test_workers.py` starts."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.helpers import assert_same, cnn, images

(x, y), (x_held, y_held) = images(25), images(14)


def fitted(strategy):
    """Nearly without noise, so that workers must match one process."""
    with strategy.scope():
        net = cnn(posterior=bc.posteriors.MeanField(1e-7), kernel_regularizer="l2")
        for variable in net.weights:
            if variable.name == "kernel_mean":
                variable.assign(np.random.default_rng(0).normal(0, 0.1, variable.shape))
        model = bc.BayesianModel(net, dataset_size=24)
        model.compile(keras.optimizers.SGD(0.1), metrics=["accuracy"])
    options = {"batch_size": 12, "epochs": 2, "shuffle": False, "verbose": 0}
    logs = model.fit(x[:24], y[:24], validation_data=(x_held, y_held), **options).history
    return model, [logs, net.get_weights()]


def everyones(strategy, value):
    each = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(value)[None])
    return strategy.gather(each, axis=0).numpy()


def check_training(strategy, folder):
    model, found = fitted(strategy)
    assert_same(found, fitted(tf.distribute.get_strategy())[1], 1e-4)
    with pytest.raises(ValueError, match="class indices"):
        model.fit(x[:4], y[:4] + np.array([0, 0, 0, 9]), shuffle=False, verbose=0)
    assert_same(model.network.get_weights(), found[1], 1e-7)

    with strategy.scope():
        layer = bc.layers.Dense(1, seed=0)
        layer.build((None, 2))
        model = bc.BayesianModel(cnn(normalize=True))
        model.compile(bc.optimizers.IVON())
    outputs = tf.function(lambda: strategy.run(lambda: layer(tf.ones([1, 2]))))()
    assert len(np.unique(strategy.gather(outputs, axis=0))) == strategy.num_replicas_in_sync

    # The last batch leaves replicas without examples.
    checkpoint = keras.callbacks.ModelCheckpoint(folder / "model.keras")
    model.fit(x, y, batch_size=12, epochs=2, callbacks=[checkpoint], verbose=0)
    weights = everyones(strategy, np.concatenate([w.ravel() for w in model.network.get_weights()]))
    assert np.isfinite(weights).all()
    assert (weights == weights[0]).all()
    loaded = keras.saving.load_model(folder / "model.keras")
    assert_same(loaded.network.get_weights(), model.network.get_weights(), 0)
    return model


def check_prediction(strategy, model, index):
    draws, sizes = model.draw(4, seed=0), []
    whole = draws.predict_distribution(x, keep_draws=True)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(12)
    assert_same(draws.predict_distribution(batches, strategy=strategy).mean, whole.mean)
    assert_same(draws.evaluate(batches, strategy=strategy), draws.evaluate(x, y))
    fast = bc.inference.moments(model, x, seed=0)
    found = fast.predict_distribution(x, strategy=strategy)
    assert_same(found.epistemic, fast.predict_distribution(x).epistemic)
    assert not found.is_joint

    class Counting(bc.Draws):
        def predict_distribution(self, x, **options):
            sizes.append(len(x))
            return super().predict_distribution(x, **options)

    counting = Counting(model.network, draws.weights)
    found = counting.predict_distribution(x[:24], keep_draws=True, strategy=strategy)
    assert_same(found.draws, whole.draws[:, :24])
    assert sum(sizes[1:]) == 12

    # Without a seed the workers agree on one, so copies of an example get one answer.
    copies = model.predict(np.stack([x[0]] * 4), strategy=strategy)
    assert_same(copies, copies[::-1])
    with pytest.raises(ValueError, match="same draws"):
        model.draw(4, seed=index).predict_distribution(x, strategy=strategy)
    for differing in (x + index, batches.take(1 + index)):
        with pytest.raises(ValueError, match="same examples"):
            draws.predict_distribution(differing, strategy=strategy)
    with pytest.raises(ValueError if index else RuntimeError, match="must be finite"):
        draws.predict_distribution(x * [1, np.nan][index], strategy=strategy)
    with pytest.raises(ValueError, match="whole dataset"):
        draws.evaluate(strategy.experimental_distribute_dataset(batches), strategy=strategy)


if __name__ == "__main__":
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(task := workers.cluster_resolver.task_id)
    check_prediction(workers, check_training(workers, Path(sys.argv[1])), task)
    print("done")
