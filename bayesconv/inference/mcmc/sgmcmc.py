"""Stochastic-gradient MCMC with a cyclical step size (Zhang et al. 2020)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc.chains import Sampler, State, run_chains
from bayesconv.inference.mcmc.log_posterior import LogPosterior, least_fitted_scale
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, limits
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise


@dataclass
class _Stochastic(Sampler):
    """SGD with momentum and noise. `cycle` is the number of steps of one, or None."""

    rate: float
    momentum: float
    temperature: float
    batch_size: int
    cycle: int | None
    if_diverged: str

    def init(self, target: LogPosterior, positions: tf.Tensor) -> State:
        return positions, tf.zeros_like(positions)

    def step(self, target: LogPosterior, state: State, index: tf.Tensor, seed: tf.Tensor) -> State:
        (positions, velocity), n, rows = state, target.examples, None
        if self.batch_size < n:
            rows = tf.random.stateless_uniform([self.batch_size], [seed, index], 0, n, tf.int64)
        with tf.GradientTape() as tape:
            tape.watch(positions)
            value = target(positions, rows)
        (chains, size), rate = positions.shape, tf.constant(self.rate, positions.dtype)
        if self.cycle:
            rate *= (tf.cos(math.pi * tf.cast(index % self.cycle, rate.dtype) / self.cycle) + 1) / 2
        noise = Noise(seed, "sgmcmc", index * chains, chains, positions.dtype).normal([size])
        velocity = self.momentum * velocity + rate / n * tape.gradient(value, positions)
        velocity += tf.sqrt(2 * (1 - self.momentum) * self.temperature / n * rate) * noise
        return positions + velocity, velocity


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
    n = target.examples
    batch = min(checks.integer(batch_size, "batch_size"), n)
    rounds = max(checks.integer(cycles, "cycles", 0), 1)
    length = math.ceil(checks.positive(epochs, "epochs") * n / batch / rounds)
    # A small noise scale multiplies the gradients, and the caller could not allow for a fitted one.
    peak = checks.positive(learning_rate, "learning_rate") * least_fitted_scale(target) ** 2
    if checks.positive(momentum, "momentum", or_zero=True) >= 1:
        raise checks.refuse("momentum", "be below 1", momentum)
    temperature = checks.positive(temperature, "temperature", or_zero=True)
    steps = np.arange(rounds * length)
    eligible = steps[steps % length >= checks.fraction(burn_in, "burn_in") * length] + 1
    if len(eligible) < draws:
        raise checks.refuse(
            "epochs", f"leave a step after burn-in for each of {draws} draws", epochs
        )
    kept = eligible[np.arange(1, draws + 1) * len(eligible) // draws - 1].tolist()
    cause = (
        "Likely cause: `learning_rate` is too high for this posterior. "
        f"Received: learning_rate={learning_rate}"
    )
    sampler = _Stochastic(peak, momentum, temperature, batch, length if cycles else None, cause)
    return run_chains(target, sampler, kept, chains, seed, verbose)


def sgld(
    model: Network, x: Arrays, y: Arrays, *, learning_rate: float = 0.05, **options: Any
) -> Draws:
    """Stochastic-gradient Langevin dynamics (Welling and Teh 2011): `sghmc` without momentum."""
    return sghmc(model, x, y, learning_rate=learning_rate, momentum=0.0, **options)
