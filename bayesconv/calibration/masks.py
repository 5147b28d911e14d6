"""Masks under conformal risk control."""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration import conformal
from bayesconv.calibration.conformal import ROUNDING, Scores
from bayesconv.calibration.decision import ByClass, Summary
from bayesconv.metrics.scores import scored
from bayesconv.ops.axes import product, shape_of
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import checks


class ConformalMasks(ByClass):
    """Masks that hold, on average over images, at least `level` of each image's object.

    This is conformal risk control (Angelopoulos et al. 2022), which needs only the images to be
    exchangeable, not their pixels. Each channel of `p.mean` is an object of its own, and is judged
    on the images that hold it. Fit on held-out `p` and `y`, then call on new predictions.

    Where as many held-out images lack the object as the level needs to hold it, a mask is left
    empty unless some pixel reaches `presence`. That may take half of the misses that are allowed.

    Args:
        p: The held-out prediction, with a class at each position.
        y: Its true masks.
        level: The least share of an object that a mask holds, on average.
        mask: A weight for each example or each element. Zero leaves a target out.

    Raises:
        ValueError: If too few images hold an object: 9 for a level of 0.9.

    References:
        Angelopoulos et al. (2022). Conformal risk control.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.tile([[2.0], [-1.0], [-4.0]], (1, 20, 1, 1))  # Twenty signals of 3 steps.
        >>> p = bc.Prediction.from_outputs(logits, "bernoulli")
        >>> masks = bc.calibration.ConformalMasks(p, [[1, 1, 0]] * 20, level=0.9)
        >>> masks(p[0]).ravel().tolist()
        [True, True, False]
    """

    _saved = "level", "_limit", "_presence_limit"
    _has_positions, _other = True, "ConformalSets"

    def __init__(
        self, p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
    ) -> None:
        rows, weights = scored(p, y, mask, classes=True)
        super().__init__(p)
        self.level = checks.fraction(level, "level")
        is_counted = np.broadcast_to((weights > 0)[..., None], rows.shape)
        shares = rows * conformal.example_counts(p, weights)[..., None]
        parts = -p.class_log_probs, rows * is_counted, shares, is_counted
        scores, inside, counts, is_scored = (
            channels.last(p, channels.of_classes(p, each)) for each in parts
        )
        # An object's pixels share the weight of one image. Risk control lets `n` images lose
        # `(1 - level) (n + 1) - 1` of that weight, so they keep `(n + 1) level`: the usual rank.
        counts /= np.maximum(inside.sum(1)[:, None], 1e-30)
        peaks = np.where(is_scored, scores, np.inf).min(1)
        is_empty = np.asarray(is_scored.any(1) & ~inside.any(1))
        each = map(self._presence_of, peaks.T, counts.sum(1).T, is_empty.T)
        self._presence_limit = conformal.loosened(np.array(list(each)))
        scores = np.where((peaks <= self._presence_limit)[:, None], scores, np.inf)
        groups = conformal.by_channel(scores, counts, "channel")
        limits = conformal.of_each(groups, level, False, "images with an object")
        self._limit = conformal.loosened(limits)

    def _presence_of(self, peaks: np.ndarray, counts: np.ndarray, is_empty: np.ndarray) -> float:
        """The limit on the score of an image's most probable pixel, for one channel."""
        if is_empty.sum() < conformal.least_count(self.level):
            return np.inf
        allowed = Scores(peaks, counts).threshold((1 + self.level) / 2, False)
        # To be stricter than the empty images ask would only lose objects.
        return max(allowed, peaks[is_empty].min() * (1 - 2 * ROUNDING) - 2 * ROUNDING)

    @property
    def presence(self) -> np.ndarray:
        """For each channel, the probability that some pixel must reach for there to be a mask."""
        return np.exp(-self._presence_limit)

    def _margins(self, logs: tf.Tensor, summary: Summary) -> tf.Tensor:
        examples, *sizes = shape_of(summary.mean)
        count, axis = len(self._limit), 1 if summary.likelihood.axis == -1 else 2
        shape = [examples, count]
        shape.insert(axis, product(sizes) // count)
        peaks = tf.reduce_max(logs := tf.reshape(logs, shape), axis, keepdims=True)
        limit, presence = (np.expand_dims(a, axis - 1) for a in (self._limit, self._presence_limit))
        return tf.minimum(logs + limit, peaks + presence)

    def __call__(self, p: Prediction) -> np.ndarray:
        """Gives each image's masks. Those of different classes can overlap.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            Booleans shaped as `p.mean`.
        """
        return self._flags(p)
