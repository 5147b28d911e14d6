"""A sample of a stream that does not depend on the stream's order."""

from typing import Any

import keras
import numpy as np

from bayesconv.utils import data

# Rows are dropped only once there are so many times too many, so that each is moved a few times.
_SLACK = 1.125


class Lowest:
    """All the rows while they fit; then one row for each of the lowest keys, which are hashes.

    Attributes:
        is_whole: Whether it still has all the rows.
        threshold: No key up to this one has been lost.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, Any]] = []
        self._count, self._most = 0, 0
        self.is_whole, self.threshold = True, np.iinfo("uint64").max

    def add(self, keys: np.ndarray, rows: Any, most: int) -> None:
        """Takes a structure of arrays, and keeps at most `most` rows in all."""
        self._most = most
        if (is_low := keys <= self.threshold).any():
            self._parts.append(data.take((keys, rows), is_low))
            self._count += int(is_low.sum())
        if self._count > most * (1 if self.is_whole else _SLACK):
            self.prune()

    def prune(self) -> int:
        """Drops the rows whose keys are repeated or too high, and counts the others."""
        keys = np.concatenate([own for own, _ in self._parts])
        distinct, firsts = np.unique(keys, return_index=True)
        if len(distinct) > self._most:
            self.threshold = distinct[self._most - 1]
        (is_kept := np.zeros(len(keys), bool))[firsts[: self._most]] = True
        ends = np.cumsum([len(own) for own, _ in self._parts])
        for index, own in enumerate(np.split(is_kept, ends[:-1])):
            if not own.all():
                self._parts[index] = data.take(self._parts[index], own)
        self._parts = [part for part in self._parts if len(part[0])]
        self._count, self.is_whole = int(is_kept.sum()), False
        return self._count

    def taken(self) -> tuple[np.ndarray, Any]:
        """The keys and the rows, in the order that they came in. Each part is freed once copied."""
        if not self.is_whole:
            self.prune()
        like = data.take(self._parts[0], np.arange(0))
        columns = list(map(list, zip(*map(keras.tree.flatten, self._parts), strict=True)))
        self._parts = []
        return keras.tree.pack_sequence_as(like, list(map(_joined, columns)))


def _joined(parts: list[Any]) -> np.ndarray | None:
    if parts[0] is None:
        return None
    end, dtype = sum(map(len, parts)), np.result_type(*{part.dtype for part in parts})
    whole = np.empty((end, *parts[0].shape[1:]), dtype)
    while parts:
        whole[end - len(parts[-1]) : end] = parts[-1]
        end -= len(parts.pop())
    return whole
