"""The one trainer of members: a `Rule` on the minibatches of a `Source`.

The learning rate is constant, and a member answers with a running average of its weights (Polyak
and Juditsky 1992). That does what a decaying rate would, for a run that may be stopped at any step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.conversion import starts
from bayesconv.engine.tracing import specs_of
from bayesconv.fitting.gradients import Gradients
from bayesconv.fitting.method import MemberDraws, Method
from bayesconv.fitting.rules import LIKELIHOOD_RATE, Rule
from bayesconv.ops import execution
from bayesconv.ops.axes import Size
from bayesconv.training.adam import Adam
from bayesconv.utils import data
from bayesconv.utils.types import Params, Tensors
from bayesconv.weights.noise import Noise, hash_name

# The running average covers about the last eighth of the run.
_PARTS = 8.0
# A draw has this share of the noise of a step. All of it would need many more draws to average out.
_SPREAD = 0.5
# A draw's batch statistics are measured on so many batches, a momentum of 0.9's worth.
_BATCHES = 10
# A run ends after the longer of these. A stream of unknown length sets no such limit.
_MOST_STEPS, _MOST_EPOCHS, _OPEN_STEPS = 5000, 40, 10**8
# A run that goes on from trained members is first scored after so many steps.
_FIRST_STEPS_ONWARD = 100
# From so many numbers in all the members on, an update gains from being compiled by XLA.
_FUSED_NUMBERS = 50_000


class TrainerState(NamedTuple):
    """The members between two steps.

    Attributes:
        weights: `[members, size]`.
        of_rule: The rule's own state.
        shared: The likelihoods' variables that all the members share, with their optimiser's state.
        statistics: Each member's other variables, such as batch statistics.
        average: The running average of the weights, and of the statistics.
    """

    weights: tf.Tensor
    of_rule: Any
    shared: Adam
    statistics: Params
    average: tuple[tf.Tensor, Params]


def first_draws(gradients: Gradients, values: Params | None = None) -> MemberDraws:
    """Each member's start, or one from these other `values` of its weights."""
    task = gradients.task
    statistics = {key: tf.stack([a] * task.members) for key, a in gradients.statistics.items()}
    weights = task.target.flatten(values or task.starts)
    shared = tf.constant(np.concatenate([[], *map(np.ravel, gradients.shared)]), weights.dtype)
    return data.take(MemberDraws(weights, statistics, shared), None)


