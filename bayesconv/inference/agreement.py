"""How well a predictor of one pass agrees with real draws, on examples new to it."""

import numpy as np

from bayesconv.prediction.prediction import Prediction

DRAWS = 128
_LEAST_DRAWS, _LEAST_CORRELATION, _MOST_FACTOR, _CLOSE = 8, 0.7, 2.0, 0.3
# Differences under so many units in a value's last place are rounding.
_ROUNDING = 100


def figures(fast: Prediction, drawn: Prediction) -> dict[str, float]:
    from scipy.stats import spearmanr

    gaps = np.asarray(fast.mean, "float64") - drawn.mean
    variance = np.mean(drawn.epistemic_variance, dtype=float)
    rounding = _ROUNDING * float(np.finfo(drawn.mean.dtype).eps)
    floor = np.mean(np.square(rounding * np.asarray(drawn.mean, "float64"))) + 1e-30
    # The real draws have an error of their own, which is taken off.
    squared = np.mean(gaps**2) - variance / drawn.num_draws - floor
    ours, theirs = (np.asarray(p.epistemic, float).ravel() for p in (fast, drawn))
    least = np.mean(drawn.total) * rounding**2 + floor / _ROUNDING**2
    is_ranked = np.ptp(ours) > 0 and np.ptp(theirs) > 0
    return {
        "mean_error": float(np.abs(gaps).mean()),
        "equivalent_draws": float(min(variance / squared, DRAWS) if squared > 0 else DRAWS),
        "epistemic_ratio": float((ours.mean() + least) / (theirs.mean() + least)),
        "epistemic_error": float(np.abs(ours - theirs).mean() / (theirs.mean() + least)),
        "rank_correlation": float(spearmanr(ours, theirs)[0]) if is_ranked else float("nan"),
    }


def is_bad(found: dict[str, float]) -> bool:
    """Ranks count only where the values are apart too: nearly equal ones have no order to find."""
    return (
        found["equivalent_draws"] < _LEAST_DRAWS
        or not 1 / _MOST_FACTOR < found["epistemic_ratio"] < _MOST_FACTOR
        or (found["rank_correlation"] < _LEAST_CORRELATION and found["epistemic_error"] > _CLOSE)
    )
