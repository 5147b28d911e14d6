"""Scores of the foreground, which a mean over all pixels would drown.

Under `Categorical` the foreground is every class but 0. Under `Bernoulli` it is each channel's yes.
"""

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.metrics.scores import BINS, bin_of, require, scored
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, present
from bayesconv.utils import checks


def _foreground(p: Prediction, values: np.ndarray) -> np.ndarray:
    """An array shaped as `p.mean`, as `[n, positions, the foreground's classes]`."""
    return channels.last(p, values)[..., 0 if channels.are_elements(p) else 1 :]


def _of_foreground(p: Prediction, *each: np.ndarray) -> list[np.ndarray]:
    """`_foreground` of each array, of shape `elements + [classes]`."""
    return [_foreground(p, channels.of_classes(p, values)) for values in each]


def overlaps(p: Prediction, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[2, n, classes]`: the pixels in both the true and the predicted mask, and in either."""
    predicted, weights = p.labels[..., None] == np.arange(rows.shape[-1]), weights[..., None]
    sets = _of_foreground(p, weights * rows * predicted, weights * np.maximum(rows, predicted))
    return np.stack([each.sum(1) for each in sets])


def overlap_score(both: np.ndarray, either: np.ndarray, *, is_dice: bool) -> np.ndarray:
    """The mean over the classes that are in either mask; 1 where none is.

    IoU is `both / either`, and Dice is `2 both / (either + both)`.
    """
    extra = both * is_dice
    present = np.count_nonzero(either, -1)
    total = np.sum((both + extra) / np.where(either, either + extra, 1), -1)
    return np.where(present, total / np.maximum(present, 1), 1.0)


def _overlap(
    p: Prediction, y: ArrayLike, mask: ArrayLike | None, per_example: bool, is_dice: bool
) -> float | np.ndarray:
    counts = overlaps(p, *scored(p, y, mask, classes=True))
    if per_example:
        return overlap_score(*counts, is_dice=is_dice)
    return float(overlap_score(*counts.sum(1), is_dice=is_dice))


def dice(
    p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None, per_example: bool = False
) -> float | np.ndarray:
    """Scores the Dice coefficient of the most probable labels.

    It is the mean over the foreground's classes: every class but 0, or each channel of a Bernoulli.
    A class that neither mask holds is left out, and two empty masks score 1.

    Args:
        p: A prediction with a class at each position.
        y: The true masks: `[n, ...]`, or one-hot.
        mask: A weight for each example or each element. Zero leaves a target out.
        per_example: Score each example. By default the pixels of all are pooled.

    Returns:
        A score from 0 to 1, or an array `[n]` of them.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.reshape([2.0, 2.0, 2.0, -2.0], (1, 1, 2, 2, 1))  # One draw of one image.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> y = np.array([[[1, 1], [0, 0]]])
        >>> bc.metrics.dice(p, y)
        0.8
    """
    return _overlap(p, y, mask, per_example, is_dice=True)


def iou(
    p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None, per_example: bool = False
) -> float | np.ndarray:
    """Scores the intersection over the union of the masks, by the rules of `dice`.

    Args:
        p: A prediction with a class at each position.
        y: The true masks: `[n, ...]`, or one-hot.
        mask: A weight for each example or each element. Zero leaves a target out.
        per_example: Score each example. By default the pixels of all are pooled.

    Returns:
        A score from 0 to 1, or an array `[n]` of them.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.reshape([2.0, 2.0, 2.0, -2.0], (1, 1, 2, 2, 1))  # One draw of one image.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> y = np.array([[[1, 1], [0, 0]]])
        >>> round(bc.metrics.iou(p, y), 3)
        0.667
    """
    return _overlap(p, y, mask, per_example, is_dice=False)


def gaps(
    p: Prediction, rows: np.ndarray, weights: np.ndarray, bins: int = BINS
) -> tuple[np.ndarray, float]:
    """Probability less truth, summed in each class's bins; and the foreground's size."""
    probs = np.exp(p.class_log_probs, dtype="float64")
    weights = np.broadcast_to(weights[..., None], probs.shape)
    true, predicted, weights = _of_foreground(p, rows, probs, weights)
    classes = predicted.shape[-1]
    index = bin_of(predicted, bins) + bins * np.arange(classes)
    summed = np.bincount(index.ravel(), np.ravel(weights * (predicted - true)), bins * classes)
    return summed, np.sum(weights * np.maximum(true, predicted))


def gap_score(summed: np.ndarray, size: float) -> float:
    return float(np.abs(summed).sum() / (size or 1))


def foreground_ece(
    p: Prediction, y: ArrayLike, bins: int = BINS, *, mask: ArrayLike | None = None
) -> float:
    """Scores the calibration of the foreground's probabilities.

    Each class's pixels are binned by its probability. The bins' gaps between the expected and the
    true number of pixels are summed, and divided by the size of the true and the predicted
    foreground together. So more background, rightly predicted, does not lower it.

    Args:
        p: A prediction with a class at each position.
        y: The true masks: `[n, ...]`, or one-hot.
        bins: How many bins of equal width divide the probabilities.
        mask: A weight for each example or each element. Zero leaves a target out.

    Returns:
        The calibration error per pixel of foreground. Lower is better.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.reshape([2.0, 2.0, 2.0, -2.0], (1, 1, 2, 2, 1))  # One draw of one image.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> y = np.array([[[1, 1], [0, 0]]])
        >>> round(bc.metrics.foreground_ece(p, y), 3)
        0.254
    """
    return gap_score(*gaps(p, *scored(p, y, mask, classes=True), checks.integer(bins, "bins")))


def _counted(p: Prediction, mask: ArrayLike | None, *each: np.ndarray) -> list[np.ndarray]:
    """`_foreground` of arrays shaped as `p.mean`, with zeros at any padding."""
    is_counted = present(p) if mask is None else p.observe(p.labels, mask).weights > 0
    counted = channels.of_classes(
        p, np.broadcast_to(is_counted[..., None], p.class_log_probs.shape)
    )
    return [_foreground(p, values * counted) for values in each]


def expected_dice(p: Prediction, *, mask: ArrayLike | None = None) -> np.ndarray:
    """Estimates each example's `dice` from its prediction alone. Review the lowest first.

    For a class's probabilities `p` and its predicted mask `m`, it is `2 Σ p m / (Σ p + Σ m)`.
    An empty mask is right unless there is an object, whose chance is taken to be that of its most
    probable pixel. So a rightly empty image scores near 1, however large it is.

    Args:
        p: A prediction with a class at each position.
        mask: Zero or False at any padding of your own. The prediction of a list knows its padding.

    Returns:
        `[n]`, from 0 to 1.

    Raises:
        ValueError: If `p` is a regression's, or has no positions.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.reshape([[6.0, 6, -6], [0.5, 0.5, -0.5], [-6, -6, -6]], (1, 3, 3, 1))
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")  # Sure, unsure, and surely empty.
        >>> bc.metrics.expected_dice(p).round(2).tolist()
        [1.0, 0.69, 1.0]
    """
    require(p, classes=True)
    if p.mean.ndim < 3:
        raise checks.refuse("p", "have a class at each position", p)
    predicted = p.labels[..., None] == np.arange(p.class_log_probs.shape[-1])
    probs, masks = _counted(p, mask, p.mean, channels.of_classes(p, predicted))
    sizes, expected, both = (a.sum(1, dtype=float) for a in (masks, probs, probs * masks))
    scores = 2 * both / np.maximum(sizes + expected, 1)
    # As in `dice`, a class counts only if either mask holds it.
    chances = np.where(sizes > 0, 1, probs.max(1))
    return np.where(sizes.any(1), scores.sum(1) / np.maximum(chances.sum(1), 1), 1 - chances.max(1))


def dice_disagreement(p: Prediction, *, mask: ArrayLike | None = None) -> np.ndarray:
    """Scores how much the draws' masks disagree. It needs no labels.

    For the probabilities `a` and `b` of two draws, the soft Dice falls short of 1 by
    `Σ(a - b)² / Σ(a² + b²)`. Both sums follow from the draws' mean and variance. Unlike the mean of
    `epistemic` over the pixels, the score does not grow with the object. To rank examples for
    review, take `expected_dice`, which also sees the doubt that the draws share.

    Args:
        p: A prediction with a class at each position.
        mask: Zero or False at any padding, where the draws are free to differ.

    Returns:
        `[n]`, from 0 to 1.

    Raises:
        ValueError: If `p` is a regression's.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.full((2, 2, 4, 4, 1), 5.0)  # Two draws of two images.
        >>> logits[0, 1] = -5  # The first draw finds nothing in the second image.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> int(bc.metrics.dice_disagreement(p).argmax())
        1
    """
    require(p, classes=True)
    mean, variance = _counted(p, mask, p.mean, p.epistemic_variance)
    spread = variance.sum((1, 2))
    # One pixel more, so that draws which all find nothing agree.
    return spread / (spread + np.square(mean).sum((1, 2)) + 1)
