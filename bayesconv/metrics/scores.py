"""Scores of a `Prediction`, each a mean over its elements. `bayesconv.metrics` exports them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, has_whole_values, in_pieces, present
from bayesconv.utils import checks

BINS = 15  # As in Guo et al. (2017).
KINDS = ("epistemic", "total", "aleatoric")


def require(p: Prediction, classes: bool | None = None) -> None:
    """Refuses anything but a prediction. `classes` says which kind it has to be."""
    if p is None:
        rule = "be a Prediction. Saved or recalibrated draws have no `held_out`: save that itself"
        raise checks.refuse("p", rule, p)
    if not isinstance(p, Prediction):
        raise checks.refuse("p", "be a Prediction, as from `predict_distribution`", type(p))
    if classes is not None and p.is_classification != classes:
        raise checks.refuse("p", f"come from a {'classification' if classes else 'regression'}", p)


def no_target() -> ValueError:
    return ValueError("`y` must hold a target to score. Received: only ignored or masked ones")


def scored(
    p: Prediction, y: ArrayLike, mask: ArrayLike | None = None, classes: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The targets, and each element's weight, which counts as so many copies of it would."""
    require(p, classes)
    values, weights, _ = p.observe(y, mask)
    if not weights.any():
        raise no_target()
    return values, np.asarray(weights, float)


def as_counts(weights: np.ndarray) -> np.ndarray:
    """Weights as numbers of copies. Where all are under 1, the largest stands for one."""
    return weights / min(weights.max(), 1)


def _mean(scores: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(scores[weights > 0], weights=weights[weights > 0]))


def _hits(p: Prediction, rows: np.ndarray) -> np.ndarray:
    """Whether each element's top class is right; for a soft label, the chance of that."""
    return np.take_along_axis(rows, p.labels[..., None], -1)[..., 0]


