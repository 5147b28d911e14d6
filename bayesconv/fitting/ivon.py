"""Members that are Gaussians over their weights, trained by IVON (Shen et al. 2024)."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.fitting.rules import Rule
from bayesconv.fitting.task import Task
from bayesconv.training import adam, ivon_update
from bayesconv.weights.noise import Noise

# A weight's unit is its kernel's first size. These are the units of other weights, and of the
# logarithm of a noise scale.
_OTHER_UNIT, _NOISE_UNIT = 0.1, 0.01
# In those units: the standard deviation of a weight at first and at most, and that of its prior.
_FIRST_NOISE, _MOST_NOISE, _PRIOR = 0.2, 0.5, 4.0
# With batches of this size it has Adam's learning rates. They grow with the root of the size.
_PLAIN_BATCH = 16


class IVONRule(Rule):
    """IVON. Its state is the running means of `ivon_update`, and each weight's precision."""

    name, draws = "ivon", 2

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        sizes = self.kernel_sizes
        self._unit = self.by_entry([size or _OTHER_UNIT for size in sizes.values()], _NOISE_UNIT)
        # A prior about zero would undo what a pretrained weight has learned.
        precisions = [(key not in task.learned) / _PRIOR**2 for key in sizes]
        self._prior_precision = self.by_entry(precisions, 0)
        self._examples = np.mean(list(map(len, task.folds.trained))).item()
        self._examples *= task.examples / task.target.examples

    def init(self, weights: tf.Tensor) -> Any:
        zeros = tf.zeros_like(weights)
        return ivon_update.Momenta(zeros, zeros[:, :1]), zeros + _FIRST_NOISE**-2

    def noise(self, source: Noise) -> tf.Tensor:
        return source.normal([self.task.target.size])

    def sample(self, weights: tf.Tensor, state: Any, noise: tf.Tensor) -> tf.Tensor:
        return weights + self._unit * noise * tf.math.rsqrt(state[1])

    def update(
        self, weights: tf.Tensor, state: Any, gradient: tf.Tensor, noise: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, Any]:
        momenta, precision = state
        # In each weight's unit, and for the summed loss, whose curvature is the precision.
        gradient *= self._examples * self._unit
        curvature = gradient * noise * tf.sqrt(precision) + self._prior_precision
        change = tf.clip_by_value(ivon_update.MAX_RENEWAL * (curvature / precision - 1), -0.5, 0.5)
        precision *= 1 + ivon_update.precision_growth(change)
        precision = tf.maximum(precision, _MOST_NOISE**-2)

        gradient += self._prior_precision * weights / self._unit
        move, momenta = ivon_update.natural_move(
            momenta, gradient, 1 / precision, step + 1, (adam.MOMENTUM, adam.MEMORY), axis=1
        )
        rates = math.sqrt(self.task.batch_size / _PLAIN_BATCH) * self.rates
        return weights - rates * move, (momenta, precision)
