"""Each class or label against the rest, where a mean over all would hide a rare one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.metrics.scores import BINS, bin_of, scored
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction


class Label(NamedTuple):
    """The scored elements of one class or label.

    Attributes:
        logs: The logarithm of its probability.
        positives: Each element's weight where it has the label, and `negatives` where it has not.
        nll: That of the label's own yes or no; for one of several classes, that of its elements.
    """

    name: Any
    logs: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    nll: float

    def binned(self, index: np.ndarray) -> list[np.ndarray]:
        """For each bin, its elements' weight, and their expected and their true positives."""
        weights = self.positives + self.negatives
        return [
            np.bincount(index, a) for a in (weights, weights * np.exp(self.logs), self.positives)
        ]

    def scores(self) -> dict[str, float]:
        from sklearn.metrics import roc_auc_score

        weights, expected, found = self.binned(bin_of(np.exp(self.logs), BINS))
        total, auroc = weights.sum() or np.nan, np.nan
        if self.positives.any() and self.negatives.any():
            both = np.concatenate([self.negatives, self.positives])
            truth, logs = np.repeat([0, 1], len(self.logs)), np.tile(self.logs, 2)
            auroc = roc_auc_score(truth[both > 0], logs[both > 0], sample_weight=both[both > 0])
        figures = {
            "count": found.sum(),
            "rate": found.sum() / total,
            "mean_probability": expected.sum() / total,
            "ece": np.abs(expected - found).sum() / total,
            "auroc": auroc,
            "nll": self.nll,
        }
        return {name: float(value) for name, value in figures.items()}


def labels(p: Prediction, y: ArrayLike, mask: ArrayLike | None) -> Iterator[Label]:
    rows, weights = scored(p, y, mask, classes=True)
    logs, weights = p.class_log_probs.astype(float), weights[..., None] * np.ones_like(rows)
    # A class answers for its own elements, and a label for its negatives too.
    losses, shares = -logs * rows * weights, rows * weights
    if channels.are_elements(p):
        losses, shares = (a.sum(-1, keepdims=True) * np.ones(2) for a in (losses, shares))
    parts = logs, rows * weights, (1 - rows) * weights, losses, shares
    columns = (
        channels.last(p, channels.of_classes(p, a)).reshape(-1, channels.count(p)).T for a in parts
    )
    for name, own, yes, no, loss, share in zip(channels.names(p), *columns, strict=True):
        counted = yes + no > 0
        yield Label(
            name, own[counted], yes[counted], no[counted], loss.sum() / (share.sum() or np.nan)
        )
