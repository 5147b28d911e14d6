"""The mean of a run's last iterates (Polyak and Juditsky 1992).

The weights' noise keeps an optimiser circling about the best means. Where it happens to stop can
be several times worse than the middle of its circle, above all in raw units.
"""

from collections.abc import Callable

import keras
import numpy as np

# The tail is this share of a run, within the two numbers of steps. It gives about so many iterates.
_SHARE, _STEPS, _ITERATES = 0.05, (10, 256), 32


class TailAverage:
    def __init__(self, variables: list[keras.Variable]) -> None:
        self._variables, self._count, self._next = variables, 0, 0.0
        self._sums: list[np.ndarray] = []

    def note(self, done: float, left: float) -> None:
        """Sees the variables between two steps, of which so many are done and left."""
        tail = min(_SHARE * (done + left), _STEPS[1])
        if tail >= max(left, _STEPS[0]) and done >= self._next:
            values = [np.asarray(variable, float) for variable in self._variables]
            self._sums = list(map(np.add, self._sums, values)) if self._count else values
            # An irregular spacing cannot fall into step with the circling.
            self._count += 1
            self._next = done + tail / _ITERATES * (0.5 + self._count * 0.618 % 1)

    def adopt_if_better(self, error: Callable[[], float]) -> None:
        """Sets the variables to their average, if that lowers the `error`."""
        if not self._sums:
            return
        last, before = [variable.numpy() for variable in self._variables], error()
        self._assign([total / self._count for total in self._sums])
        if not error() < before:
            self._assign(last)
        self._sums = []

    def _assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
