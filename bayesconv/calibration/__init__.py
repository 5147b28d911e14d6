"""Corrections fitted on held-out data: a temperature, and conformal sets, intervals and masks.

A split conformal guarantee needs the held-out and the new examples to be exchangeable. It does not
survive a shift in the data; along a series that drifts, use `AdaptiveIntervals`. It holds on
average over examples, not for each one. Pixels of one image are not exchangeable with those of
another, so per-pixel sets and intervals are approximate; `ConformalMasks` counts by images.
"""

import math
from typing import Any

import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration.adaptive_intervals import AdaptiveIntervals
from bayesconv.calibration.conformal import ConformalIntervals, ConformalMasks, ConformalSets
from bayesconv.metrics.scores import scored
from bayesconv.prediction.prediction import Prediction

__all__ = [
    "AdaptiveIntervals",
    "ConformalIntervals",
    "ConformalMasks",
    "ConformalSets",
    "fit_temperature",
]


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