def accuracy(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Scores how often the most probable class is right.

    Args:
        p: A prediction of `n` examples.
        y: Their labels: `[n, ...]`, or one-hot.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The share of the elements, from 0 to 1.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> round(bc.metrics.accuracy(p, [0, 1, 1]), 3)
        0.667
    """
    rows, weights = scored(p, y, mask, classes=True)
    return _mean(_hits(p, rows), weights)


def nll(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Scores the negative log-likelihood of the targets: the score by which to choose a model.

    Args:
        p: A prediction of `n` examples.
        y: Their labels or values, `[n, ...]`.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The mean over the elements, in nats. Lower is better.

    Raises:
        ValueError: If `y` does not fit `p`, or holds no target.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> round(bc.metrics.nll(p, [0, 1, 1]), 3)  # The mean of -log(0.9), -log(0.8), -log(0.4).
        0.415
    """
    _, weights = scored(p, y, mask)
    return _mean(-p.log_prob(y, mask=mask), weights)


def brier(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Scores the squared error of the probabilities.

    Args:
        p: A prediction of `n` examples.
        y: Their labels: `[n, ...]`, or one-hot.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The mean over the elements, of a sum over the classes; for Bernoulli, of the yes alone.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> round(bc.metrics.brier(p, [0, 1, 1]), 3)
        0.273
    """
    rows, weights = scored(p, y, mask, classes=True)
    probs = np.exp(p.class_log_probs, dtype="float64")
    # For a one-hot `Y` with mean `rows`, `E(probs - Y)² = (probs - rows)² + rows (1 - rows)`.
    total = _mean((np.square(probs - rows) + rows * (1 - rows)).sum(-1), weights)
    return total / 2 if channels.are_elements(p) else total


def bin_of(probs: np.ndarray, bins: int) -> np.ndarray:
    return np.clip(np.ceil(probs * bins).astype(int) - 1, 0, bins - 1)


def binned(p: Prediction, y: ArrayLike, mask: ArrayLike | None, bins: int) -> list[np.ndarray]:
    """For each bin of confidence, its elements' weight, and their summed confidence and hits."""
    rows, weights = scored(p, y, mask, classes=True)
    confidence = np.exp(p.class_log_probs.max(-1), dtype="float64")
    index, summed = bin_of(confidence, bins).ravel(), (1, confidence, _hits(p, rows))
    return [np.bincount(index, np.ravel(weights * values), bins) for values in summed]


def reliability(
    p: Prediction, y: ArrayLike, bins: int = BINS, *, mask: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bins the elements by the probability of their top class, as a reliability diagram does.

    Args:
        p: A prediction of `n` examples.
        y: Their labels: `[n, ...]`, or one-hot.
        bins: How many bins of equal width divide the probabilities.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        For each bin that is not empty, its mean confidence, its accuracy and its count.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> confidence, accuracy, count = bc.metrics.reliability(p, [0, 1, 1], bins=3)
        >>> accuracy.tolist(), count.tolist()
        ([0.0, 1.0], [1.0, 2.0])
    """
    counts, confidence, hits = binned(p, y, mask, checks.integer(bins, "bins"))
    used = counts > 0
    return confidence[used] / counts[used], hits[used] / counts[used], counts[used]


def ece(p: Prediction, y: ArrayLike, bins: int = BINS, *, mask: ArrayLike | None = None) -> float:
    """Scores the expected calibration error of the top class.

    Args:
        p: A prediction of `n` examples.
        y: Their labels: `[n, ...]`, or one-hot.
        bins: How many bins of equal width divide the probabilities.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The mean gap between confidence and accuracy, over the bins of `reliability`.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    References:
        Guo et al. (2017). On calibration of modern neural networks.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> round(bc.metrics.ece(p, [0, 1, 1]), 3)
        0.3
    """
    confidence, hits, counts = reliability(p, y, bins, mask=mask)
    return float(np.average(np.abs(confidence - hits), weights=counts))


def uncertainty(p: Prediction | ArrayLike, kind: str) -> np.ndarray:
    """One uncertainty per example: the mean over its unmasked elements. Arrays pass through."""
    checks.one_of(kind, "kind", KINDS)
    values = getattr(p, kind) if isinstance(p, Prediction) else np.asarray(p)
    counted = present(p) if isinstance(p, Prediction) else np.ones(values.shape, bool)
    total, count = (np.reshape(a, [len(values), -1]).sum(-1) for a in (values * counted, counted))
    return total / np.maximum(count, 1)


def _is_like_labels(given: Prediction | ArrayLike) -> bool:
    if isinstance(given, Prediction):
        return False
    return (values := np.asarray(given)).dtype.kind != "f" or np.array_equal(values, values.round())


def auroc(
    familiar: Prediction | ArrayLike, unfamiliar: Prediction | ArrayLike, kind: str = "epistemic"
) -> float:
    """Scores how well an uncertainty tells unfamiliar examples from familiar ones.

    Args:
        familiar: A `Prediction`, or one score per example.
        unfamiliar: The same, for inputs unlike the training data.
        kind: Which uncertainty of a `Prediction`: `"epistemic"`, `"total"` or `"aleatoric"`.

    Returns:
        The chance that an unfamiliar example is the more uncertain of a pair. Guessing gives 0.5.

    Raises:
        ValueError: For another `kind`, or for labels in the place of either argument.

    Examples:
        >>> import bayesconv as bc
        >>> bc.metrics.auroc(familiar=[0.1, 0.4], unfamiliar=[0.3, 0.9])
        0.75
    """
    from sklearn.metrics import roc_auc_score

    pair: Any = familiar, unfamiliar
    can_match = any(isinstance(p, Prediction) for p in pair) or len(pair[0]) == len(pair[1])
    if can_match and _is_like_labels(familiar) != _is_like_labels(unfamiliar):
        raise ValueError(
            "`familiar` and `unfamiliar` must be two predictions, or two arrays of scores, of two "
            "sets of examples. For the AUROC of a label, use `sklearn.metrics.roc_auc_score` on "
            "`p.mean`. Received: a prediction or scores, beside what looks like their labels"
        )
    scores = [uncertainty(p, kind) for p in pair]
    return float(roc_auc_score(np.repeat([0, 1], list(map(len, scores))), np.concatenate(scores)))


def risk_coverage(
    p: Prediction, y: ArrayLike, kind: str = "total", *, mask: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Traces the error that is left as the least certain elements are set aside.

    Elements that are equally sure share their errors, so their order does not matter.

    Args:
        p: A prediction of `n` examples.
        y: Their labels or values, `[n, ...]`.
        kind: Which uncertainty: `"epistemic"`, `"total"` or `"aleatoric"`.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The shares kept, most certain first, and the error rate or mean squared error at each.

    Raises:
        ValueError: If `y` does not fit `p`, or for another `kind`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> kept, risk = bc.metrics.risk_coverage(p, [0, 1, 1])
        >>> risk.round(2).tolist()
        [0.0, 0.0, 0.33]
    """
    checks.one_of(kind, "kind", KINDS)
    values, weights = scored(p, y, mask)
    errors = 1 - _hits(p, values) if p.is_classification else np.square(values - p.mean)
    counted = weights > 0
    _, ties, sizes = np.unique(getattr(p, kind)[counted], return_inverse=True, return_counts=True)
    kept, lost = (
        np.cumsum(np.repeat(np.bincount(ties, each[counted]) / sizes, sizes))
        for each in (weights, weights * errors)
    )
    return kept / kept[-1], lost / kept


def rmse(p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None) -> float:
    """Scores the root mean squared error of the predictive mean.

    Args:
        p: A prediction of `n` examples.
        y: Their targets, shaped as `p.mean`; a single channel may be left out.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The error, in the targets' units.

    Raises:
        ValueError: If `p` is a classification's, or `y` does not fit it.

    Examples:
        >>> import bayesconv as bc
        >>> means = [[[1.0], [2.0]]]  # One draw, two examples, one output.
        >>> p = bc.Prediction.from_outputs(means, bc.likelihoods.Gaussian(0.5))
        >>> bc.metrics.rmse(p, [1.5, 1.5])
        0.5
    """
    values, weights = scored(p, y, mask, classes=False)
    return math.sqrt(_mean(np.square(values - p.mean), weights))


def coverage(
    p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
) -> float:
    """Scores how often the central interval of the prediction holds the target.

    Args:
        p: A prediction of `n` examples.
        y: Their targets, shaped as `p.mean`; a single channel may be left out.
        level: The probability that the interval claims.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The share of the targets, which should be near `level`.

    Raises:
        ValueError: If `p` is a classification's, or has not kept its draws.

    Examples:
        >>> import bayesconv as bc
        >>> means = [[[1.0], [2.0]]]  # One draw, two examples, one output.
        >>> p = bc.Prediction.from_outputs(means, bc.likelihoods.Gaussian(0.5))
        >>> bc.metrics.coverage(p, [1.5, 4.0], level=0.9)
        0.5
    """
    values, weights = scored(p, y, mask, classes=False)
    tail, below = (1 - checks.fraction(level, "level")) / 2, p.cdf(values)
    before = p.cdf(values - 1) if has_whole_values(p) else below
    return _mean((tail <= below) & (before < 1 - tail), weights)


def crps(
    p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None, verbose: bool = True
) -> float:
    """Scores the continuous ranked probability score of the mixture over the draws.

    Args:
        p: A prediction of `n` examples.
        y: Their targets, shaped as `p.mean`; a single channel may be left out.
        mask: A weight for each example or each element. Zero leaves a target out.
        verbose: Show a progress bar on long runs.

    Returns:
        The mean over the elements, in the targets' units. Lower is better.

    Raises:
        ValueError: If `p` is a classification's, or has not kept its draws.

    References:
        Gneiting and Raftery (2007). Strictly proper scoring rules, prediction, and estimation.

    Examples:
        >>> import bayesconv as bc
        >>> means = [[[1.0], [2.0]]]  # One draw, two examples, one output.
        >>> p = bc.Prediction.from_outputs(means, bc.likelihoods.Gaussian(0.5))
        >>> round(bc.metrics.crps(p, [1.0, 2.0]), 3)
        0.117
    """
    values, weights = scored(p, y, mask, classes=False)
    each = in_pieces(p, lambda mixture, y: mixture.crps(y), values, bar="CRPS" if verbose else None)
    return _mean(each, weights)
