"""How a gradient moves the members, and what noise their weights have. Adam is the first rule."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.fitting.task import Task
from bayesconv.training import adam
from bayesconv.weights.noise import Noise

# A kernel's learning rate is this share of its entries' first size, within limits.
_RELATIVE_RATE, _RATE_LIMITS = 0.05, (1e-3, 1e-2)
# The rates of other weights, and of the likelihood's variables.
_OTHER_RATE, LIKELIHOOD_RATE = 3e-3, 0.02
# Weights that were trained before get this share of their rate.
_LEARNED_SHARE = 0.1


class Rule:
    """A way to train, as pure TensorFlow functions. A subclass needs a `name` and `update`.

    The weights are one tensor `[members, size]`: each member's trainable variables, flattened, and
    then the logarithms of any noise scales. A rule's own state is any structure of tensors.

    Attributes:
        name: That of its row in the diagnostics, and of its checkpoint.
        draws: How many draws a member answers with, from its latest steps.
        is_users: Whether it is the user's optimiser, to whose run the trainer adds nothing.
        kernel_sizes: By key, the root mean square of a kernel's first values; None for the rest.
        rates: A learning rate that suits each entry, `[size]`.
    """

    name: str
    draws, is_users = 1, False

    def __init__(self, task: Task) -> None:
        self.task = task
        self.kernel_sizes = {
            key: float(np.sqrt(np.mean(np.square(values)))) if values.ndim > 2 else None
            for key, values in task.starts.items()
        }
        self.rates = self.by_entry(list(map(self._rate, self.kernel_sizes)), LIKELIHOOD_RATE)

    def _rate(self, key: str) -> float:
        size = self.kernel_sizes[key]
        rate = _OTHER_RATE if size is None else np.clip(_RELATIVE_RATE * size, *_RATE_LIMITS)
        return rate * _LEARNED_SHARE if key in self.task.learned else rate

    def by_entry(self, by_variable: list[float], of_noise: float) -> tf.Tensor:
        """`[size]`, from a number for each variable and one for the noise scales."""
        target = self.task.target
        specs = [weight.spec for weight in target.data.free.values()]
        sizes = [*(math.prod(spec.shape) for spec in specs), target.noise.size]
        return tf.constant(np.repeat([*by_variable, of_noise], sizes), specs[0].dtype)

    def reason_to_skip(self) -> str | None:
        """Why it cannot serve this task, if it cannot."""
        return None

    def init(self, weights: tf.Tensor) -> Any:
        """The state before the first step."""
        return ()

    def noise(self, source: Noise) -> tf.Tensor:
        """The random numbers of one step or one draw, with a row for each member."""
        return tf.zeros([])

    def sample(self, weights: tf.Tensor, state: Any, noise: tf.Tensor) -> tf.Tensor:
        """The weights under that noise: where a step takes its gradient, and what a draw is."""
        return weights

    def update(
        self, weights: tf.Tensor, state: Any, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        """The weights and the state after a step, counted from 0. The loss is per example."""
        raise NotImplementedError(f"{type(self).__name__} must implement `update`.")

    def answer(self, weights: tf.Tensor, state: Any, average: tf.Tensor) -> tf.Tensor:
        """The weights about which a member draws: by default their running `average`."""
        return average


class AdamRule(Rule):
    """The plain ensemble: ordinary networks, trained by Adam (Kingma and Ba 2015)."""

    name = "ensemble"

    def init(self, weights: tf.Tensor) -> Any:
        return adam.Adam.at(weights)[1:]

    def update(
        self, weights: tf.Tensor, state: Any, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        stepped = adam.Adam(weights, *state).stepped(gradient, self.rates, step)
        return stepped.values, stepped[1:]
