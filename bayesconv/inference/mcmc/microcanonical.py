"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023; for networks, Sommer et al. 2025)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.inference.mcmc import standardized
from bayesconv.inference.mcmc.chains import LEAST_DRAWS, Sampler, State, run_chains
from bayesconv.inference.mcmc.learned_priors import Coordinates, usual_scale
from bayesconv.inference.mcmc.log_posterior import LogPosterior
from bayesconv.inference.mcmc.metric import Curvature
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import table
from bayesconv.ops import execution
from bayesconv.predictors.draws import Draws
from bayesconv.training import units
from bayesconv.training.adam import Adam
from bayesconv.utils import checks, limits
from bayesconv.utils.types import Arrays, Network
from bayesconv.weights.noise import Noise
from bayesconv.weights.priors import Normal

# The step size from which the tuning starts. It can grow e-fold in 50 steps.
_FIRST_STEP = 0.003
# In tuning, the logarithm of the step moves by this rate, times the relative excess of the energy's
# squared error, which counts up to the limit. So one wild step shortens the next by at most 17%.
_TUNING_RATE, _MOST_EXCESS = 0.02, 10.0
# A step whose squared error is so many times the aim has diverged. It is undone, and reversed.
_UNDONE = 1000
# A network's chains start so far apart, in units of the prior, and take so many steps of Adam.
_APART, _ADAM_STEPS, _ADAM_RATE = 0.3, 500, 0.02


class Particle(NamedTuple):
    """Each chain's coordinates and unit velocity, with the energy there and its gradient."""

    coordinates: tf.Tensor
    velocity: tf.Tensor
    energy: tf.Tensor
    gradient: tf.Tensor


def _turned(velocity: tf.Tensor, gradient: tf.Tensor, time: tf.Tensor) -> list[tf.Tensor]:
    """The velocity once it has turned downhill for `time`, and the change of kinetic energy.

    With `e` the unit vector downhill and `δ = time |gradient| / (d - 1)`, the velocity `u` becomes
    `u + (sinh δ + e·u (cosh δ - 1)) e`, normalised. The energy changes by
    `(d - 1) log(cosh δ + e·u sinh δ)` (Robnik et al. 2023). Both are in `z = exp(-δ)` here, which
    cannot overflow.
    """
    others = velocity.shape[1] - 1
    steepness = tf.norm(gradient, axis=1, keepdims=True)
    down = tf.math.divide_no_nan(-gradient, steepness)
    along, delta = tf.reduce_sum(velocity * down, 1, keepdims=True), time * steepness / others
    z = tf.exp(-delta)
    turned = down * ((1 - z) * (1 + z + along * (1 - z))) + 2 * z * velocity
    change = others * (delta + tf.math.log1p((1 - along) * tf.math.expm1(-2 * delta) / 2))
    return [tf.math.l2_normalize(turned, 1), change]


