"""The loop that runs any sampler: it warms up, thins, shows progress and diagnoses."""

import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws
from bayesconv.utils import lazy
from bayesconv.utils.progress import progress
from bayesconv.weights.noise import as_seed

# The positions, `[chains, size]`, and whatever else a sampler carries from step to step.
State = tuple[tf.Tensor, Any]

# Split R-hat compares the variances of a chain's halves, which fewer draws would not show.
LEAST_DRAWS = 8
# After so many steps the progress bar moves, and the chains are checked for divergence.
_STEPS_PER_CALL = 50
# Chains count as unmixed above this R-hat, or if this share of the draws diverged.
_R_HAT_LIMIT, _DIVERGENT_SHARE = 1.05, 0.01


class Sampler:
    """One transition of all the chains. A subclass needs only `step`."""

    # The scale of the noise that is added to the model's weights, to start the chains apart.
    jitter = 0.0
    # Whether XLA is to compile the steps.
    jit_compile = False
    # The numbers of steps after which `retune` is called.
    pauses: Collection[int] = ()
    # What the error for diverged chains advises; and the warning for unmixed ones, if there is one.
    if_diverged, if_unmixed = "Likely cause: the steps are too long.", ""

    def start(self, target: LogPosterior, positions: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Runs once and eagerly, to measure what it needs. Returns where the chains begin."""
        return positions

    def init(self, target: LogPosterior, positions: tf.Tensor) -> State:
        """The state before the first step."""
        return positions, ()

    def step(self, target: LogPosterior, state: State, index: tf.Tensor, seed: tf.Tensor) -> State:
        """The state after step `index`, in a graph. The two int64s together seed its randomness."""
        raise NotImplementedError(f"{type(self).__name__} must implement `step`.")

    def retune(self, state: State, done: int) -> State:
        """The state with which to go on after one of the `pauses`."""
        return state

    def diagnostics(self, state: State) -> dict[str, float]:
        """The sampler's own diagnostics, from the last state."""
        return {}


def stepper(
    target: LogPosterior, sampler: Sampler, seed: tf.Tensor
) -> Callable[[State, int, int], State]:
    """The function that takes a state through the steps from `start` to `stop`, in one graph."""

    def advance(state: State, start: tf.Tensor, stop: tf.Tensor) -> State:
        def step(index: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            return index + 1, sampler.step(target, state, index, seed)

        return tf.while_loop(lambda index, _: index < stop, step, (start, state))[1]

    run = execution.full_precision(execution.current().graph(advance, sampler.jit_compile))
    return lambda state, *ends: run(state, *tf.constant(ends, tf.int64))


@execution.full_precision
def run_chains(
    target: LogPosterior,
    sampler: Sampler,
    kept: Sequence[int],
    chains: int,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """The chains' positions after each of the rising numbers of steps in `kept`.

    So `range(510, 1001, 10)` warms up for 500 steps, and then keeps every tenth.
    """
    advance = stepper(target, sampler, base := as_seed(seed))
    first = sampler.start(target, target.initial_states(chains, base, sampler.jitter), base)
    state = execution.current().graph(lambda: sampler.init(target, first))()
    done, wanted, positions = 0, set(kept), []
    checked = range(_STEPS_PER_CALL, kept[-1], _STEPS_PER_CALL)
    with progress(kept[-1], "Sampling", verbose) as bar:
        for stop in sorted({*kept, *sampler.pauses, *checked}):
            state = advance(state, done, stop)
            if not np.isfinite(state[0]).all():
                raise FloatingPointError(
                    f"The chains diverged before step {stop}. {sampler.if_diverged}"
                )
            if stop in wanted:
                positions.append(np.asarray(state[0]))
            if stop in sampler.pauses:
                state = sampler.retune(state, stop)
            bar.update(stop - done)
            done = stop
    result = target.draws(states := np.stack(positions))
    (diagnostics := result.diagnostics).update(sampler.diagnostics(state))
    if len(states) >= LEAST_DRAWS:
        diagnostics |= _diagnose(target.predictions(result).reshape(len(states), chains, -1))
        diagnostics["r_hat_weights"] = _diagnose(states)["r_hat"]
        diverges = diagnostics.get("divergences", 0) > _DIVERGENT_SHARE * len(result)
        if sampler.if_unmixed and (diverges or not diagnostics["r_hat"] <= _R_HAT_LIMIT):
            warnings.warn(
                "The chains have not mixed, so these draws may misstate the posterior: "
                f"{diagnostics}. {sampler.if_unmixed}",
                stacklevel=5,
            )
    return result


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
