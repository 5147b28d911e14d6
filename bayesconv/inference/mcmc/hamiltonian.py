"""Hamiltonian Monte Carlo and NUTS on the whole data, through `tfp.mcmc`."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, lazy, limits
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import as_seed

_DRAWS, _CHAINS, _WARMUP, _TARGET_ACCEPT = 250, 4, 300, 0.8
_WINDOWS = 3
_R_HAT_LIMIT = 1.05


def hmc(model: Network, x: Arrays, y: Arrays, *, leapfrog_steps: int = 32, **options: Any) -> Draws:
    """Hamiltonian Monte Carlo. Takes the other options of `nuts`, and reports as it does.

    Each trajectory has a random length of up to `leapfrog_steps`, since a fixed one can resonate.
    """
    longest = checks.integer(leapfrog_steps, "leapfrog_steps")

    def kernel(log_prob: Any, step_size: tf.Tensor) -> Any:
        return lazy.tfp().mcmc.HamiltonianMonteCarlo(
            log_prob, step_size, longest, store_parameters_in_results=True
        )

    def vary(results: Any, seed: tf.Tensor) -> Any:
        length = tf.random.stateless_uniform([], seed, 1, longest + 1, tf.int32)
        return results._replace(
            accepted_results=results.accepted_results._replace(num_leapfrog_steps=length)
        )

    return _sample(model, x, y, kernel, vary, **options)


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
    """The No-U-Turn sampler, for small networks. All chains run in one batched pass.

    The result's `diagnostics` hold the worst split `r_hat` and effective sample size `ess` of the
    predictions on some training examples, `r_hat_weights`, `accept_rate` and `divergences`. It
    warns of an `r_hat` above 1.05. The weights' own rarely settles: hidden units can swap.

    Args:
        model: As for `LogPosterior`, and so are `x`, `y` and `likelihood`.
        draws: Draws per chain.
        chains: Chains, which start near the model's weights.
        warmup: Steps that tune the step size and a diagonal mass matrix, and are dropped.
        max_tree_depth: A trajectory has at most `2 ** max_tree_depth` steps.
        target_accept: The acceptance rate at which the tuning aims.
        seed: Fixes the run.
        verbose: Show a progress bar on long runs.
    """
    depth = checks.integer(max_tree_depth, "max_tree_depth")

    def kernel(log_prob: Any, step_size: tf.Tensor) -> Any:
        return lazy.tfp().mcmc.NoUTurnSampler(log_prob, step_size, depth)

    return _sample(
        model,
        x,
        y,
        kernel,
        lambda results, seed: results,
        likelihood=likelihood,
        draws=draws,
        chains=chains,
        warmup=warmup,
        target_accept=target_accept,
        seed=seed,
        verbose=verbose,
    )


def _sample(
    model: Network,
    x: Arrays,
    y: Arrays,
    make_kernel: Callable[[Any, tf.Tensor], Any],
    vary: Callable[[Any, tf.Tensor], Any],
    *,
    likelihood: LikelihoodArgument | None = None,
    draws: int = _DRAWS,
    chains: int = _CHAINS,
    warmup: int = _WARMUP,
    target_accept: float = _TARGET_ACCEPT,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    draws = limits.draws(draws, minimum=8)
    chains = limits.chains(chains, draws)
    target, base_seed = LogPosterior(model, x, y, likelihood=likelihood), as_seed(seed)
    window = checks.integer(warmup, "warmup", 30) // _WINDOWS
    state = target.initial_states(chains, base_seed, jitter=0.1)
    # Sampling `state / scale` is the same as using a diagonal mass matrix.
    scale = tf.Variable(tf.ones_like(state[0]), trainable=False)
    kernel = lazy.tfp().mcmc.DualAveragingStepSizeAdaptation(
        make_kernel(lambda z: target(z * scale), tf.constant(0.01, state.dtype)),
        num_adaptation_steps=window,
        target_accept_prob=checks.fraction(target_accept, "target_accept"),
    )
    bootstrap = tf.function(kernel.bootstrap_results, autograph=False)

    @tf.function(autograph=False)
    def step(z: tf.Tensor, results: Any, seeds: tf.Tensor) -> Any:
        results = results._replace(inner_results=vary(results.inner_results, seeds[0]))
        return kernel.one_step(z, results, seed=seeds[1])

    random = np.random.default_rng(int(base_seed))
    with progress(_WINDOWS * window + draws, "Sampling", verbose) as bar:
        for number in range(1, _WINDOWS + 1):
            # A window tunes the step size. Its later half then sets the mass matrix, except in the
            # last one, which runs on for the draws.
            last = number == _WINDOWS
            dropped, kept = (window, draws) if last else (window // 2, window - window // 2)
            z, visited, outcomes = state / scale, [], []
            results = bootstrap(z)
            for index in range(dropped + kept):
                z, results = step(z, results, random.integers(2**31, size=(2, 2), dtype="int32"))
                state = z * scale
                if index >= dropped:
                    visited.append(np.asarray(state))
                    outcomes.append(_outcome(results.inner_results))
                bar.update()
            if not last:
                variance = np.var(visited, 0).mean(0)
                scale.assign(np.sqrt(variance + 1e-3 * np.median(variance) + 1e-12))
    states = np.stack(visited)
    result = target.draws(states)
    predictions = target.predictions(result).reshape(draws, chains, -1)
    accepted, divergences = np.sum(outcomes, (0, 2))
    result.diagnostics = _diagnose(predictions) | {
        "r_hat_weights": _diagnose(states)["r_hat"],
        "accept_rate": float(accepted / (draws * chains)),
        "divergences": float(divergences),
    }
    if not result.diagnostics["r_hat"] <= _R_HAT_LIMIT or divergences > 0.01 * draws * chains:
        warnings.warn(
            f"The chains have not mixed, so these draws may misstate the posterior: "
            f"{result.diagnostics}. Raise `warmup` and `draws`; for divergences, `target_accept`.",
            stacklevel=3,
        )
    return result


def _outcome(results: Any) -> list[Any]:
    """Each chain's chance of accepting a step, and whether the step diverged."""
    diverged = getattr(results, "has_divergence", ~(results.log_accept_ratio > -1000))
    return [np.exp(np.fmin(results.log_accept_ratio, 0)), diverged]


def _not_about_casts(record: logging.LogRecord) -> bool:
    """TFP drops the zero imaginary part of an autocorrelation, and TensorFlow warns of it."""
    return "discard the imaginary part" not in record.getMessage()


def _diagnose(values: np.ndarray) -> dict[str, float]:
    """The worst split R-hat and effective sample size over `[draws, chains, quantities]`."""
    moving = values[..., values.std((0, 1)) > 0].astype("float64")
    if not moving.size:
        return {"r_hat": float("inf"), "ess": 0.0}
    mcmc = lazy.tfp().mcmc
    # TFP returns the ratio of variances, of which R-hat is the root.
    ratio = mcmc.potential_scale_reduction(moving, split_chains=True)
    across = 1 if values.shape[1] > 1 else None
    tf.get_logger().addFilter(_not_about_casts)
    try:
        ess = mcmc.effective_sample_size(
            moving, filter_beyond_positive_pairs=True, cross_chain_dims=across
        )
    finally:
        tf.get_logger().removeFilter(_not_about_casts)
    return {"r_hat": float(np.sqrt(np.max(ratio))), "ess": float(np.min(ess))}
