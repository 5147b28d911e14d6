"""Hamiltonian Monte Carlo and NUTS on the whole data, through TFP's kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from bayesconv.inference.mcmc import standardized
from bayesconv.inference.mcmc.chains import LEAST_DRAWS, Sampler, State, run_chains
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.mcmc.metric import Curvature, times
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, lazy, limits
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise

# The defaults that `hmc` and `nuts` share. Four chains and an acceptance of 0.8 are Stan's too.
_DRAWS, _CHAINS, _WARMUP, _TARGET_ACCEPT = 250, 4, 300, 0.8
# The parts of the warm-up: two set the mass, and the last tunes the step size to that mass.
_WINDOWS = 3
# What dual averaging has learned of the step size.
_AVERAGES = ("step", "error_sum", "log_averaging_step", "log_shrinkage_target")
_LEAPFROG_STEPS = ("inner_results", "inner_results", "accepted_results", "num_leapfrog_steps")


def hmc(model: Network, x: Arrays, y: Arrays, *, leapfrog_steps: int = 32, **options: Any) -> Draws:
    """Samples a small network's posterior by Hamiltonian Monte Carlo.

    Args:
        model: An ordinary Keras model, a Bayesian network or a `BayesianModel`.
        x: The training inputs, as arrays `[n, ...]`.
        y: Their targets.
        leapfrog_steps: The longest trajectory. Lengths are random, since a fixed one can resonate.
        **options: Those of `nuts`, such as `likelihood`, `draws` and `chains`.

    Returns:
        Draws with the `diagnostics` of `nuts`.

    Raises:
        ValueError: If the likelihood is missing, or the targets do not suit it.

    References:
        Neal (2011). MCMC using Hamiltonian dynamics.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> short = {"leapfrog_steps": 8, "warmup": 100, "draws": 100}
        >>> draws = bc.inference.hmc(net, x, y, likelihood="gaussian", seed=0, **short)
        >>> round(draws.predict_distribution(np.ones((1, 1))).mean.item(), 1)
        2.0
    """
    longest = checks.integer(leapfrog_steps, "leapfrog_steps")
    kernel = lazy.tfp().experimental.mcmc.PreconditionedHamiltonianMonteCarlo
    return _sample(partial(kernel, num_leapfrog_steps=longest), longest, model, x, y, **options)


def nuts(
    model: Network,
    x: Arrays,
    y: Arrays,
    *,
    likelihood: LikelihoodArgument | None = None,
    draws: int = _DRAWS,
    chains: int = _CHAINS,
    warmup: int = _WARMUP,
    max_tree_depth: int = 8,
    target_accept: float = _TARGET_ACCEPT,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Samples a small network's posterior by the No-U-Turn sampler, all chains in one pass.

    Args:
        model: An ordinary Keras model, a Bayesian network or a `BayesianModel`.
        x: The training inputs, as arrays `[n, ...]`.
        y: Their targets.
        likelihood: A name or a `Likelihood`. A `BayesianModel` has its own.
        draws: Draws per chain.
        chains: Chains, which start near the model's weights.
        warmup: Steps that tune the step size and a diagonal mass matrix, and are dropped.
        max_tree_depth: A trajectory has at most `2 ** max_tree_depth` steps.
        target_accept: The acceptance rate at which the tuning aims.
        seed: Fixes the run.
        verbose: Show a progress bar on long runs.

    Returns:
        Draws whose `diagnostics` hold the worst split `r_hat` and effective sample size `ess` of
        the predictions on some training examples, `r_hat_weights`, `accept_rate` and `divergences`.
        It warns of an `r_hat` above 1.05. That of the weights rarely settles, since hidden units
        can swap.

    Raises:
        ValueError: If the likelihood is missing, or the targets do not suit it.

    References:
        Hoffman and Gelman (2014). The No-U-Turn sampler.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> draws = bc.inference.nuts(net, x, y, likelihood="gaussian", warmup=100, seed=0)
        >>> draws.diagnostics["r_hat"] < 1.05
        True
    """
    depth = checks.integer(max_tree_depth, "max_tree_depth")
    kernel = lazy.tfp().experimental.mcmc.PreconditionedNoUTurnSampler
    options = likelihood, draws, chains, warmup, target_accept, seed, verbose
    return _sample(partial(kernel, max_tree_depth=depth), None, model, x, y, *options)


