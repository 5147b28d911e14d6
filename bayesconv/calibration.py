"""Corrections fitted on held-out data: a temperature, and split conformal sets and intervals.

A conformal guarantee needs the held-out and the new examples to be exchangeable: it does not
survive a shift in the data, or a time series that drifts. It holds on average over examples, not
for each one. Pixels of one image are not exchangeable with those of another, so per-pixel coverage
is approximate, and only as steady as the number of images allows.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.metrics import scored
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import checks

__all__ = ["ConformalIntervals", "ConformalSets", "fit_temperature"]


def fit_temperature(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """The divisor of every draw's logits that minimises the mixture's NLL on held-out data.

    `p` needs `keep_draws=True`. Pass the result as `temperature=` to `predict_distribution`.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    rows, counted = scored(p, y, mask, classes=True)
    logits, rows = tf.constant(p.draws[:, counted], tf.float64), rows[counted]
    likelihood: Any = p.likelihood

    def nll(log_temperature: float) -> float:
        logs = likelihood.class_log_probs(logits / math.exp(log_temperature))
        return -(rows * logsumexp(logs, 0)).sum(-1).mean()

    return math.exp(minimize_scalar(nll, bounds=(-5, 5), method="bounded").x)


def _threshold(scores: np.ndarray, level: float) -> float:
    """The smallest score that a new one stays under with probability at least `level`."""
    rank = math.ceil((len(scores) + 1) * checks.fraction(level, "level") - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"`level` needs at least {math.ceil(level / (1 - level) - 1e-9)} held-out targets. "
            f"Received: level={level} with {len(scores)}"
        )
    return float(np.partition(scores, rank - 1)[rank - 1])


class ConformalSets:
    """Sets of classes that hold the true one with probability at least `level`.

    A set holds every class whose probability is at least `threshold` (Sadinle et al. 2019), so it
    can be empty. Fit on a held-out prediction `p` and its labels `y`, then call on new predictions
    from the same draws, at the same temperature.
    """

    def __init__(
        self, p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
    ) -> None:
        rows, counted = scored(p, y, mask, classes=True)
        true = np.take_along_axis(p.class_log_probs, rows.argmax(-1)[..., None], -1)[..., 0]
        self.level, self._log_threshold = level, -_threshold(-true[counted], level)
        self.threshold = math.exp(self._log_threshold)

    def __call__(self, p: Prediction) -> np.ndarray:
        """Whether each class is in each element's set: `elements + [classes]`."""
        return p.class_log_probs >= self._log_threshold


class ConformalIntervals:
    """Intervals that hold the target with probability at least `level`.

    They are the mean plus or minus `threshold` predictive standard deviations, so they stay
    wider where the model is less sure. Fit on held-out `p` and `y`, then call on new predictions.
    """

    def __init__(
        self, p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
    ) -> None:
        values, counted = scored(p, y, mask, classes=False)
        scores = np.abs(values - p.mean) / np.sqrt(p.variance)
        self.level, self.threshold = level, _threshold(scores[counted], level)

    def __call__(self, p: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends."""
        reach = self.threshold * np.sqrt(p.variance)
        return p.mean - reach, p.mean + reach
