"""Stochastic-gradient MCMC with a cyclical step size (Zhang et al. 2020)."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc.log_posterior import LogPosterior, least_fitted_scale
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, limits
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise, as_seed

_STEPS_PER_CALL = 100


def sghmc(
    model: Network,
    x: Arrays,
    y: Arrays,
    *,
    likelihood: LikelihoodArgument | None = None,
    draws: int = 32,
    chains: int = 1,
    epochs: float = 20,
    batch_size: int = 128,
    learning_rate: float = 0.01,
    momentum: float = 0.9,
    cycles: int = 4,
    burn_in: float = 0.5,
    temperature: float = 1.0,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Stochastic-gradient Hamiltonian Monte Carlo (Chen et al. 2014), from the model's weights.

    It is SGD with momentum on `-log posterior / n`, plus noise. There is no accept step, so the
    draws are biased in proportion to the learning rate.

    Args:
        model: As for `LogPosterior`, and so are `x`, `y` and `likelihood`.
        draws: Draws per chain.
        chains: Chains, which share their minibatches and run in one pass.
        epochs: The length of the whole run.
        batch_size: Examples per step, drawn with replacement; all of them if there are no more.
        learning_rate: That at the start of a cycle, from which it falls to zero along a cosine.
            Where a noise scale under 1 has to be fitted, it is multiplied by that scale's square.
        momentum: One minus the friction.
        cycles: How many cycles; 0 keeps the learning rate constant.
        burn_in: The share of each cycle that gives no draws.
        temperature: 1 samples the posterior; less, a sharper one.
        seed: Fixes the run.
        verbose: Show a progress bar on long runs.
    """
    chains = limits.chains(chains, draws := limits.draws(draws))
    target = LogPosterior(model, x, y, likelihood=likelihood)
    n, base_seed = target.examples, as_seed(seed)
    batch = min(checks.integer(batch_size, "batch_size"), n)
    rounds = max(checks.integer(cycles, "cycles", 0), 1)
    length = math.ceil(checks.positive(epochs, "epochs") * n / batch / rounds)
    # A small noise scale multiplies the gradients, and the caller could not allow for a fitted one.
    peak = checks.positive(learning_rate, "learning_rate") * least_fitted_scale(target) ** 2
    if checks.positive(momentum, "momentum", or_zero=True) >= 1:
        raise checks.refuse("momentum", "be below 1", momentum)
    heat = 2 * (1 - momentum) * checks.positive(temperature, "temperature", or_zero=True) / n
    steps = np.arange(rounds * length)
    eligible = steps[steps % length >= checks.fraction(burn_in, "burn_in") * length] + 1
    if len(eligible) < draws:
        raise checks.refuse(
            "epochs", f"leave a step after burn-in for each of {draws} draws", epochs
        )
    kept = set(eligible[np.arange(1, draws + 1) * len(eligible) // draws - 1].tolist())

    def step(index: tf.Tensor, state: tf.Tensor, velocity: tf.Tensor) -> Any:
        rows = None
        if batch < n:
            rows = tf.random.stateless_uniform([batch], [base_seed, index], 0, n, tf.int64)
        with tf.GradientTape() as tape:
            tape.watch(state)
            value = target(state, rows)
        phase = tf.cast(index % length, state.dtype) / length
        rate = peak * (tf.cos(math.pi * phase) + 1) / 2 if cycles else tf.cast(peak, state.dtype)
        noise = Noise(base_seed, "sgmcmc", index * chains, chains, state.dtype).normal(
            [target.size]
        )
        velocity = momentum * velocity + rate / n * tape.gradient(value, state)
        velocity += tf.sqrt(heat * rate) * noise
        return index + 1, state + velocity, velocity

    @tf.function(autograph=False)
    def advance(index: tf.Tensor, stop: tf.Tensor, state: tf.Tensor, velocity: tf.Tensor) -> Any:
        return tf.while_loop(lambda i, *_: i < stop, step, (index, state, velocity))

    state = target.initial_states(chains, base_seed)
    index, velocity, states = tf.constant(0, tf.int64), tf.zeros_like(state), []
    with progress(len(steps), "Sampling", verbose) as bar:
        for stop in sorted(kept | set(range(_STEPS_PER_CALL, len(steps), _STEPS_PER_CALL))):
            bar.update(stop - int(index))
            index, state, velocity = advance(index, tf.constant(stop, tf.int64), state, velocity)
            if not np.isfinite(state).all():
                raise FloatingPointError(
                    f"The chains diverged before step {stop}. Likely cause: `learning_rate` is too "
                    f"high for this posterior. Received: learning_rate={learning_rate}"
                )
            if stop in kept:
                states.append(state)
    return target.draws(tf.stack(states))


def sgld(
    model: Network, x: Arrays, y: Arrays, *, learning_rate: float = 0.05, **options: Any
) -> Draws:
    """Stochastic-gradient Langevin dynamics (Welling and Teh 2011): `sghmc` without momentum."""
    return sghmc(model, x, y, learning_rate=learning_rate, momentum=0.0, **options)
