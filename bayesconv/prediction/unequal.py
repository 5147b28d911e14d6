"""Predictions of masks whose sizes differ, as one whose padding no score counts."""

from collections.abc import Sequence

import keras
import numpy as np

from bayesconv.prediction.prediction import Prediction, contents, present


def within(p: Prediction, inside: np.ndarray) -> Prediction:
    """`p`, of whose positions only those `inside` count."""
    draws, sums, params, is_joint = contents(p)
    return Prediction(p.likelihood, draws, sums | {"mask": inside}, params, is_joint)


def joined(parts: Sequence[Prediction]) -> Prediction:
    """`Prediction.concatenate`, with the smaller ones padded at their far ends."""
    if len({p.mean.shape[1:] for p in parts}) == 1:
        return Prediction.concatenate(parts)
    largest = np.max([present(p).shape[1:] for p in parts], 0)

    def padded(p: Prediction) -> Prediction:
        draws, sums, params, is_joint = contents(p)
        added = [(0, 0), *((0, n) for n in largest - present(p).shape[1:])]

        def pad(a: np.ndarray, leading: int = 0) -> np.ndarray:
            return np.pad(a, ([(0, 0)] * leading + added + [(0, 0)] * a.ndim)[: a.ndim], "edge")

        sums = keras.tree.map_structure(pad, sums) | {"mask": np.pad(present(p), added)}
        return Prediction(
            p.likelihood, draws, sums, params if params is None else pad(params, 1), is_joint
        )

    return Prediction.concatenate(list(map(padded, parts)))
