"""A sampler from outside the package, in one class."""

import tensorflow as tf

import bayesconv as bc
from bayesconv.inference.mcmc.chains import Sampler, run_chains
from tests.helpers import LinearGaussian, assert_gaussian


class RandomWalk(Sampler):
    """Metropolis's."""

    def step(self, target, state, index, seed):
        here, (first, second) = state[0], tf.unstack(tf.random.split([seed, index]))
        there = here + 0.08 * tf.random.stateless_normal(here.shape, first)
        chance = tf.exp(target(there) - target(here))
        accepts = tf.random.stateless_uniform(chance.shape, second) < chance
        return tf.where(accepts[:, None], there, here), ()


def test_it_draws_from_the_exact_posterior_and_is_diagnosed():
    problem = LinearGaussian()
    target = bc.inference.LogPosterior(problem.model(), problem.x, problem.y)
    draws = run_chains(target, RandomWalk(), range(350, 1301, 50), chains=50, seed=0)
    assert (len(draws), draws.origin[49:51].tolist()) == (1000, [49, 0])
    assert draws.diagnostics["r_hat"] < 1.05
    assert_gaussian(
        problem.samples(draws), problem.mean, problem.covariance, draws.diagnostics["ess"]
    )
    assert draws.evaluate(problem.x, problem.y)["rmse"] < 1.2 * problem.noise
