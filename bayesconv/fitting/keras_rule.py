"""Any Keras optimiser, as a `Rule`."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.fitting.rules import LIKELIHOOD_RATE, Rule
from bayesconv.fitting.task import Task
from bayesconv.interop.optimizers import fresh_copy
from bayesconv.ops.native import map_serially
from bayesconv.training.adam import Adam


def _twin(variable: keras.Variable) -> keras.Variable:
    """It has the same path, by which some optimisers choose how to treat a variable."""
    with contextlib.ExitStack() as scopes:
        for folder in variable.path.split("/")[:-1]:
            scopes.enter_context(keras.name_scope(folder))
        return keras.Variable("zeros", variable.shape, variable.dtype, name=variable.name)


class KerasRule(Rule):
    """Moves each member exactly as the user's optimiser would move one network.

    A Keras optimiser assigns to variables. So the members take turns: each one's weights and state
    are put into one set of variables, stepped, and read back. The noise scales are none of the
    network's weights, and go by Adam.
    """

    name, is_users = "ensemble", True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        theirs = [origin.variable for origin in task.origins.values()]
        self._variables = list(map(_twin, theirs))
        self._optimizer = fresh_copy(task.recipe.optimizer, theirs, self._variables)
        self._first = [tf.identity(each.value) for each in self._optimizer.variables]

    def init(self, weights: tf.Tensor) -> Any:
        slots = [tf.stack([value] * len(weights)) for value in self._first]
        return slots, Adam.at(self.task.target.split(weights)[-1])[1:]

    def _in_turn(
        self, act: Callable[..., Any], weights: tf.Tensor, slots: list[tf.Tensor], *others: Any
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Each variable's flat part and the slots, after `act` on each member's row of `others`."""
        variables = [*self._variables, *self._optimizer.variables]

        def one(own: Any) -> list[tf.Tensor]:
            for variable, value in zip(variables, own[0], strict=True):
                variable.value.assign(tf.reshape(value, variable.shape))
            act(*own[1:])
            return [tf.identity(variable.value) for variable in variables]

        values = [*self.task.target.split(weights)[:-1], *slots]
        after = map_serially(one, (values, *others), [value.dtype for value in values])
        after = [tf.reshape(new, old.shape) for new, old in zip(after, values, strict=True)]
        return after[: -len(slots)], after[-len(slots) :]

    def _apply(self, parts: list[tf.Tensor]) -> None:
        pairs = zip(parts, self._variables, strict=True)
        self._optimizer.apply([tf.reshape(part, v.shape) for part, v in pairs], self._variables)

    def update(
        self, weights: tf.Tensor, state: Any, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        # Keras's losses are means over an example's targets, where ours are sums.
        *gradients, of_scales = self.task.target.split(gradient / self.task.targets)
        parts, slots = self._in_turn(self._apply, weights, state[0], gradients)
        scales = Adam(self.task.target.split(weights)[-1], *state[1])
        scales = scales.stepped(of_scales, LIKELIHOOD_RATE, step)
        return tf.concat([*parts, scales.values], 1), (slots, scales[1:])

    def answer(self, weights: tf.Tensor, state: Any, average: tf.Tensor) -> tf.Tensor:
        """The last weights; with `use_ema`, the optimiser's own average."""
        if not self._optimizer.use_ema:
            return weights

        def finalize() -> None:
            self._optimizer.finalize_variable_values(self._variables)

        parts = self._in_turn(finalize, weights, state[0])[0]
        return tf.concat([*parts, self.task.target.split(weights)[-1]], 1)
