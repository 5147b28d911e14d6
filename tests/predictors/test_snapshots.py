"""A `Draws` never changes, can be copied, and serves many threads at once."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from tests.engine.graphs import Centre
from tests.helpers import assert_same, cnn, compiled, images, normal, served

stock = keras.layers


def results(draws, x):
    return [draws.predict_distribution(part).mean for part in (x, x[:1])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.add(stock.Rescaling(5.0)),
        lambda net: net.pop(),
        lambda net: setattr(net.layers[0], "activation", keras.activations.tanh),
        lambda net: net.set_weights([w + 1 for w in net.get_weights()]),
    ],
    ids=["add", "pop", "activation", "weights"],
)
def test_no_later_change_reaches_the_draws_or_their_file(change, tmp_path):
    net, (x, _) = cnn(), images(4)
    net.add(stock.Dense(3))
    model = bc.BayesianModel(net)
    expected, draws = results(model.draw(4, seed=0), x), model.draw(4, seed=0)
    change(net)
    draws.save(tmp_path / "draws.h5")
    draws.export(tmp_path / "served")
    assert_same(results(draws, x), expected)
    assert_same(results(bc.Draws.load(tmp_path / "draws.h5"), x), expected)
    assert_same(served(tmp_path / "served", x)["mean"], expected[0])
    assert np.abs(results(model.draw(4, seed=0), x)[0] - expected[0]).max() > 1e-3


def test_a_learned_noise_scale_is_part_of_the_snapshot():
    model, (x, _) = compiled(cnn(), "gaussian", rate=0.1), images(4)
    draws = model.draw(4)
    before = draws.predict_distribution(x).aleatoric
    model.fit(x, normal(4, 3) * 5, epochs=3, verbose=0)
    assert_same(draws.predict_distribution(x).aleatoric, before)
    assert model.predict_distribution(x).aleatoric.min() > before.max()


class Unregistered(stock.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.slow
@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
@pytest.mark.parametrize("budget", [2**30, 2**10])
def test_draws_can_be_copied_and_pickled(copied, budget):
    net, (x, _) = cnn(members=2), images(4)
    net.add(Unregistered())
    draws = bc.BayesianModel(net).draw(4, seed=0, memory_budget=budget)
    draws.diagnostics["r_hat"] = 1.5
    new = copied(draws)
    assert_same(results(new, x), results(draws, x))
    assert (list(new.origin), new.diagnostics) == ([0, 1, 0, 1], {"r_hat": 1.5})


def residual(is_known):
    """oneDNN would fuse each block's convolution and addition into a kernel that has state."""
    inputs = keras.Input((8, 8, 4))
    x = stock.Conv2D(8, 3, padding="same")(inputs)
    for conv in (stock.Conv2D, bc.layers.Conv2D, bc.layers.Conv2D):
        branch = conv(8, 3, padding="same", activation="relu")(x)
        x = stock.ReLU()(stock.Add()([conv(8, 3, padding="same")(branch), x]))
    x = stock.GlobalAveragePooling2D()(x if is_known else x + Centre()(x))
    return bc.BayesianModel(keras.Model(inputs, bc.layers.Dense(3)(x)))


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("is_known", [True, False])
def test_four_threads_get_the_serial_result(is_known, exported, tmp_path):
    draws = residual(is_known).draw(4, seed=0)
    batches = [normal(1 + seed % 3, 8, 8, 4, seed=seed) for seed in range(8)]
    expected = [draws.predict_distribution(x).mean for x in batches]
    if exported:
        draws.export(tmp_path)
        model = tf.saved_model.load(tmp_path)

    def error(index):
        x = batches[index % 8]
        mean = model.serve(x)["mean"] if exported else draws.predict_distribution(x).mean
        return np.abs(mean - expected[index % 8]).max()

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, range(2000 if is_known else 400))) < 1e-5


def test_threads_may_be_the_first_to_call():
    model, batches = residual(False), [normal(2, 8, 8, 4, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: model.predict(x, draws=4, seed=0), batches))
    assert_same(found, [model.predict(x, draws=4, seed=0) for x in batches])