class Microcanonical(Sampler):
    """Moves at a constant speed, and turns towards lower energy. A step takes one gradient.

    Beside the positions, the state holds a `Particle`, each chain's step size, and the numbers of
    steps that were made and undone since the tuning.

    Args:
        target: The posterior.
        rows: The examples of each chain; or a single array of them, for all the chains.
        chains: Their number.
        energy_error: The aim for the squared change of the energy in a step, per coordinate.
        warmup: The number of steps in which the step size is tuned.

    Attributes:
        coordinates: Those in which the chains move, to be set before `init`.
    """

    coordinates: Coordinates

    def __init__(
        self,
        target: LogPosterior,
        rows: Sequence[np.ndarray],
        chains: int,
        energy_error: float,
        warmup: int,
    ) -> None:
        self._target, self._error, self._warmup = target, energy_error, warmup
        # On a CPU, XLA speeds up small dense layers, and slows down convolutions.
        program, entries = target.data.program, target.data.table
        is_dense = all(len(w.spec.shape) <= 2 for w in program.whole.values())
        self.jit_compile = is_dense and program.can_fold(entries)
        if self.jit_compile and len(rows) == 1:
            # Copying a table's rows for each chain costs less than transposing the activations.
            rows = [*rows] * chains
        longest = max(map(len, rows))
        # A piece's activation and its gradient stay in the cache, for all the chains.
        room = execution.current().cache_bytes // 2
        size = max(room // (chains * target.data.trace.activation_bytes), 1)
        size = math.ceil(longest / (pieces := math.ceil(longest / size)))
        # The last piece is filled up with rows that do not count.
        filled = np.array([np.resize(each, pieces * size) for each in rows])
        counted = np.array([np.arange(pieces * size) < len(each) for each in rows], float)
        shape = [pieces, size] if len(rows) == 1 else [pieces, chains, size]
        self._pieces = [
            tf.constant(a.reshape(-1, pieces, size).swapaxes(0, 1).reshape(shape))
            for a in (filled, counted)
        ]
        self._energy = execution.current().graph(self._energy_and_gradient)

    def _log_likelihood(self, states: tf.Tensor) -> list[tf.Tensor]:
        """Each chain's log-likelihood in float64, and its gradient, summed over the pieces."""

        @execution.with_kernel
        def add(index: tf.Tensor, total: tf.Tensor, gradient: tf.Tensor) -> list[tf.Tensor]:
            rows, counted = (each[index] for each in self._pieces)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(states)
                terms = tf.cast(self._target.log_likelihood(states, rows), tf.float64)
                value = tf.reduce_sum(terms * counted, 1)
            return [index + 1, total + value, gradient + tape.gradient(value, states)]

        first = [tf.constant(0), tf.zeros(states.shape[0], tf.float64), tf.zeros_like(states)]
        if (count := self._pieces[0].shape[0]) == 1:
            return add(*first)[1:]
        return tf.while_loop(lambda i, *_: i < count, add, first, parallel_iterations=1)[1:]

    def _energy_and_gradient(self, coordinates: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(coordinates)
            states, prior = self.coordinates(coordinates)
        value, slope = self._log_likelihood(states)
        gradient = tape.gradient([states, prior], coordinates, [slope, tf.ones_like(prior)])
        return [-(value + tf.cast(prior, tf.float64))[:, None], -gradient]

    def init(self, target: LogPosterior, positions: tf.Tensor) -> State:
        energy, gradient = self._energy(coordinates := self.coordinates.of(positions))
        particle = Particle(coordinates, tf.math.l2_normalize(-gradient, 1), energy, gradient)
        step = tf.fill([len(positions), 1], tf.constant(_FIRST_STEP, positions.dtype))
        return positions, (particle, step, tf.zeros(2))

    def step(self, target: LogPosterior, state: State, index: tf.Tensor, seed: tf.Tensor) -> State:
        old, step, counts = state[1]
        chains, size = old.coordinates.shape
        velocity, first_change = _turned(old.velocity, old.gradient, step / 2)
        energy, gradient = self._energy(coordinates := old.coordinates + step * velocity)
        velocity, second_change = _turned(velocity, gradient, step / 2)
        change = tf.cast(energy - old.energy, step.dtype) + first_change + second_change
        excess = tf.square(change) / (size * self._error)
        is_kept = excess < _UNDONE
        tried = Particle(coordinates, velocity, energy, gradient)
        back = old._replace(velocity=-old.velocity)
        new = Particle(*(tf.where(is_kept, a, b) for a, b in zip(tried, back, strict=True)))

        # The velocity forgets its direction over a path as long as a draw from the prior, L = √d.
        # Noise of variance (exp(2 step / L) - 1) / d leaves it a correlation of exp(-step / L).
        noise = Noise(seed, "mclmc", index * chains, chains, step.dtype).normal([size])
        noise *= tf.sqrt(tf.math.expm1(2 * step / math.sqrt(size)) / size)
        new = new._replace(velocity=tf.math.l2_normalize(new.velocity + noise, 1))

        is_tuning = index < self._warmup
        excess = tf.where(excess < _MOST_EXCESS, excess, _MOST_EXCESS)
        step = tf.where(is_tuning, step * tf.exp(_TUNING_RATE * (1 - excess)), step)
        added = [chains, tf.math.count_nonzero(~is_kept, dtype=tf.float32)]
        counts = tf.where(is_tuning, counts, counts + added)
        return self.coordinates(new.coordinates)[0], (new, step, counts)

    def diagnostics(self, state: State) -> dict[str, float]:
        _, step, (made, undone) = state[1]
        return {"step_size": float(np.mean(step)), "undone_share": float(undone / made)}


class _FromTheModel(Microcanonical):
    """Finds its own start: a linear model's at its mode, and a network's by a short run of Adam."""

    if_diverged = "Likely cause: the inputs or the targets are far too large: standardise them."
    learns_priors = True

    def start(self, target: LogPosterior, positions: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        usual, positions = self._in_the_units_of_the_data(positions)
        if target.is_linear:
            wide = {key: Normal(math.e * scale) for key, scale in usual.items()}
            target.priors |= table.priors_from(table.with_priors(target.data.free, wide))
            mode, metric = Curvature(target, seed).mode(positions[:1])
            self.coordinates = Coordinates(target, usual, (mode, metric.root))
            positions = tf.repeat(mode, len(positions), 0)
        else:
            self.coordinates = Coordinates(target, usual)
        first = self.coordinates.of(positions)
        apart = Noise(seed, "start", 0, len(first), first.dtype).normal([self.coordinates.size])
        first += _APART * apart * self.coordinates.is_weight
        if target.is_linear:
            return self.coordinates(first)[0]
        return target.with_likeliest_noise(self.coordinates(self._descended(first))[0])

    def _in_the_units_of_the_data(self, positions: tf.Tensor) -> tuple[dict[str, float], tf.Tensor]:
        """The median scales of the priors that are learned, and positions of that size."""
        target, free = self._target, self._target.data.free
        growth, offset = units.measure(target.data.program, target.outputs, target.data.sample())
        growth, offset = (1, 1) if target.is_standardized else (growth, offset)
        growth = units.beyond_slack(growth) / units.beyond_slack(1 / growth if growth else 1)
        factors = {
            key: units.beyond_slack(offset) if w.spec.is_bias else growth ** (len(w.spec.shape) > 1)
            for key, w in free.items()
            if self.learns_priors and units.is_default(w)
        }
        weights = target.unflatten(positions)
        weights |= {k: f * weights[k] for k, f in factors.items() if not free[k].spec.is_bias}
        usual = {key: factor * usual_scale(free[key].spec) for key, factor in factors.items()}
        return usual, target.with_likeliest_noise(target.flatten(weights))

    def _descended(self, coordinates: tf.Tensor) -> tf.Tensor:
        """The coordinates after Adam. The scales stay, since their mode is no typical value."""
        rate = tf.constant(_ADAM_RATE * self.coordinates.is_weight, coordinates.dtype)

        def step(index: tf.Tensor, adam: Adam) -> tuple[tf.Tensor, Adam]:
            return index + 1, adam.stepped(self._energy(adam.values)[1], rate, index)

        def run(first: Adam) -> Adam:
            return tf.while_loop(lambda i, _: i < _ADAM_STEPS, step, (0, first))[1]

        return execution.current().graph(run)(Adam.at(coordinates)).values


def mclmc(
    model: Network,
    x: Arrays,
    y: Arrays,
    *,
    likelihood: LikelihoodArgument | None = None,
    sample_weight: Arrays | None = None,
    draws: int = 40,
    chains: int = 5,
    steps: int = 6000,
    warmup: int = 3000,
    energy_error: float = 5e-4,
    learn_priors: bool = True,
    seed: int | None = None,
    verbose: bool = True,
) -> Draws:
    """Samples a small network's posterior by microcanonical Langevin Monte Carlo.

    All chains run in one batched pass. Each step takes one gradient on all the examples, in pieces,
    and there is no accept step. Any noise scale that is not given is sampled too, and each draw
    keeps its own.

    The chains of a network tend to stay in different modes, so `r_hat` is often well above 1. Their
    mixture then predicts well, but is no exact posterior.

    Args:
        model: An ordinary Keras model, a Bayesian network or a `BayesianModel`, trained or not.
        x: The training inputs, as arrays `[n, ...]`.
        y: Their targets.
        likelihood: A name or a `Likelihood`. A `BayesianModel` has its own.
        sample_weight: A factor on the log-likelihood of each example, or of each element.
        draws: Draws per chain, evenly spaced over `steps`.
        chains: Chains, which start near the model's weights.
        steps: The steps after the warm-up.
        warmup: Steps that tune each chain's step size, and are dropped.
        energy_error: The squared change of the energy in a step, per coordinate, at which the
            tuning aims. 1e-2 takes a network further in the same time, with more bias.
        learn_priors: Give each tensor a Gaussian prior whose scale is sampled with it. A prior that
            you gave to a layer is kept either way.
        seed: Fixes the run.
        verbose: Show a progress bar on long runs.

    Returns:
        Draws whose `diagnostics` hold the worst split `r_hat` and effective sample size `ess` of
        the predictions on some training examples, the `step_size`, and the `undone_share` of the
        steps.

    Raises:
        ValueError: If the likelihood is missing, or the targets do not suit it.

    References:
        Robnik et al. (2023). Microcanonical Hamiltonian Monte Carlo.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 1))
        >>> y = 2 * x[:, 0] + np.random.default_rng(1).normal(0, 0.1, 100)
        >>> net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> draws = bc.inference.mclmc(net, x, y, likelihood="gaussian", steps=500, warmup=500)
        >>> round(draws.predict_distribution(np.ones((1, 1))).mean.item(), 1)
        2.0
    """
    chains = limits.chains(chains, draws := limits.draws(draws, minimum=LEAST_DRAWS))
    steps, warmup = checks.integer(steps, "steps", draws), checks.integer(warmup, "warmup", 100)
    error = checks.positive(energy_error, "energy_error")
    target = standardized.posterior(
        model, x, y, likelihood, sample_weight, learns_priors=learn_priors
    )
    sampler = _FromTheModel(target, [np.arange(target.examples)], chains, error, warmup)
    sampler.learns_priors = learn_priors
    kept = [warmup + steps * number // draws for number in range(1, draws + 1)]
    result = run_chains(target, sampler, kept, chains, seed, verbose)
    del result.diagnostics["r_hat_weights"]
    return result
