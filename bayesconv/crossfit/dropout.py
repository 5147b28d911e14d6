"""Members with dropout, whose draws are snapshots along the run (Huang et al. 2017)."""

import math
from functools import cached_property

import numpy as np
import tensorflow as tf

from bayesconv.crossfit.members import Ensemble, State
from bayesconv.ops.axes import Size
from bayesconv.weights.noise import Noise

# The share of a layer's inputs that are dropped, if it has at least so many.
_RATE, _LEAST_INPUTS = 0.1, 8


class Dropout(Ensemble):
    """A dropped input of a layer is a row of zeros in its kernel.

    So dropout needs no change to the network, and a draw is just weights.
    """

    name, draws, first_steps = "dropout", 2, 100

    @cached_property
    def _rows(self) -> np.ndarray:
        """For each entry of a state, the number of its row; 0 if it is never dropped."""
        target, found, count = self.problem.target, [], 1
        whole, turn = target.data.program.whole, target.data.turn
        # The first kernel reads the data itself, of which nothing can be spared.
        first = min((k for k, w in whole.items() if len(w.spec.shape) > 1), key=turn, default=None)
        for key, weight in target.data.free.items():
            rows, columns = math.prod(weight.spec.shape[:-1]), math.prod(weight.spec.shape[-1:])
            drops = key != first and rows >= _LEAST_INPUTS
            found.append(np.repeat(drops * (count + np.arange(rows)), columns))
            count += drops * rows
        return np.concatenate([*found, np.zeros(target.noise.size, int)])

    def obstacle(self) -> str | None:
        return None if self._rows.any() else "no hidden layer to drop from"

    def _noise(self, purpose: str, step: Size) -> tf.Tensor:
        members, dtype = self.problem.members, self._rate.dtype
        lots = Noise(self._seed, purpose, step * members, members).uniform([int(self._rows.max())])
        factors = tf.cast(lots >= _RATE, dtype) / (1 - _RATE)
        return tf.gather(tf.pad(factors, [(0, 0), (1, 0)], constant_values=1), self._rows, axis=1)

    def _noisy(self, states: tf.Tensor, state: State, noise: tf.Tensor) -> tf.Tensor:
        return states * noise