class Trainer(Method):
    """Trains all the members at once.

    Args:
        rule: How a gradient moves them.
        gradients: Those of the task's network.
        is_first: The members start untrained. Only this run restarts dead members, and trains the
            variables that they share: later runs keep those, so that all can be mixed.
    """

    def __init__(self, rule: Rule, gradients: Gradients, is_first: bool = False) -> None:
        super().__init__(task := gradients.task)
        self._rule, self.gradients, self.is_first = rule, gradients, is_first
        self.name, self.draws, self._source = rule.name, rule.draws, task.source
        self.first_steps = Method.first_steps if is_first else _FIRST_STEPS_ONWARD
        usual = max(_MOST_STEPS, round(_MOST_EPOCHS * task.steps_per_epoch))
        self.most_steps = (is_first and task.length) or (_OPEN_STEPS if task.is_open else usual)
        self.is_fixed = is_first and task.recipe.has_length
        self.draw_steps = _BATCHES * (bool(gradients.momenta) and not rule.is_users)
        self.step_work = task.members * task.batch_size * task.work
        self._seed = tf.constant(task.seed ^ hash_name(self.name), tf.int64)
        is_fused, here = task.members * task.target.size >= _FUSED_NUMBERS, execution.current()
        self._traced_update = here.traced(self._update, xla=is_fused and not rule.is_users)
        self._run = here.compiled(self._runner)

    def reason_to_skip(self) -> str | None:
        return self._rule.reason_to_skip()

    def start(self, sample: MemberDraws) -> TrainerState:
        weights, statistics, shared = data.take(sample, 0)
        of_rule = self._rule.init(weights)
        return TrainerState(weights, of_rule, Adam.at(shared), statistics, (weights, statistics))

    def _noise(self, purpose: str, step: Size) -> tf.Tensor:
        members, dtype = self.task.members, self._rule.rates.dtype
        return self._rule.noise(Noise(self._seed, purpose, step * members, members, dtype))

    def _update(
        self, state: TrainerState, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> TrainerState:
        # A batch whose loss overflows is not to ruin its member.
        gradient = tf.where(tf.abs(gradient) < 1e15, gradient, 0)
        weights, of_rule = self._rule.update(state.weights, state.of_rule, gradient, noise, step)
        share = _PARTS / (tf.cast(step, gradient.dtype) + _PARTS)

        def averaged(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            return old + tf.cast(share, old.dtype) * (new - old)

        average = keras.tree.map_structure(averaged, state.average, (weights, state.statistics))
        return state._replace(weights=weights, of_rule=of_rule, average=average)

    def _constrained(self, flat: tf.Tensor) -> tf.Tensor:
        """The weights under the constraints of the user's layers."""
        target, origins = self.task.target, self.task.origins
        if not any(origin.variable.constraint for origin in origins.values()):
            return flat
        weights = target.unflatten(flat)
        for key, origin in origins.items():
            if constraint := origin.variable.constraint:
                weights[key] = tf.stack(list(map(constraint, tf.unstack(weights[key]))))
        return tf.concat([*target.split(target.flatten(weights))[:-1], target.split(flat)[-1]], 1)

    def _step(
        self, xla: bool, state: TrainerState, step: tf.Tensor, batch: data.Batch
    ) -> TrainerState:
        noise = self._noise("step", step)
        point = self._rule.sample(state.weights, state.of_rule, noise)
        arguments = state.statistics, state.shared.values, batch, [self._seed, step], xla
        gradient, statistics, of_shared = self.gradients.of_batch(point, *arguments)
        state = self._traced_update(state._replace(statistics=statistics), gradient, noise, step)
        if self.gradients.shared and self.is_first:
            state = state._replace(shared=state.shared.stepped(of_shared, LIKELIHOOD_RATE, step))
        return state._replace(weights=self._constrained(state.weights))

    def _runner(self, xla: bool) -> Callable[..., TrainerState]:
        """Many steps in one call. Under XLA each is one program, once its batch is gathered."""
        here, one = execution.current(), partial(self._step, xla)
        if xla and self.task.team.is_alone:
            one = here.traced(one, xla=True)

        @here.traced
        def steps(state: TrainerState, start: tf.Tensor, stop: tf.Tensor, examples: Tensors) -> Any:
            def body(step: tf.Tensor, state: TrainerState) -> tuple[tf.Tensor, TrainerState]:
                return step + 1, one(
                    state, step, self._source.batch(data.take(examples, step - start))
                )

            return tf.while_loop(
                lambda i, _: i < stop, body, (start, state), parallel_iterations=1
            )[1]

        return lambda *given: steps.get_concrete_function(*given[:3], specs_of(given[3]))(*given)

    def advance(self, state: TrainerState, start: int, stop: int) -> TrainerState:
        for examples in self._source.blocks(self.name, start, stop):
            ends = tf.constant([start, start := start + data.count(examples)], tf.int64)
            state = self._run(state, *ends, examples)
        return state

    def revived(self, state: TrainerState, dead: np.ndarray, step: int) -> TrainerState:
        if not self.is_first or self._rule.is_users:
            return state
        task = self.task
        values = starts.first_values(task.origins, task.kept, len(dead), task.seed, step)
        fresh = self.start(first_draws(self.gradients, values))

        def mixed(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            return tf.where(dead.reshape(-1, *[1] * (old.shape.rank - 1)), new, old)

        both = (each._replace(shared=()) for each in (fresh, state))  # type: ignore[arg-type]
        return keras.tree.map_structure(mixed, *both)._replace(shared=state.shared)

    def draw(self, state: TrainerState, step: int) -> MemberDraws:
        """The members get the same noise scales, since each one's own only reflects its overfit."""
        flat = self._rule.answer(state.weights, state.of_rule, state.average[0])
        statistics = state.statistics if self._rule.is_users else state.average[1]
        flat += _SPREAD * (self._rule.sample(flat, state.of_rule, self._noise("draw", step)) - flat)
        *weights, scales = self.task.target.split(self._constrained(flat))
        flat = tf.concat([*weights, 0 * scales + tf.reduce_mean(scales, 0)], 1)
        if self.gradients.momenta and not self._rule.is_users:
            statistics = statistics | self._batch_statistics(flat, state, step)
        return data.take(MemberDraws(flat, statistics, state.shared.values), None)

    def _batch_statistics(self, weights: tf.Tensor, state: TrainerState, step: int) -> Params:
        """The normalisations' statistics under these weights, as in SWA (Izmailov et al. 2018).

        Those of training belong to other weights: with all of a step's noise, and not averaged.
        From zero, a moving mean with the momentum `m` goes to `1 - m` times its batch's value.
        """
        momenta, count = self.gradients.momenta, int(np.clip(step, 1, _BATCHES))
        examples = self._source.steps("statistics", 0, count)
        zeros = state.statistics | {key: 0 * state.statistics[key] for key in momenta}
        shared, batches = (
            state.shared.values,
            (data.take(examples, i) for i in range(count)),
        )
        each = [
            self.gradients(weights, zeros, shared, b, [step, i])[1] for i, b in enumerate(batches)
        ]
        return {k: sum(one[k] for one in each) / (count * (1 - m)) for k, m in momenta.items()}
