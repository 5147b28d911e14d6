"""The exact mean-field scales, where a regression's outputs are linear in its random weights.

An optimiser moves a scale's logarithm by about its learning rate, so it would take thousands of
steps to reach scales that follow from the inputs in closed form.
"""

import math

import numpy as np
import tensorflow as tf

from bayesconv.engine import linearity
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.interop import workers
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import table
from bayesconv.utils import data
from bayesconv.utils.types import Arrays, Params, Strategy
from bayesconv.weights.random_weight import Table

# Each weight takes a pass: through the random layers alone, or else through the whole network.
_MOST_WEIGHTS, _MOST_UNFOLDED = 1024, 64


class LinearHead:
    """The `free` weights of a program, in which its one output is linear."""

    def __init__(self, program: Program, outputs: Outputs, free: Table) -> None:
        self._program, self._outputs, self._free = program, outputs, free
        self._sizes = [math.prod(weight.spec.shape) for weight in free.values()]
        self.size = sum(self._sizes)

    @classmethod
    def find(
        cls, program: Program, outputs: Outputs, free: Table, x: Arrays, targets: float
    ) -> "LinearHead | None":
        """The head, if it is linear, has Gaussian priors, and has fewer weights than `targets`."""
        head, (likelihood, *others) = cls(program, outputs, free), outputs.likelihoods
        most = _MOST_WEIGHTS if program.can_fold(program.own) else _MOST_UNFOLDED
        is_plain = all(w.prior and w.prior.precision() is not None for w in free.values())
        is_plain &= likelihood.has_one_scale and not others and not table.members(program.owners)
        is_small = 0 < head.size <= min(most, targets - 1)
        return head if is_plain and is_small and linearity.is_linear(program, free, x) else None

    def _apart(self, rows: np.ndarray) -> Params:
        parts = zip(self._free.items(), tf.split(rows, self._sizes, -1), strict=True)
        return {
            key: tf.cast(tf.reshape(part, [-1, *w.spec.shape]), w.spec.dtype)
            for (key, w), part in parts
        }

    def _at(self, rows: np.ndarray) -> Snapshot:
        """The network with each row of `[draws, size]` in the place of the free weights."""
        return linearity.beside_means(self._program, self._apart(rows))

    def set_scales(self, x: Arrays, weights: np.ndarray, strategy: Strategy) -> None:
        """Sets the exact scales, from inputs `x` and each output's weight in the whole loss."""
        size, (likelihood,) = self.size, self._outputs.likelihoods
        (origin,) = self._outputs.flat(self._at(np.zeros([1, size]))(x))
        fisher = np.asarray(likelihood.fisher(tf.cast(origin[0], tf.float64))[0], float) * weights
        curvature = np.zeros(size)
        for first, rows, y in self._at(np.eye(size)).pieces(x):
            slopes = np.asarray(self._outputs.flat(y)[0], float) - np.asarray(
                data.take(origin[0], rows), float
            )
            terms = (fisher[rows] * slopes**2).reshape(len(slopes), -1)
            curvature[first : first + len(terms)] += terms.sum(1)
        for key, diagonal in self._apart(workers.mean(strategy, curvature)[None]).items():
            weight = self._free[key]
            precision = diagonal[0] + weight.prior.precision()  # type: ignore[union-attr]
            weight.narrow(tf.math.rsqrt(precision * weight.posterior.variance(weight.params())))
