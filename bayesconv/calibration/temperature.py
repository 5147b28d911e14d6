"""Fits one temperature to a prediction."""

import math

from numpy.typing import ArrayLike

from bayesconv.metrics.scores import scored
from bayesconv.prediction.prediction import Prediction


def fit_temperature(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """The divisor of every draw's logits that minimises the mixture's NLL on held-out data.

    `p` needs `keep_draws=True`. Pass the result as `temperature=` to `predict_distribution`.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    rows, counted = scored(p, y, mask, classes=True)
    likelihood, rows = p.likelihood, rows[counted]
    logits = likelihood.precise(p.draws[:, counted])

    def nll(log_temperature: float) -> float:
        logs = likelihood.class_log_probs(likelihood.broaden(logits, math.exp(log_temperature)))
        return -(rows * logsumexp(logs, 0)).sum(-1).mean()

    return math.exp(minimize_scalar(nll, bounds=(-5, 5), method="bounded").x)
