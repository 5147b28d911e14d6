"""Split conformal intervals."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration import conformal
from bayesconv.calibration.conformal import ROUNDING, Scores
from bayesconv.calibration.decision import Decision, Summary
from bayesconv.metrics.scores import scored
from bayesconv.ops.axes import product, shape_of
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, copies_if_reused, has_whole_values
from bayesconv.utils import checks


def deviations(p: Prediction, values: np.ndarray) -> np.ndarray:
    """How many predictive standard deviations each target lies from the mean."""
    return np.abs(values - p.mean) / np.sqrt(p.variance)


def support_of(p: Prediction) -> tuple[bool, bool]:
    """Whether the targets are whole numbers, and whether they are also never negative."""
    if not has_whole_values(p):
        return False, False
    return True, bool(not p.likelihood.in_support(tf.constant(-1.0)) or np.all(p.cdf(-1) == 0))


def ends(
    mean: tf.Tensor, variance: tf.Tensor, threshold: Any, is_whole: bool, is_count: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean, less and plus so many predictive standard deviations; for counts, whole ones."""
    reach = threshold * tf.sqrt(variance) * (1 + ROUNDING) + np.finfo(mean.dtype.name).eps * abs(
        mean
    )
    low, high = mean - reach, mean + reach
    if not is_whole:
        return low, high
    nearest, low = tf.round(mean), tf.maximum(low, 0) if is_count else low
    return tf.minimum(tf.math.ceil(low), nearest) + 0.0, tf.maximum(tf.floor(high), nearest)


class ConformalIntervals(Decision):
    """Intervals that hold the target with probability at least `level`.

    They are the mean plus or minus `threshold` predictive standard deviations, so they stay wider
    where the model is less sure. Those of counts end in whole numbers. Fit on a held-out
    prediction, then call on new ones. It warns where some channel is badly covered.

    Args:
        p: The held-out prediction.
        y: Its targets.
        level: The least probability that an interval holds its target.
        mask: A weight for each example or each element. Zero leaves a target out.
        per_output: Hold the level for each channel by itself, and for each step of a sequence, such
            as a forecast.

    Attributes:
        threshold: A number; with `per_output`, one for each channel.
        step_thresholds: With `per_output`, those of a sequence's steps, shaped as one example. A
            step with too few targets has its channel's, and so has a sequence of another length.

    Raises:
        ValueError: If there are too few targets for the level: 9 for 0.9.

    References:
        Lei et al. (2018). Distribution-free predictive inference for regression.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> y = np.random.default_rng(0).normal(0, 2, size=500)  # Twice the claimed noise.
        >>> p = bc.Prediction.from_outputs(np.zeros((1, 500, 1)), bc.likelihoods.Gaussian(1.0))
        >>> low, high = bc.calibration.ConformalIntervals(p, y, level=0.9)(p[0])
        >>> round(high.item())  # 1.64 standard deviations of the true noise.
        3
    """

    _saved = "level", "threshold", "step_thresholds", "_is_whole", "_is_count"
    _has_classes = False

    def __init__(
        self,
        p: Prediction,
        y: ArrayLike,
        level: float = 0.9,
        *,
        mask: ArrayLike | None = None,
        per_output: bool = False,
    ) -> None:
        values, weights = scored(p, y, mask, classes=False)
        super().__init__(p)
        self._is_whole, self._is_count = support_of(p)
        self.level = checks.fraction(level, "level")
        scores, counts = deviations(p, values), conformal.example_counts(p, weights)
        is_reused = bool(copies_if_reused(p))
        groups = conformal.by_channel(channels.last(p, scores), channels.last(p, counts), "output")
        self.step_thresholds: np.ndarray | None = None
        if not per_output:
            self.threshold: Any = conformal.pooled(groups, level, is_reused, "per_output")
            self._channels = None
            return
        self.threshold = conformal.of_each(groups, level, is_reused, "targets")
        if p.mean.ndim == 3:
            self.step_thresholds = np.zeros(p.mean.shape[1:]) + channels.along(p, self.threshold)
            for step in np.ndindex(p.mean.shape[1:]):
                own = Scores(scores[:, *step], counts[:, *step])
                if own.size >= conformal.least_count(level):
                    self.step_thresholds[step] = own.threshold(level, is_reused)

    def _thresholds(self, summary: Summary) -> tf.Tensor:
        """That of each element of a single example, in the order of its `mean`."""
        sizes, dtype = shape_of(summary.mean)[1:], summary.mean.dtype
        size = product(sizes)
        places, count = tf.range(size), np.size(self.threshold)
        channel = (
            places // tf.maximum(size // count, 1)
            if summary.likelihood.axis == 1
            else places % count
        )
        table, steps = np.ravel(self.threshold), self.step_thresholds
        if steps is not None and len(sizes) == 2:
            # ONNX chooses between floats by multiplying them, which spoils an infinite one.
            channel = tf.where(tf.equal(size, steps.size), count + places % steps.size, channel)
            table = np.concatenate([table, steps.ravel()])
        return tf.gather(tf.constant(table, dtype), channel)

    def _require_like(self, p: Prediction) -> None:
        super()._require_like(p)
        if self._is_whole and not has_whole_values(p):
            raise checks.refuse("p", "be of whole numbers, as the held-out prediction was", p)

    def _decided(self, summary: Summary) -> dict[str, tf.Tensor]:
        thresholds, shape = self._thresholds(summary), shape_of(summary.mean)
        mean, variance = (tf.reshape(a, [shape[0], product(shape[1:])]) for a in summary[1:3])
        both = ends(mean, variance, thresholds, self._is_whole, self._is_count)
        return {name: tf.reshape(a, shape) for name, a in zip(("low", "high"), both, strict=True)}

    def __call__(self, p: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """Gives each element's interval.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            The lower and the upper ends, each shaped as `p.mean`.
        """
        answers = self._answers(p)
        return answers["low"], answers["high"]
