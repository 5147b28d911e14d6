"""Which examples a `held_out` predicts. A stream's are found piece by piece, in any order."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import data


class Held(NamedTuple):
    """Some held-out examples.

    Attributes:
        places: Where each stood among the user's examples; of a stream, in its first pass.
        prediction: That for them, or one for each output.
    """

    places: np.ndarray
    y: Any
    sample_weight: Any
    prediction: Any = None

    def at(self, places: np.ndarray) -> "Held":
        """Those that are at these places."""
        is_there = np.isin(self.places, places)
        return self if is_there.all() else data.take(self, is_there)


def joined(parts: Sequence[Held]) -> Held:
    """All the parts' examples, in the order of their places."""
    if len(parts) == 1 and np.all(np.diff(parts[0].places) > 0):
        return parts[0]
    arrays = data.joined([data.Batch(*part[:3]) for part in parts])
    each = (part.prediction for part in parts)
    prediction = keras.tree.map_structure(lambda *own: Prediction.concatenate(own), *each)
    return data.take(Held(*arrays, prediction), np.argsort(arrays.x, kind="stable"))


def common_places(each: Sequence[Held]) -> np.ndarray:
    return functools.reduce(np.intersect1d, (held.places for held in each))
