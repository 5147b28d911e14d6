"""How well a predictor of one pass agrees with real draws, on examples new to it."""

import numpy as np

from bayesconv.prediction.prediction import Prediction
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils.types import Arrays

# The real draws that check a predictor by moments. They know a variance to √(2 / 128), an eighth.
DRAWS = 128
# The limits of a warning: a mean that is worth fewer draws; an `epistemic` that is off by this
# factor; or one with a lower rank correlation, and a relative error that is not this close.
_LEAST_DRAWS, _MOST_FACTOR, _LEAST_CORRELATION, _CLOSE = 8, 2.0, 0.7, 0.3
# Differences under so many units in a value's last place are rounding.
_ROUNDING = 100


def figures(fast: Predictor, drawn: Predictor, x: Arrays, verbose: bool) -> list[dict[str, float]]:
    """For each output, how the two predictors' means and `epistemic` compare on `x`."""
    both = (p.predict_distribution(x, keep_draws=False, verbose=verbose) for p in (fast, drawn))
    return list(map(_compared, *map(drawn._outputs.unpack, both)))


def _compared(fast: Prediction, drawn: Prediction) -> dict[str, float]:
    from scipy.stats import spearmanr

    gaps = np.asarray(fast.mean, "float64") - drawn.mean
    variance = np.mean(drawn.epistemic_variance, dtype=float)
    rounding = _ROUNDING * float(np.finfo(drawn.mean.dtype).eps)
    floor = np.mean(np.square(rounding * np.asarray(drawn.mean, "float64"))) + 1e-30
    # The mean of S draws has the squared error `variance / S`. So the real draws' own is taken off,
    # and what is left tells how many draws the fast mean is worth.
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


def is_bad(scores: dict[str, float]) -> bool:
    """Ranks count only where the values are apart too: nearly equal ones have no order to find."""
    return (
        scores["equivalent_draws"] < _LEAST_DRAWS
        or not 1 / _MOST_FACTOR < scores["epistemic_ratio"] < _MOST_FACTOR
        or (scores["rank_correlation"] < _LEAST_CORRELATION and scores["epistemic_error"] > _CLOSE)
    )
