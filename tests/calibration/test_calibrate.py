"""`Draws.calibrate` finds the spread and the temperature or noise that made the data."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special

import bayesconv as bc
from tests.helpers import assert_same, assert_within_errors, normal, served, slow

X = normal(3000, 4)


def linear(likelihood, outputs=3, shift=0.0, spread=1.0, count=8, **options):
    """Draws of a kernel, whose mean is `shift` away from the plain network's."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(outputs, use_bias=False)])
    model.set_weights([kernel := normal(4, outputs, seed=1)])
    noise = normal(count, 4, outputs, seed=2)
    weights = kernel + shift * normal(4, outputs, seed=3) + spread * (noise - noise.mean(0))
    return bc.Draws(model, {"0/kernel": weights}, likelihood, **options), kernel, weights


def labels(logits):
    return np.argmax(logits + np.random.default_rng(0).gumbel(size=logits.shape), -1)


@pytest.fixture(scope="module")
def off_centre():
    """Draws that are far off, calibrated on labels from the plain network at a temperature of 2."""
    draws, kernel, _ = linear("categorical", shift=2.0, spread=30.0)
    y = labels(X @ kernel / 2)
    return draws, draws.calibrate(X, y), X @ kernel, y


def test_it_does_not_lose_to_the_plain_network_with_a_temperature(off_centre):
    draws, calibrated, logits, y = off_centre

    def nll(temperature):
        return -special.log_softmax(logits / temperature, -1)[np.arange(len(y)), y].mean()

    best = optimize.minimize_scalar(nll, bounds=(0.1, 10))
    p = calibrated.predict_distribution(X)
    assert bc.metrics.nll(p, y) < best.fun + 1e-4 < bc.metrics.nll(draws.predict_distribution(X), y)
    assert abs(calibrated.diagnostics["temperature"] / best.x - 1) < 0.1
    assert p.mutual_information.min() > 0
    assert draws.diagnostics == {}


def test_every_use_of_the_draws_follows_it(off_centre, tmp_path):
    _, calibrated, _, _ = off_centre
    p, x = calibrated.predict_distribution(X[:5], keep_draws=True), X[:5]
    calibrated.save(tmp_path / "draws.h5")
    calibrated.export(tmp_path / "served")
    loaded = bc.Draws.load(tmp_path / "draws.h5", memory_budget=2000)
    for other in (loaded, copy.deepcopy(calibrated), pickle.loads(pickle.dumps(calibrated))):
        assert_same(other.predict_distribution(x, keep_draws=True).draws, p.draws)
        assert other.diagnostics == calibrated.diagnostics
    assert_same(calibrated.map(lambda y: y, x), p.draws)
    assert_same(served(tmp_path / "served", x)["mean"], p.mean)


@pytest.mark.parametrize("budget", [2**30, *slow(2**17)])
def test_it_recovers_the_spread_and_the_noise_of_a_regression(budget):
    draws, _, weights = linear("gaussian", 1, shift=1.0, memory_budget=budget)
    centre = weights.mean(0)
    true = centre + 0.3 * (weights - centre)
    y = np.einsum("ni,nio->no", X, true[np.arange(len(X)) % 8]) + 0.1 * normal(len(X), 1, seed=5)
    batches = tf.data.Dataset.from_tensor_slices((X, y)).batch(1500)
    calibrated = draws.calibrate(batches)
    spread = calibrated.diagnostics["spread"]
    # The search stops within 7% of the best spread, and that error adds to the noise.
    assert abs(spread / 0.3 - 1) < 0.07
    assert 0.09 < calibrated.likelihood.scale < 0.125
    assert draws.likelihood.scale == 1
    expected = X[:50] @ (centre + spread * (weights - centre))
    assert_same(calibrated.map(lambda y: y, X[:50]), expected, 1e-4)
    assert_within_errors(bc.metrics.coverage(calibrated.predict_distribution(X), y), 0.9, 0.006)


def test_narrow_draws_are_widened_only_on_evidence():
    draws, _, weights = linear(bc.likelihoods.Gaussian(0.3), 1, spread=0.05)
    centre, noise = weights.mean(0), 0.3 * normal(600, 1, seed=5)
    wide = (centre + 8 * (weights - centre))[np.arange(600) % 8]
    y = np.einsum("ni,nio->no", X[:600], wide) + noise
    assert 6 < draws.calibrate(X[:600], y).diagnostics["spread"] < 10
    assert draws.calibrate(X[:600], X[:600] @ centre + noise).diagnostics["spread"] <= 1


