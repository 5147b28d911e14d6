"""More data never adds doubt: `update`, and a second `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.linalg import hadamard

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal


def test_orthogonal_inputs_give_the_exact_posterior_across_restarts(tmp_path):
    x = np.float32(np.tile(hadamard(8)[:, 1:4] * [0.2, 1, 5], (4, 1)))
    y = x @ np.float32([[1], [-0.5], [0.2]]) + 0.5 * normal(32, 1)
    # The prior itself is the exact posterior of no data.
    options = {"posterior": bc.posteriors.MeanField(1.0), "kernel_initializer": "zeros"}
    net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(1, use_bias=False, **options)])
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(0.5), dataset_size=1)
    for start in range(0, 32, 8):
        model.update(x[start : start + 8], y[start : start + 8]).save(tmp_path / "week.keras")
        model = keras.saving.load_model(tmp_path / "week.keras")
    variance = 1 / (1 + np.square(x).sum(0) / 0.25)[:, None]
    posterior = model.network.layers[0].kernel_posterior
    assert_same(posterior.mean(), variance * (x.T @ y) / 0.25, 1e-3)
    assert_same(posterior.variance() / variance, np.ones((3, 1)), 1e-3)
    assert model.dataset_size == 33


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "network"])
def test_ten_updates_come_close_to_one_fit_and_narrow_the_posterior(kind):
    x = normal(3000, 3)
    y = x @ np.float32([[1], [-0.5], [0.2]]) + normal(3000, 1, seed=1)
    y, first = (y, 100) if kind == "linear" else (y + np.abs(x[:, :1]), 500)

    def fitted(rows):
        hidden = [bc.layers.Dense(16, "relu")] * (kind == "network")
        model = compiled(
            keras.Sequential([keras.Input((3,)), *hidden, bc.layers.Dense(1)]), "gaussian"
        )
        model.fit(x[:rows], y[:rows], batch_size=50, epochs=30_000 // rows, verbose=0)
        return model

    def scores(model):
        p = model.predict_distribution(x[1000:], 128, seed=0)
        return bc.metrics.nll(p, y[1000:]), p.epistemic.mean()

    model = fitted(first)
    _, before = scores(model)
    for rows in np.array_split(np.arange(first, 1000), 10):
        model.update(x[rows], y[rows])
    nll, after = scores(model)
    assert nll < 1.05 * scores(fitted(1000))[0]
    assert after < 0.8 * before


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"members": 2}, {"posterior": "low_rank"}])
def test_a_replay_keeps_old_classes_and_a_dataset_serves(options, tmp_path):
    (x, y), found = images(60), []
    model = compiled(cnn(**options))
    model.fit(x[y < 2], y[y < 2], epochs=20, verbose=0)
    model.save_weights(tmp_path / "old.weights.h5")
    # The new examples contradict the old ones, so that there is something to forget.
    new = tf.data.Dataset.from_tensor_slices((x[y == 1], y[y == 1] + 1)).batch(8)
    for replay in (None, (x[y < 2], y[y < 2])):
        model.load_weights(tmp_path / "old.weights.h5")
        model.update(new, replay=replay)
        found.append(model.evaluate_distribution(x[y < 2], y[y < 2], seed=0)["nll"])
    assert found[1] < found[0]


def test_a_second_fit_on_far_fewer_rows_names_what_it_may_mean():
    (x, y), model = images(60), compiled(cnn())
    model.fit(x[:40], y[:40], verbose=0)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"40 examples.*model\.update.*set_dataset_size\(6\)"):
        model.fit(x[:6], y[:6])
    assert_same(model.get_weights(), before, 0)
    model.fit(x, y, verbose=0)
    assert model.dataset_size == 60
    model.set_dataset_size(6)
    model.fit(x[:6], y[:6], verbose=0)


def test_update_refuses_what_it_cannot_learn_from():
    x, y = images()
    with pytest.raises(ValueError, match="call `fit` first"):
        bc.BayesianModel(cnn()).update(x, y)
    with pytest.raises(ValueError, match="needs a trainable MeanField"):
        bc.BayesianModel(cnn(posterior="point"), dataset_size=9).update(x, y)
    with pytest.raises(ValueError, match="`replay` must be"):
        bc.BayesianModel(cnn(), dataset_size=9).update(x, y, replay=x)
    with pytest.raises(ValueError, match="`y` must be class indices"):
        bc.BayesianModel(cnn(), dataset_size=9).update(x, y + 5)


def test_rows_of_no_weight_add_nothing():
    x = normal(2100, 1)
    y, found = x + normal(2100, 1, seed=1), []
    for rows, weights in [(slice(100, 101), None), (slice(100, None), np.arange(2000) == 0)]:
        keras.utils.set_random_seed(0)
        model = compiled(keras.Sequential([keras.Input((1,)), bc.layers.Dense(1)]), "gaussian")
        model.fit(x[:100], y[:100], epochs=20, verbose=0)
        model.update(x[rows], y[rows], weights)
        found.append([float(model.likelihood.scale), model.dataset_size])
    np.testing.assert_allclose(*found, 1e-3)
