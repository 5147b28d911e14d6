"""A random sample of a stream, in memory that does not grow with the stream."""

from typing import Any

import numpy as np

from bayesconv.utils import data
from bayesconv.utils.types import Arrays


class Reservoir:
    """Gives each row a random lot, and keeps the rows with the lowest.

    Attributes:
        rows: The sample, in the structure of what was added; None before the first `add`.
    """

    def __init__(self) -> None:
        self.rows: Any = None
        self._random, self._lots = np.random.default_rng(0), np.empty(0)

    def add(self, rows: Arrays, most: int) -> None:
        """Takes arrays whose first axes are rows, and keeps at most `most` rows in all."""
        lots = self._random.random(data.count(rows))
        best = np.argsort(lots)[:most]
        rows, lots = data.take(rows, best), np.concatenate([self._lots, lots[best]])
        rows = rows if self.rows is None else data.concatenate([self.rows, rows])
        best = np.argsort(lots)[:most]
        self.rows, self._lots = data.take(rows, best), lots[best]
