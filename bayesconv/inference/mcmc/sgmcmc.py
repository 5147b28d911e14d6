"""Stochastic-gradient MCMC with a cyclical step size (Zhang et al. 2020)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc import standardized
from bayesconv.inference.mcmc.chains import Sampler, State, run_chains
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.mcmc.metric import Curvature, times, value_and_gradient
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.predictors.draws import Draws
from bayesconv.utils import checks, limits
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise

# By default a run has at least so many epochs, and so many steps, as small data has short epochs.
_EPOCHS, _STEPS = 20, 2000
# The steps after which a network's curvature is measured anew: often at first, while the chain is
# leaving its start, and then at this spacing.
_FIRST_PAUSES, _SPACING = (10, 25, 50), 100
# A network's curvature holds only nearby. So a step without momentum is at most this share of a
# typical weight; and a gradient's push, which is under 1 in equilibrium, is cut off at this.
_MOST_MOVE, _MOST_PUSH = 0.1, 3.0


@dataclass
class _Stochastic(Sampler):
    """Langevin dynamics in the splitting BAOAB (Leimkuhler and Matthews 2013), on minibatches.

    It has a Gaussian's variance right at any stable step, which is up to `2 / √curvature`. Half of
    that is the longest taken. The state holds the velocities, and a `Metric.root` times that step.

    Attributes:
        rate: The user's learning rate, or None to take the steps from the curvature.
        cycle: The number of steps in one, or None.
        settled: The first step after which a draw may be kept.
    """

    rate: float | None
    momentum: float
    temperature: float
    batch_size: int
    cycle: int | None
    settled: int

    def start(self, target: LogPosterior, positions: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        self._target, self._curvature = target, Curvature(target, seed)
        self._anchor: tuple[tf.Tensor, tf.Tensor] | None = None
        if self.rate is not None or not target.is_linear:
            self._first_root = self._root(positions)
            return positions
        self.pauses = ()
        mode, metric = self._curvature.mode(positions[:1])
        self._first_root = metric.root / math.sqrt(metric.largest)
        # The steps have to bear a sampled noise scale that is three deviations under its mode.
        # With ν degrees of freedom, its logarithm has the deviation 1 / √(2 ν).
        self._first_root *= math.exp(-3 / math.sqrt(2 * target.spare_targets))
        if self.batch_size < target.examples:
            self._anchor = mode, self._curvature.on_all_examples(mode)[1]
            # What is left of the minibatches' noise grows with the number of weights.
            self._first_root *= min(self._calm_step(target.size / self.batch_size), 1)
        return tf.repeat(mode, len(positions), 0)

    def _calm_step(self, variance: float) -> float:
        """The step at which gradients with this much noise heat the chain by a quarter.

        A step `h` adds `h² variance` to the velocity's variance, and friction takes off a share of
        about `2 (1 - momentum)`. So the temperature rises by their ratio.
        """
        return math.sqrt((1 - self.momentum) / (2 * variance + 1e-30))

    def _root(self, positions: tf.Tensor) -> tf.Tensor:
        target, n = self._target, self._target.examples
        if self.rate is None:
            metric = self._curvature.metric(positions)
            calm = self._calm_step(metric.typical * n / self.batch_size * (self.batch_size < n))
            root = metric.root * min(metric.largest**-0.5, calm)
            size = np.sqrt(np.mean(np.square(positions[:, : target.size - target.noise.size])))
            return tf.minimum(root, _MOST_MOVE * math.sqrt(1 - self.momentum) * float(size or 1))
        # A small noise scale multiplies the gradients, and no user can allow for a sampled one.
        least = np.exp(np.min(target.split(positions)[-1], initial=0))
        # A step h moves by h² (1 + momentum) / 2 times the gradient, where SGD moves by rate / n.
        step = math.sqrt(2 * self.rate / (n * (1 + self.momentum)))
        of_noise = self._calm_step(n / self.batch_size) * (2 * target.noise.targets) ** -0.5
        root = np.r_[np.full(target.size - len(of_noise), step * least), of_noise]
        return tf.constant(root, positions.dtype)

    def init(self, target: LogPosterior, positions: tf.Tensor) -> State:
        return positions, (tf.zeros_like(positions), self._first_root)

    def retune(self, state: State, done: int) -> State:
        positions, (velocity, _) = state
        if done < self.settled:
            positions = self._target.with_likeliest_noise(positions)
        return positions, (velocity, self._root(positions))

    def _gradient(self, positions: tf.Tensor, rows: tf.Tensor | None) -> tf.Tensor:
        """A minibatch's gradient. A linear model's has a control variate (Baker et al. 2019)."""
        if self._anchor is None:
            return value_and_gradient(self._target, positions, rows)[1]
        mode, exact = self._anchor
        _, gradients = value_and_gradient(self._target, tf.concat([positions, mode], 0), rows)
        return gradients[:-1] - gradients[-1:] + exact

    def step(self, target: LogPosterior, state: State, index: tf.Tensor, seed: tf.Tensor) -> State:
        (positions, (velocity, root)), n, rows = state, target.examples, None
        if self.batch_size < n:
            rows = tf.random.stateless_uniform([self.batch_size], [seed, index], 0, n, tf.int64)
        (chains, size), length = positions.shape, tf.ones([], positions.dtype)
        if self.cycle:
            length = tf.cos(math.pi / 2 * tf.cast(index % self.cycle, length.dtype) / self.cycle)
        noise = Noise(seed, "sgmcmc", index * chains, chains, positions.dtype).normal([size])
        push = length * times(self._gradient(positions, rows), root)
        if self.rate is None:
            push = tf.clip_by_norm(push, _MOST_PUSH * math.sqrt(size), [1])
        pushed = velocity + push
        velocity = self.momentum * pushed
        velocity += math.sqrt((1 - self.momentum**2) * self.temperature) * noise
        return positions + length / 2 * times(pushed + velocity, root), (velocity, root)


def sghmc(
    model: Network,
    x: Arrays,
    y: Arrays,
    *,
    likelihood: LikelihoodArgument | None = None,
    draws: int = 32,
    chains: int = 1,
    epochs: float | None = None,
    batch_size: int = 128,
    learning_rate: float | None = None,
    momentum: float = 0.9,
    cycles: int = 4,
    burn_in: float = 0.5,
    temperature: float = 1.0,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Samples by stochastic-gradient Hamiltonian Monte Carlo, from the model's weights.

    It is SGD with momentum on `-log posterior / n`, plus noise. Its steps follow the measured
    curvature, and any noise scale that is not given is sampled too. There is no accept step, so a
    network's draws are somewhat biased. A linear model starts at its mode, and has next to no bias.

    Args:
        model: An ordinary Keras model, a Bayesian network or a `BayesianModel`.
        x: The training inputs, as arrays `[n, ...]`.
        y: Their targets.
        likelihood: A name or a `Likelihood`. A `BayesianModel` has its own.
        draws: Draws per chain.
        chains: Chains, which share their minibatches and run in one pass.
        epochs: The length of the whole run; by default 20, or as many as make 2,000 steps.
        batch_size: Examples per step, drawn with replacement; all of them if there are no more.
        learning_rate: That at the start of a cycle, from which it falls to zero along a cosine. If
            given, it replaces the measured steps. Where a sampled noise scale is under 1, it is
            multiplied by that scale's square.
        momentum: One minus the friction.
        cycles: How many cycles; 0 keeps the learning rate constant.
        burn_in: The share of each cycle that gives no draws.
        temperature: 1 samples the posterior; less, a sharper one.
        seed: Fixes the run.
        verbose: Show a progress bar on long runs.

    Returns:
        The draws. From 8 a chain, their `diagnostics` hold `r_hat` and the effective sample size.

    Raises:
        ValueError: If the likelihood is missing, or `epochs` is too short for the draws.

    References:
        Chen et al. (2014). Stochastic gradient Hamiltonian Monte Carlo.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> draws = bc.inference.sghmc(net, x, y, likelihood="gaussian", seed=0)
        >>> round(draws.predict_distribution(np.ones((1, 1))).mean.item(), 1)
        2.0
    """
    chains = limits.chains(chains, draws := limits.draws(draws))
    target = standardized.posterior(model, x, y, likelihood, needs_start=True)
    n = target.examples
    batch = min(checks.integer(batch_size, "batch_size"), n)
    rounds = max(checks.integer(cycles, "cycles", 0), 1)
    burn_in = checks.fraction(burn_in, "burn_in")
    if epochs is None:
        epochs = max(_EPOCHS, max(_STEPS, 4 * (draws + rounds) / (1 - burn_in)) * batch / n)
    length = math.ceil(checks.positive(epochs, "epochs") * n / batch / rounds)
    rate = None if learning_rate is None else checks.positive(learning_rate, "learning_rate")
    if checks.positive(momentum, "momentum", or_zero=True) >= 1:
        raise checks.refuse("momentum", "be below 1", momentum)
    temperature = checks.positive(temperature, "temperature", or_zero=True)
    steps = np.arange(rounds * length)
    eligible = steps[steps % length >= burn_in * length] + 1
    if len(eligible) < draws:
        rule = f"leave a step after burn-in for each of {draws} draws"
        raise checks.refuse("epochs", rule, epochs)
    kept = eligible[np.arange(1, draws + 1) * len(eligible) // draws - 1].tolist()
    sampler = _Stochastic(
        rate, momentum, temperature, batch, length if cycles else None, eligible[0]
    )
    sampler.pauses = [at for at in (*_FIRST_PAUSES, *steps[_SPACING::_SPACING]) if at < kept[-1]]
    sampler.if_diverged = (
        "Likely cause: the steps are too long for this posterior: give a lower `learning_rate`. "
        f"Received: learning_rate={learning_rate}"
    )
    return run_chains(target, sampler, kept, chains, seed, verbose)


def sgld(model: Network, x: Arrays, y: Arrays, **options: Any) -> Draws:
    """Samples by stochastic-gradient Langevin dynamics, which is `sghmc` without momentum.

    Args:
        model: An ordinary Keras model, a Bayesian network or a `BayesianModel`.
        x: The training inputs, as arrays `[n, ...]`.
        y: Their targets.
        **options: Those of `sghmc`, such as `likelihood`, `draws` and `epochs`.

    Returns:
        Draws with the `diagnostics` of `sghmc`.

    Raises:
        ValueError: If the likelihood is missing, or `epochs` is too short for the draws.

    References:
        Welling and Teh (2011). Bayesian learning via stochastic gradient Langevin dynamics.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> len(bc.inference.sgld(net, x, y, likelihood="gaussian", draws=16, seed=0))
        16
    """
    return sghmc(model, x, y, momentum=0.0, **options)