def _sample(
    kernel: Callable[..., Any],
    longest: int | None,
    model: Network,
    x: Arrays,
    y: Arrays,
    likelihood: LikelihoodArgument | None = None,
    draws: int = _DRAWS,
    chains: int = _CHAINS,
    warmup: int = _WARMUP,
    target_accept: float = _TARGET_ACCEPT,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    chains = limits.chains(chains, draws := limits.draws(draws, minimum=LEAST_DRAWS))
    window = checks.integer(warmup, "warmup", 30) // _WINDOWS
    sampler = _Hamiltonian(kernel, window, checks.fraction(target_accept, "target_accept"), longest)
    target, first = standardized.posterior(model, x, y, likelihood), _WINDOWS * window + 1
    return run_chains(target, sampler, range(first, first + draws), chains, seed, verbose)


class _Hamiltonian(Sampler):
    """A kernel of TFP's, whose step size and diagonal mass are tuned in windows of the warm-up.

    Each window tunes the step size anew. Its later half then sets the mass, except in the last.
    The kernel moves in the coordinates of a `Metric`. The state holds the coordinates, TFP's
    results, and the sums of the steps, their chances of acceptance and the divergences.
    """

    jitter = 0.1
    if_unmixed = "Raise `warmup` and `draws`; for divergences, `target_accept`."

    def __init__(
        self, kernel: Callable[..., Any], window: int, accept: float, longest: int | None
    ) -> None:
        self._make, self._window, self._accept, self._longest = kernel, window, accept, longest
        ends = range(window, _WINDOWS * window + 1, window)
        self.pauses = {*ends, *(end + window // 2 - window for end in ends[:-1])}

    def start(self, target: LogPosterior, positions: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        curvature = Curvature(target, seed)
        if target.is_linear:
            mode, self._metric = curvature.mode(positions[:1])
            apart = Noise(seed, "start", 0, len(positions), mode.dtype).normal([target.size])
            positions = mode + times(apart, self._metric.root)
        else:
            self._metric = curvature.metric(positions)
        self._origin = positions
        return positions

    def _positions(self, coordinates: tf.Tensor) -> tf.Tensor:
        return self._origin + times(coordinates, self._metric.root)

    def init(self, target: LogPosterior, positions: tf.Tensor) -> State:
        tfp, window, zeros = lazy.tfp(), self._window, tf.zeros_like(positions)
        # Leapfrog steps are stable up to 2 / √curvature. The first are a quarter of that.
        length = tf.constant(0.5 / self._metric.largest**0.5, positions.dtype)
        kernel = self._make(lambda coordinates: target(self._positions(coordinates)), length)
        tuned = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, window, self._accept)
        adaptation = tfp.experimental.mcmc.DiagonalMassMatrixAdaptation
        self._kernel = adaptation(tuned, _variance(zeros), window - window // 2)
        results = self._kernel.bootstrap_results(zeros)
        # The mass is estimated only once `retune` has set this count back.
        return positions, (zeros, results._replace(step=results.num_estimation_steps), tf.zeros(3))

    def step(self, target: LogPosterior, state: State, index: tf.Tensor, seed: tf.Tensor) -> State:
        coordinates, results, sums = state[1]
        seeds = tf.random.stateless_uniform([2, 2], [seed, index], 0, 2**31 - 1, tf.int32)
        if self._longest:
            length = tf.random.stateless_uniform([], seeds[0], 1, self._longest + 1, tf.int32)
            results = _replaced(results, _LEAPFROG_STEPS, length)
        coordinates, results = self._kernel.one_step(coordinates, results, seed=seeds[1])
        own = results.inner_results.inner_results
        log_ratio = tf.cast(own.log_accept_ratio, tf.float32)
        # HMC reports no divergences, so it gets the limit of TFP's NUTS on the energy's error.
        diverged = getattr(own, "has_divergence", ~(log_ratio > -1000))
        chance = tf.where(tf.math.is_nan(log_ratio), 0.0, tf.exp(tf.minimum(log_ratio, 0)))
        added = [1.0, tf.reduce_mean(chance), tf.math.count_nonzero(diverged, dtype=tf.float32)]
        return self._positions(coordinates), (coordinates, results, sums + added)

    def retune(self, state: State, done: int) -> State:
        positions, (coordinates, results, sums) = state
        if done % self._window:
            results = results._replace(
                step=tf.constant(0), running_variance=[_variance(coordinates)]
            )
        elif done < _WINDOWS * self._window:
            old = results.inner_results
            zeros = tf.nest.map_structure(tf.zeros_like, {k: getattr(old, k) for k in _AVERAGES})
            # Under the new mass each deviation is 1, and the search leans towards such a step.
            results = results._replace(inner_results=old._replace(**zeros))
        return positions, (coordinates, results, 0 * sums)

    def diagnostics(self, state: State) -> dict[str, float]:
        steps, accepted, divergences = state[1][2].numpy().tolist()
        return {"accept_rate": accepted / steps, "divergences": divergences}


def _variance(positions: tf.Tensor) -> Any:
    """A new running estimate, which is not quite zero for an entry that never moves."""
    running = lazy.tfp().experimental.stats.RunningVariance
    return running.from_stats(1.0, positions, 1e-10 * tf.ones_like(positions))


def _replaced(results: Any, path: Sequence[str], value: Any) -> Any:
    """Nested named tuples, with another value at the end of a path."""
    inner = _replaced(getattr(results, path[0]), path[1:], value) if path[1:] else value
    return results._replace(**{path[0]: inner})
