"""Which examples a Gaussian process learns from, scores, and leaves out together."""

from typing import Any, NamedTuple

import keras
import numpy as np

from bayesconv.inference import copies, examples
from bayesconv.inference.examples import Examples

# A series is left out in so many unbroken stretches. A gap is at most two of them long.
_STRETCHES = 10


class Observations(NamedTuple):
    """What is regressed on.

    Attributes:
        targets: `[n, outputs]`, about a prior mean of zero.
        weights: `[n]`: divides each example's noise variance. Zero keeps an example out.
        groups: `[n]`, from 0 on. The examples of a group are left out together.
        scores: `[n]`: the weight of each example's error in the choice of settings.
        reach: For a series, `[n, 2]`: the first and the last group with which each is left out.
    """

    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    scores: np.ndarray
    reach: np.ndarray | None = None


def _stretches(places: np.ndarray, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """The groups and the reach. Rows within a window of a stretch may share values with it."""
    size = places.max() + 1
    window = max(a.shape[1] if a.ndim in (2, 3) else 0 for a in keras.tree.flatten(x))
    gap = min(window, 2 * size // _STRETCHES)
    stretches = np.clip(places[:, None] + [0, -gap, gap], 0, size - 1) * _STRETCHES // size
    return stretches[:, 0], stretches[:, 1:]


def of(read: Examples, targets: np.ndarray, weights: np.ndarray, ordered: bool) -> Observations:
    """Validation data is scored in the place of the training examples."""
    groups = copies.left_out_together(copies.numbers(*read.batch[:2]), read.groups)
    is_given = np.arange(len(weights)) < read.training
    examples.require_enough(weights[is_given] > 0, "x")
    if is_given.all():
        groups, reach = _stretches(groups, read.batch.x) if ordered else (groups, None)
        return Observations(targets, weights, groups, weights, reach)
    examples.require_enough(weights[~is_given] > 0, "validation_data")
    copies.refuse_shared(groups, read.training)
    is_learned = ~np.isin(groups, groups[~is_given])
    return Observations(targets, weights * is_learned, groups, weights * ~is_given)


def shuffled(seen: Observations, has_classes: bool, random: np.random.Generator) -> np.ndarray:
    """The rows to learn from. Classes take turns, so that a rare one is among the first."""
    rows = random.permutation(np.flatnonzero(seen.weights))
    if not has_classes:
        return rows
    kinds = np.unique(seen.targets[rows] > 0.5, axis=0, return_inverse=True)[1].ravel()
    by_kind = np.argsort(kinds, kind="stable")
    turns = np.arange(len(rows)) - np.searchsorted(kinds[by_kind], kinds[by_kind])
    return rows[by_kind[np.argsort(turns, kind="stable")]]
