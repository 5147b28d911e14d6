"""A stock regression model has no noise scale: each method fits one, or warns."""

import keras
import numpy as np
import pytest

import bayesconv as bc
from tests.helpers import assert_within_errors, normal, slow

X = normal(400, 2)
Y = X @ np.float32([[1], [-2]]) + 0.1 * normal(400, 1, seed=1)


def trained(*layers):
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.linalg.lstsq(X, Y)[0]])
    return model


def swag(**options):
    model, collector = trained(), bc.inference.SWAG(every=2)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    model.fit(X, Y, callbacks=[collector], verbose=0)
    return collector.draw(8, 0, likelihood="gaussian", **options)


def laplace(*data, **options):
    return bc.inference.laplace(trained(), *data, **{"likelihood": "gaussian"} | options, seed=0)


@pytest.mark.parametrize(
    "method",
    [
        lambda: laplace(iter([(X[:200], Y[:200]), (X[200:], Y[200:])])),
        lambda: swag(x=X, y=Y),
        lambda: bc.inference.sghmc(trained(), X, Y, likelihood="gaussian", draws=8, seed=0),
        *slow(lambda: laplace(X, Y), lambda: laplace(X, validation_data=(X, Y))),
    ],
)
def test_it_is_fitted_to_the_targets(method):
    draws = method()
    assert_within_errors(float(draws.likelihood.scale), 0.1, 0.1 / 800**0.5)
    assert_within_errors(bc.metrics.coverage(draws.predict_distribution(X), Y), 0.9, 0.3 / 20)
    # The posterior's deviation is 0.005 under that noise, and ten times as much under 1.
    assert np.std(draws.weights["0/kernel"], 0).max() < 0.02


@pytest.mark.parametrize(
    "method",
    [
        swag,
        lambda: bc.inference.dropout(trained(keras.layers.Dropout(0.1)), "student_t"),
    ],
)
def test_without_targets_there_is_a_warning(method):
    with pytest.warns(UserWarning, match="noise scale was never fitted"):
        method()


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_chain_starts_at_the_errors_of_each_output_in_any_units(axis):
    zero = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
    last = [keras.layers.Permute((2, 1))] if axis == 1 else []
    net, y = keras.Sequential([keras.Input((4, 1)), zero, *last]), normal(50, 4, 2) * [1e7, 3e8]
    likelihood = bc.likelihoods.Gaussian(outputs=2, axis=axis)
    x, targets = normal(50, 4, 1, seed=1), np.moveaxis(y, -1, axis)
    states = bc.inference.LogPosterior(net, x, targets, likelihood=likelihood).initial_states(3)
    np.testing.assert_allclose(np.exp(states[:, -2:]), [np.mean(y**2, (0, 1)) ** 0.5] * 3, 0.01)


def test_a_given_scale_is_kept():
    options = {"likelihood": bc.likelihoods.Gaussian(0.7), "prior_precision": 1}
    assert laplace(X, Y, validation_data=(X, Y), **options).likelihood.scale == 0.7


def test_laplace_needs_errors_that_tell_of_the_noise():
    with pytest.raises(ValueError, match="`y` must hold the targets, to which a noise scale"):
        laplace(X, prior_precision=1)
    with pytest.raises(ValueError, match="has learned them by heart"):
        laplace(X[:2], trained()(X[:2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "axis"), [(bc.likelihoods.Gaussian, -1), (bc.likelihoods.StudentT, 1)]
)
def test_each_output_learns_its_own_scale(kind, axis, tmp_path):
    rng, truth = np.random.default_rng(0), np.array([0.1, 1.5])
    noise = rng.normal(size=(500, 4, 2))
    if kind is bc.likelihoods.StudentT:
        noise = rng.standard_t(4, noise.shape)
    x, y = np.zeros((500, 4, 1), "float32"), np.moveaxis(noise * truth, -1, axis)
    last = [keras.layers.Permute((2, 1))] if axis == 1 else []
    stock = keras.Sequential([keras.Input((4, 1)), keras.layers.Dense(2, use_bias=False), *last])
    model = bc.BayesianModel(bc.convert(stock), kind(outputs=2, axis=axis))
    model.compile(keras.optimizers.Adam(0.02))
    model.dataset_size = len(x)
    for _ in range(120):
        model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    fitted = bc.inference.laplace(stock, x, y, likelihood=kind(outputs=2, axis=axis))
    wrong = bc.Draws(stock, fitted.weights, kind([1, 1], axis=axis))
    wrong.calibrate(x, y).save(tmp_path / "draws.h5")
    calibrated = bc.Draws.load(tmp_path / "draws.h5")
    # A scale's standard error from 2,000 values is at most 2.1%.
    for each in (keras.saving.load_model(tmp_path / "model.keras"), fitted, calibrated):
        np.testing.assert_allclose(each.likelihood.scale, truth, rtol=0.07)
    assert calibrated.diagnostics["noise_scale_1"] == calibrated.likelihood.scale[1]
    with pytest.raises(ValueError, match="Received: outputs=3"):
        bc.Draws(stock, fitted.weights, kind([1, 1, 1], axis=axis)).predict_distribution(x)
