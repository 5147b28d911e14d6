import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import bayesconv as bc
from tests.helpers import LinearGaussian, assert_gaussian, assert_same, cnn, images, normal


def effective(samples, chains):
    """The fewest effective draws, among the means and the squares."""
    values = samples.reshape(-1, chains, 3)
    values = np.concatenate([values, (values - values.mean((0, 1))) ** 2], -1)
    ess = tfp.mcmc.effective_sample_size(
        values, filter_beyond_positive_pairs=True, cross_chain_dims=1
    )
    return min(np.min(ess), len(samples))


def test_the_log_posterior_is_the_exact_one():
    problem = LinearGaussian()
    target = bc.inference.LogPosterior(problem.model(), problem.x, problem.y)
    states = target.initial_states(6, seed=0, jitter=0.3)
    w = np.float64(states)
    expected = stats.norm.logpdf(problem.y.ravel(), w @ problem.design.T, problem.noise).sum(1)
    assert_same(
        target(tf.reshape(states, [2, 3, 3])),
        (expected + stats.norm.logpdf(w).sum(1)).reshape(2, 3),
    )


def test_chains_in_one_call_equal_a_loop():
    target = bc.inference.LogPosterior(bc.BayesianModel(cnn(normalize=True)), *images())
    states = target.initial_states(3, seed=0, jitter=0.1)
    together = tfp.math.value_and_gradient(target, states)
    apart = [tfp.math.value_and_gradient(target, state) for state in states]
    assert_same(list(together), [np.stack(part) for part in zip(*apart, strict=True)], 1e-4)
    assert_same(target(target.unflatten(states)), together[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", [bc.inference.hmc, bc.inference.nuts])
def test_hamiltonian_samplers_recover_the_exact_posterior(method, tmp_path):
    problem = LinearGaussian()
    draws = method(problem.model(), problem.x, problem.y, draws=300, chains=8, warmup=150, seed=0)
    samples = problem.samples(draws)
    assert draws.diagnostics["ess"] > 500
    assert_gaussian(samples, problem.mean, problem.covariance, effective(samples, 8))
    draws.save(tmp_path / "draws.h5")
    assert bc.Draws.load(tmp_path / "draws.h5").origin[:10].tolist() == [*range(8), 0, 1]


@pytest.mark.slow
def test_the_mass_matrix_serves_a_badly_scaled_posterior():
    """Its deviations span a factor of 100, and no one step size suits them all."""
    x = normal(32, 3) * np.float32([0.1, 1, 10]) / 2
    y = x @ np.float32([[1], [-0.5], [0.2]]) + 0.1 * normal(32, 1, seed=1)
    net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(1, use_bias=False)])
    model = bc.BayesianModel(net, bc.likelihoods.Gaussian(0.1))
    draws = bc.inference.hmc(model, x, y, leapfrog_steps=8, draws=200, chains=8, warmup=600, seed=0)
    covariance = np.linalg.inv(np.float64(x).T @ x / 0.01 + np.eye(3))
    samples = LinearGaussian.samples(draws)
    assert effective(samples, 8) > 200
    assert_gaussian(samples, covariance @ x.T @ y[:, 0] / 0.01, covariance, effective(samples, 8))


def test_chains_that_have_not_mixed_are_reported():
    with pytest.warns(UserWarning, match="have not mixed"):
        bc.inference.hmc(
            bc.BayesianModel(cnn()), *images(), leapfrog_steps=1, draws=10, warmup=30, seed=0
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (bc.inference.sgld, {"learning_rate": 2e-3, "cycles": 0, "epochs": 2000}),
        (bc.inference.sghmc, {"learning_rate": 1e-3, "cycles": 4, "epochs": 2000}),
        (bc.inference.sghmc, {"learning_rate": 1e-5, "cycles": 0, "epochs": 2500, "batch_size": 8}),
    ],
)
def test_stochastic_samplers_recover_it_within_their_bias(method, options):
    problem = LinearGaussian()
    draws = method(problem.model(), problem.x, problem.y, draws=20, chains=100, seed=0, **options)
    samples = problem.samples(draws)
    # A step h inflates a variance by about h * curvature / 2, where h = learning_rate / n: here
    # 5% at most. The last case adds minibatch noise, which its smaller step holds to less.
    assert_gaussian(samples, problem.mean, problem.covariance, effective(samples, 100), bias=0.05)


def test_divergence_names_the_learning_rate():
    problem = LinearGaussian()
    with pytest.raises(FloatingPointError, match="learning_rate=50"):
        bc.inference.sgld(problem.model(), problem.x, problem.y, learning_rate=50, epochs=400)
