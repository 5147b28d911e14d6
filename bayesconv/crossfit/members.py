"""The plain ensemble: ordinary networks, trained on minibatches. Dropout and IVON build on it.

The learning rate is constant, and a member answers with a running average of its weights (Polyak
and Juditsky 1992). That does what a decaying rate would, for a run that may be stopped at any step.
"""

import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.conversion import starts
from bayesconv.crossfit.candidate import Candidate, Sample
from bayesconv.crossfit.gradients import Gradients, batches
from bayesconv.crossfit.problem import Problem
from bayesconv.ops.axes import Size
from bayesconv.training.adam import Adam
from bayesconv.utils import data
from bayesconv.utils.types import Params
from bayesconv.weights.noise import hash_name

# A kernel's learning rate is this share of its entries' first size, within limits.
_RELATIVE_RATE, _RATE_LIMITS = 0.05, (1e-3, 1e-2)
# The rates of other weights, and of the likelihood's variables.
_OTHER_RATE, _LIKELIHOOD_RATE = 3e-3, 0.02
# Weights that were trained before get this share of their rate.
_LEARNED_SHARE = 0.1
# The average reaches back over about one part in so many of the run.
_PARTS = 8.0
# A draw has this share of the noise of a step. All of it would need many more draws to average out.
_SPREAD = 0.5
# A run ends after the longer of these.
_MOST_STEPS, _MOST_EPOCHS = 5000, 40
# From so many numbers in all the members on, an update gains from being compiled by XLA.
_FUSED_NUMBERS = 50_000


class State(NamedTuple):
    """The members between two steps.

    Attributes:
        weights: Their states of the problem's target, with the optimiser's.
        shared: The same of `Sample.shared`.
        average: That of their states, and of their statistics.
        precision: That of each weight, for a method that has one.
    """

    weights: Adam
    shared: Adam
    statistics: Params
    average: tuple[tf.Tensor, Params]
    precision: tf.Tensor


def first_sample(problem: Problem, gradients: Gradients, values: Params | None = None) -> Sample:
    """Each member's start, or one from these other `values` of its weights."""
    count = problem.members
    statistics = {key: tf.stack([value] * count) for key, value in gradients.statistics.items()}
    states = problem.target.flatten(values or problem.starts)
    shared = tf.constant(np.concatenate([[], *map(np.ravel, gradients.shared)]), states.dtype)
    return data.take(Sample(states, statistics, shared), None)


