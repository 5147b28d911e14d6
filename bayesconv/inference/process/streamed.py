"""The covariances of a stream's examples beyond its sample, from one more pass."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesconv.inference.examples import Examples
from bayesconv.inference.process.observations import Observations
from bayesconv.inference.streaming.survey import HELD_EXAMPLES
from bayesconv.utils import data
from bayesconv.utils.data import Batch
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays

# Each stream's pass may take this share of the time that is left. Members would gain less from it.
_SHARE = 0.8


class Further(NamedTuple):
    """Further examples.

    Attributes:
        batch: Their covariances, targets and weights.
        is_learned: Whether each is regressed on.
        is_held: Whether it is scored, and is in `held_out`.
        places: Those of the held ones in their stream.
    """

    batch: Batch
    is_learned: np.ndarray
    is_held: np.ndarray
    places: np.ndarray

    def added_to(
        self, seen: Observations, targets: np.ndarray, weights: np.ndarray
    ) -> Observations:
        """`seen` with these after its own examples. The targets and weights are those of all."""
        return Observations(
            targets,
            weights * np.r_[seen.weights > 0, self.is_learned],
            np.r_[seen.groups, seen.groups.max() + 1 + np.arange(len(self.is_held))],
            weights * np.r_[seen.scores > 0, self.is_held],
        )


def count(read: Examples) -> int:
    """At most how many further examples there are."""
    each = (read.of_training, read.of_validation)
    return sum(min(max(s.examples - len(s.keys), 0), HELD_EXAMPLES) for s in each if s)


def further(
    read: Examples, covariances_of: Callable[[Arrays], np.ndarray], deadline: float, verbose: bool
) -> Further | None:
    """As many as there is time for; None if there are none."""
    parts = []
    with progress(count(read), "Features", verbose) as bar:
        for stream in filter(None, (read.of_training, read.of_validation)):
            due = time.monotonic() + _SHARE * (deadline - time.monotonic())
            is_held, is_learned = stream is read.of_held_out, stream is read.of_training
            blocks = stream.rest(due) if is_held else stream.any_rest(read.validation_keys, due)
            for keys, batch in blocks:
                flags = np.full(len(keys), is_learned), np.full(len(keys), is_held)
                places = stream.places(keys if is_held else keys[:0])
                parts.append(Further(batch._replace(x=covariances_of(batch.x)), *flags, places))
                bar.update(len(keys))
    if not parts:
        return None
    return Further(
        data.joined([part.batch for part in parts]), *data.concatenate([p[1:] for p in parts])
    )
