"""Members with dropout, whose draws are snapshots along the run (Huang et al. 2017)."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.fitting.rules import AdamRule
from bayesconv.weights.noise import Noise

# The share of a layer's inputs that are dropped, if it has at least so many.
_RATE, _LEAST_INPUTS = 0.1, 8


class Dropout(AdamRule):
    """A dropped input of a layer is a row of zeros in its kernel.

    So dropout needs no change to the network, and a draw is just weights. The gradient at the
    thinned weights is applied to all of them, as in a straight-through estimator.
    """

    name, draws = "dropout", 2

    @cached_property
    def _rows(self) -> np.ndarray:
        """For each entry of the weights, the number of its row; 0 if it is never dropped."""
        target, numbers, count = self.task.target, [], 1
        whole, turn = target.data.program.whole, target.data.turn
        # The first kernel reads the data itself, of which nothing can be spared.
        first = min((k for k, w in whole.items() if len(w.spec.shape) > 1), key=turn, default=None)
        for key, weight in target.data.free.items():
            rows, columns = math.prod(weight.spec.shape[:-1]), math.prod(weight.spec.shape[-1:])
            drops = key != first and rows >= _LEAST_INPUTS
            numbers.append(np.repeat(drops * (count + np.arange(rows)), columns))
            count += drops * rows
        return np.concatenate([*numbers, np.zeros(target.noise.size, int)])

    def reason_to_skip(self) -> str | None:
        return None if self._rows.any() else "no hidden layer to drop from"

    def noise(self, source: Noise) -> tf.Tensor:
        """A factor for each weight: zero in a dropped row, and more than 1 in a kept one."""
        is_kept = source.uniform([int(self._rows.max())]) >= _RATE
        factors = tf.cast(is_kept, self.rates.dtype) / (1 - _RATE)
        return tf.gather(tf.pad(factors, [(0, 0), (1, 0)], constant_values=1), self._rows, axis=1)

    def sample(self, weights: tf.Tensor, state: Any, noise: tf.Tensor) -> tf.Tensor:
        return weights * noise