class Ensemble(Candidate):
    """Trains by Adam. A subclass adds noise to the weights of each step, and of each draw."""

    name = "ensemble"

    def __init__(self, problem: Problem, gradients: Gradients) -> None:
        super().__init__(problem)
        self.gradients = gradients
        self._seed = tf.constant(problem.seed ^ hash_name(self.name), tf.int64)
        self.most_steps = max(_MOST_STEPS, round(_MOST_EPOCHS * problem.epoch))
        self.step_work = problem.members * problem.batch_size * problem.work
        # The root mean square of each kernel at the start; None for the other weights.
        self._sizes = {
            key: float(np.sqrt(np.mean(np.square(each)))) if each.ndim > 2 else None
            for key, each in problem.starts.items()
        }
        self._rate = self._by_entry(list(map(self._rate_of, self._sizes)), _LIKELIHOOD_RATE)
        is_fused = problem.members * problem.target.size >= _FUSED_NUMBERS
        options = {"autograph": False, "jit_compile": is_fused and tf.test.is_built_with_xla()}
        self._traced_update = tf.function(self._update, **options)
        self._traced_steps = tf.function(self._steps, autograph=False)

    def _by_entry(self, values: list[float], of_noise: float) -> tf.Tensor:
        """A number for each weight, and one for the noise scales, as a state."""
        target = self.problem.target
        specs = [weight.spec for weight in target.data.free.values()]
        sizes = [*(math.prod(spec.shape) for spec in specs), target.noise.size]
        return tf.constant(np.repeat([*values, of_noise], sizes), specs[0].dtype)

    def _rate_of(self, key: str) -> float:
        size = self._sizes[key]
        rate = _OTHER_RATE if size is None else np.clip(_RELATIVE_RATE * size, *_RATE_LIMITS)
        return rate * _LEARNED_SHARE if key in self.problem.learned else rate

    def start(self, sample: Sample) -> State:
        states, statistics, shared = data.take(sample, 0)
        optimizers = Adam.at(states), Adam.at(shared)
        return State(*optimizers, statistics, (states, statistics), tf.zeros([], states.dtype))

    def _noise(self, purpose: str, step: Size) -> tf.Tensor:
        """The random numbers of one step or one draw."""
        return tf.zeros([])

    def _noisy(self, states: tf.Tensor, state: State, noise: tf.Tensor) -> tf.Tensor:
        return states

    def _stepped(
        self, state: State, gradient: tf.Tensor, noise: tf.Tensor, index: tf.Tensor
    ) -> State:
        return state._replace(weights=state.weights.stepped(gradient, self._rate, index))

    def _update(
        self, state: State, gradient: tf.Tensor, noise: tf.Tensor, index: tf.Tensor
    ) -> State:
        # A batch whose loss overflows is not to ruin its member.
        gradient = tf.where(tf.abs(gradient) < 1e15, gradient, 0)
        state = self._stepped(state, gradient, noise, index)
        share = _PARTS / (tf.cast(index, gradient.dtype) + _PARTS)

        def averaged(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            return old + tf.cast(share, old.dtype) * (new - old)

        now = state.weights.values, state.statistics
        return state._replace(average=keras.tree.map_structure(averaged, state.average, now))

    def _constrained(self, states: tf.Tensor) -> tf.Tensor:
        """Under the constraints of the user's layers."""
        target, origins = self.problem.target, self.problem.origins
        if not any(origin.variable.constraint for origin in origins.values()):
            return states
        weights = target.unflatten(states)
        for key, origin in origins.items():
            if constraint := origin.variable.constraint:
                weights[key] = tf.stack(list(map(constraint, tf.unstack(weights[key]))))
        return tf.concat([*target.split(target.flatten(weights))[:-1], target.split(states)[-1]], 1)

    def _step(self, state: State, index: tf.Tensor, rows: tf.Tensor) -> State:
        noise = self._noise("step", index)
        point = self._noisy(state.weights.values, state, noise)
        arguments = state.statistics, state.shared.values, rows, [self._seed, index]
        gradient, statistics, of_shared = self.gradients(point, *arguments)
        state = self._traced_update(state._replace(statistics=statistics), gradient, noise, index)
        # The later candidates keep these as they find them, so that all can be mixed.
        if self.gradients.shared and type(self) is Ensemble:
            state = state._replace(shared=state.shared.stepped(of_shared, _LIKELIHOOD_RATE, index))
        values = self._constrained(state.weights.values)
        return state._replace(weights=state.weights._replace(values=values))

    def _steps(self, state: State, start: tf.Tensor, rows: tf.Tensor) -> State:
        def step(done: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            return done + 1, self._step(state, start + done, rows[done])

        count, first = tf.shape(rows, tf.int64)[0], (tf.zeros([], tf.int64), state)
        return tf.while_loop(lambda done, _: done < count, step, first, parallel_iterations=1)[1]

    def advance(self, state: State, start: int, stop: int) -> State:
        rows = tf.constant(batches(self.problem, self.name, start, stop))
        specs = tf.TensorSpec([], tf.int64), tf.TensorSpec([None, *rows.shape[1:]], rows.dtype)
        run = self._traced_steps.get_concrete_function(state, *specs)
        return run(state, tf.constant(start, tf.int64), rows)

    def revived(self, state: State, dead: np.ndarray, step: int) -> State:
        if type(self) is not Ensemble:
            return state
        problem = self.problem
        values = starts.first_values(problem.origins, problem.kept, len(dead), problem.seed, step)
        fresh = self.start(first_sample(problem, self.gradients, values))

        def mixed(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            return tf.where(dead.reshape(-1, *[1] * (old.shape.rank - 1)), new, old)

        fields = ("weights", "statistics", "average")
        each = (
            keras.tree.map_structure(mixed, getattr(fresh, f), getattr(state, f)) for f in fields
        )
        return state._replace(**dict(zip(fields, each, strict=True)))

    def draw(self, state: State, step: int) -> Sample:
        """The members get the same noise scales, since each one's own only reflects its overfit."""
        states, statistics = state.average
        states += _SPREAD * (self._noisy(states, state, self._noise("draw", step)) - states)
        *weights, scales = self.problem.target.split(self._constrained(states))
        states = tf.concat([*weights, 0 * scales + tf.reduce_mean(scales, 0)], 1)
        return data.take(Sample(states, statistics, state.shared.values), None)