def test_all_right_labels_do_not_send_the_temperature_to_zero():
    draws, kernel, _ = linear("categorical", spread=0.0, count=2)
    assert draws.calibrate(X[:20], (X[:20] @ kernel).argmax(1)).diagnostics["temperature"] > 0.05


def test_several_outputs_per_position_with_ignored_labels():
    inputs, options = keras.Input((2, 10)), {"data_format": "channels_first"}
    heads = {name: keras.layers.Conv1D(2, 1, name=name, **options)(inputs) for name in "ba"}
    model, x = keras.Model(inputs, heads), normal(300, 2, 10)
    likelihood = {
        "b": bc.likelihoods.Heteroscedastic(axis=1),
        "a": bc.likelihoods.Bernoulli(axis=1, ignore_label=-1),
    }
    draws = bc.Draws(model, {"0/bias": np.zeros((1, 2), "float32")}, likelihood)
    out = keras.tree.map_structure(np.asarray, model(x))
    hits = np.random.default_rng(0).random(out["a"].shape) < special.expit(3 * out["a"])
    scale = 5 * np.logaddexp(0, out["b"][:, 1:])
    y = {
        "a": np.where(normal(300, 2, 10, seed=4) > 0, hits, -1),
        "b": out["b"][:, :1] + scale * normal(300, 1, 10, seed=6),
    }
    calibrated = draws.calibrate(x, y)
    assert_within_errors(calibrated.diagnostics["b_noise_factor"] / 5, 1, 6000**-0.5)
    assert_within_errors(calibrated.diagnostics["a_temperature"] * 3, 1, 0.05)
    assert_same(np.sqrt(calibrated.predict_distribution(x)["b"].variance), scale, 0.06)


def test_a_rollout_is_under_the_calibrated_spread():
    layers = [keras.Input((2, 1)), keras.layers.Flatten(), keras.layers.Dense(1, use_bias=False)]
    weights, x = 0.3 * normal(4, 2, 1), normal(400, 2, 1, seed=1)
    draws = bc.Draws(keras.Sequential(layers), {"1/kernel": weights}, "gaussian")
    centre = weights.mean(0)
    y = np.einsum("ni,nio->no", x[..., 0], (centre + (weights - centre) / 2)[np.arange(400) % 4])
    calibrated = draws.calibrate(x, y + 0.02 * normal(400, 1, seed=2))
    narrowed = centre + calibrated.diagnostics["spread"] * (weights - centre)
    twin = bc.Draws(draws.network, {"1/kernel": narrowed}, "gaussian")
    assert calibrated.diagnostics["spread"] < 0.6
    assert_same(calibrated.rollout(x[:3], 3, noise=False), twin.rollout(x[:3], 3, noise=False))


def test_bad_targets_are_refused(off_centre):
    draws, _, _, y = off_centre
    with pytest.raises(ValueError, match="y=None"):
        draws.calibrate(X)
    with pytest.raises(ValueError, match="`x` and `y` must hold"):
        draws.calibrate(X, y[:5])
    with pytest.raises(ValueError, match="`y` must be class indices"):
        draws.calibrate(X, y + 1)
    with pytest.raises(ValueError, match="only ignored or masked"):
        draws.calibrate(X, y, sample_weight=np.zeros(len(y)))


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("kind", [bc.likelihoods.Categorical, bc.likelihoods.Bernoulli])
def test_the_tilt_of_class_weights_is_undone(kind, is_declared, tmp_path):
    """The network gives the true log-odds, plus those of weights of 1 and 19."""
    x = normal(3000, 1)
    y = x[:, 0] - 3.4 > np.random.default_rng(1).logistic(size=3000)
    width = 2 if kind is bc.likelihoods.Categorical else 1
    net = keras.Sequential([keras.Input((1,)), bc.layers.Dense(width, posterior="point")])
    weights = {"0/kernel": [[[0, 1][-width:]]], "0/bias": [[0, np.log(19) - 3.4][-width:]]}
    likelihood = kind(class_weights=[1, 19] if is_declared else None)
    bc.Draws(net, weights, likelihood).calibrate(x, y).save(tmp_path / "draws.h5")
    p = bc.Draws.load(tmp_path / "draws.h5").predict_distribution(x)
    assert p.mean[:, -1].mean() == pytest.approx(y.mean(), abs=3 * (0.05 / 3000) ** 0.5)
