import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.inference.mcmc import microcanonical
from bayesconv.inference.mcmc.learned_priors import Coordinates
from tests.helpers import LinearGaussian, assert_gaussian, assert_within_errors, normal, run_with


def dense(inputs, *hidden):
    layers = [keras.layers.Dense(units, "tanh") for units in hidden]
    return keras.Sequential([keras.Input((inputs,)), *layers, keras.layers.Dense(1)])


def test_a_given_prior_and_noise_give_the_exact_posterior():
    problem = LinearGaussian()
    model = problem.model(prior=bc.priors.Normal(1.0))
    draws = bc.inference.mclmc(model, problem.x, problem.y, draws=300, warmup=500, seed=0)
    samples = problem.samples(draws)
    assert_gaussian(samples, problem.mean, problem.covariance, draws.diagnostics["ess"], bias=0.05)
    assert draws.diagnostics["r_hat"] < 1.02
    assert "r_hat_weights" not in draws.diagnostics


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_a_linear_posterior_with_learned_noise_is_students(unit):
    """So many rows make the priors as good as flat, and the posterior that of least squares."""
    x = np.cumsum(normal(300, 3), 1)
    y = unit * np.float32(x @ [0.8, -0.5, 0.3] + 0.4 + 0.3 * normal(300, seed=1))
    options = {"likelihood": "gaussian", "draws": 300, "warmup": 500, "seed": 0}
    draws = bc.inference.mclmc(dense(3), x, y, **options)
    design = np.c_[x, np.ones(300)].astype(float)
    mean, (squares,), *_ = np.linalg.lstsq(design, y)
    variance, effective = squares / (300 - 4 - 2), draws.diagnostics["ess"]
    samples = np.c_[draws.weights["0/kernel"][..., 0], draws.weights["0/bias"]]
    assert_gaussian(samples, mean, variance * np.linalg.inv(design.T @ design), effective, 0.05)
    noise = draws.predict_distribution(x[:1]).draws[:, 0, 0, 1] ** 2
    assert_within_errors(noise.mean(), variance, noise.std() / effective**0.5)
    assert noise.std() / variance == pytest.approx((2 / 292) ** 0.5, rel=0.15)


def test_a_learned_scale_has_its_prior_where_the_data_says_nothing():
    x, y = np.zeros((4, 2), "float32"), normal(4)
    draws = bc.inference.mclmc(
        dense(2, 3), x, y, likelihood=bc.likelihoods.Gaussian(1.0), draws=200, steps=20_000, seed=0
    )
    # The usual scale is 1, and log|w| is the sum of a standard normal and the log of one's size.
    logs = np.log(np.abs(draws.weights["0/kernel"]))
    assert logs.mean() == pytest.approx(-(np.euler_gamma + np.log(2)) / 2, abs=0.3)
    assert logs.var() == pytest.approx(1 + np.pi**2 / 8, rel=0.25)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
def test_a_small_network_agrees_with_nuts():
    x = np.linspace(-2, 2, 30, dtype="float32")[:, None]
    y, grid, net = np.sin(2 * x) + 0.3 * normal(30, 1), 1.3 * x[::3], dense(1, 4)
    options = {"likelihood": "gaussian", "seed": 0}
    ours = bc.inference.mclmc(
        net, x, y, draws=100, chains=64, steps=20_000, learn_priors=False, **options
    )
    nuts = bc.inference.nuts(
        net, x, y, draws=200, chains=64, warmup=150, max_tree_depth=5, **options
    )
    found, truth = (draws.predict_distribution(grid) for draws in (ours, nuts))
    effective = 1 / sum(1 / draws.diagnostics["ess"] for draws in (ours, nuts))
    assert effective > 100
    assert_within_errors(found.mean, truth.mean, np.sqrt(truth.epistemic / effective))
    assert_within_errors(found.epistemic / truth.epistemic, 1, np.sqrt(2 / effective))
    np.testing.assert_allclose(found.aleatoric, truth.aleatoric, 0.1)


@pytest.mark.parametrize("rows", [[np.arange(23)], [np.arange(20), np.arange(6, 23)]])
def test_the_gradient_in_pieces_is_that_of_each_chains_own_rows(rows, monkeypatch):
    run_with(monkeypatch, cache_bytes=400)
    x, y, net = normal(23, 2), normal(23, seed=1), dense(2, 4)
    target = bc.inference.LogPosterior(net, x, y, likelihood=bc.likelihoods.Gaussian(1.0))
    sampler = microcanonical.Microcanonical(target, rows, 2, 1e-3, 100)
    sampler.coordinates = Coordinates(target, {})
    states = target.initial_states(2, seed=0, jitter=0.5)
    particle = sampler.init(target, states)[1][0]
    for chain, own in enumerate(rows * (2 // len(rows))):
        alone = bc.inference.LogPosterior(
            net, x[own], y[own], likelihood=target.outputs.likelihoods[0]
        )
        with tf.GradientTape() as tape:
            tape.watch(states)
            energy = -alone(states)[chain]
        np.testing.assert_allclose(particle.energy[chain], energy, 1e-5)
        np.testing.assert_allclose(
            particle.gradient[chain], tape.gradient(energy, states)[chain], 1e-4, 1e-4
        )


@pytest.mark.parametrize("option", [{"steps": 5}, {"warmup": 0}, {"energy_error": 0}, {"draws": 2}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must"):
        bc.inference.mclmc(dense(2), normal(4, 2), normal(4), likelihood="gaussian", **option)
