"""Split conformal sets of classes."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration import conformal
from bayesconv.calibration.conformal import Scores
from bayesconv.calibration.decision import Decision, Summary
from bayesconv.metrics.scores import scored
from bayesconv.ops.axes import shape_of
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, copies_if_reused
from bayesconv.utils import checks
from bayesconv.weights.noise import as_seed

# How fast the log-probabilities of an example's two likeliest classes turn its random share in APS.
# Both are slow enough that rounding changes few sets. A small probability rounds the more coarsely.
_TURNS_PER_NAT = np.array([-1, 16])
# New examples take so many uniform numbers in turn, which an export holds.
_UNIFORMS = 4096
# Higher scores tie at this one, since an export's float32 holds no probability under e^-87.
_HIGHEST = 80.0


def _adaptive_scores(logs: tf.Tensor, uniforms: np.ndarray) -> tf.Tensor:
    """For each class, minus the log of the probability that ranks behind it, as APS cuts it.

    The cut takes a uniform share of the class's own. A uniform number stays so when it is shifted,
    and the shift keeps examples that are served one at a time from all getting the seed's first.
    """
    count, classes = shape_of(logs)
    rows = tf.range(count)[:, None]
    share = tf.gather(tf.constant(uniforms, logs.dtype), rows % len(uniforms))
    negated, order = tf.math.top_k(-logs, classes)
    share += tf.reduce_sum(negated[:, -2:] * _TURNS_PER_NAT, 1, keepdims=True)
    rising = tf.exp(-negated)
    behind = tf.cumsum(rising, 1, exclusive=True) + rising * (1 - (share - tf.floor(share)))
    scores = tf.minimum(-tf.math.log(tf.maximum(behind, np.finfo("float32").tiny)), _HIGHEST)
    # Sorting the order gives each class's place in it.
    places = tf.math.top_k(-tf.cast(order, tf.float32), classes).indices
    return tf.gather(tf.reshape(scores, [-1]), rows * classes + places)


class ConformalSets(Decision):
    """Sets of classes that hold the true one with probability at least `level`.

    Fit on a held-out prediction `p` and its labels `y`, then call on new predictions from the same
    draws, at the same temperature. A set is empty where no class is likely enough, which is common
    if the accuracy exceeds `level`: treat that example as unsure, or raise the level. It warns
    where the level holds on average, but some class is badly covered.

    Args:
        p: The held-out prediction.
        y: Its labels.
        level: The least probability that a set holds its label.
        mask: A weight for each label. Zero ignores it.
        per_class: Hold the level for each true class, however rare; with several Bernoulli
            channels, for the no and the yes of each.
        score: `"probability"` keeps the classes whose probability is at least `threshold`, which
            gives the smallest sets (Sadinle et al. 2019). `"aps"` takes the likeliest classes until
            their sum reaches `threshold` (Romano et al. 2020). Its sets are larger, and cover hard
            and easy examples more evenly.
        seed: Fixes the random part of `"aps"`. The same prediction always gets the same sets.

    Attributes:
        classes: The name of each class in a set, or else its number.

    Raises:
        ValueError: If there are too few labels for the level: 9 for 0.9.

    References:
        Sadinle et al. (2019). Least ambiguous set-valued classifiers with bounded error levels.
        Romano et al. (2020). Classification with valid and adaptive coverage.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.6, 0.3, 0.1]] * 20])  # One draw, twenty examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> sets = bc.calibration.ConformalSets(p, [0] * 12 + [1] * 7 + [2], level=0.9)
        >>> sets(p[0]).tolist()
        [[True, True, False]]
    """

    _saved = "level", "score", "_seed", "_limit"

    def __init__(
        self,
        p: Prediction,
        y: ArrayLike,
        level: float = 0.9,
        *,
        mask: ArrayLike | None = None,
        per_class: bool = False,
        score: str = "probability",
        seed: int | None = 0,
    ) -> None:
        rows, weights = scored(p, y, mask, classes=True)
        super().__init__(p)
        self.level = checks.fraction(level, "level")
        self.score = checks.one_of(score, "score", ("probability", "aps"))
        self._seed = int(as_seed(seed))
        # Each class of a label is a score, with its share of the label's weight.
        scores = self._scores(Summary.of(p).logs, is_new=False).numpy().reshape(rows.shape)
        counts = rows * conformal.example_counts(p, weights)[..., None]
        classes = rows.shape[-1]
        names = [f"class {label}" for label in range(classes)]
        if (count := channels.count(p) if channels.are_elements(p) else 1) > 1:
            axis = p.likelihood.axis % p.mean.ndim
            scores, counts = (np.moveaxis(each, axis, -2) for each in (scores, counts))
            names = [f"{name} in channel {index}" for index in range(count) for name in names]
        columns = (each.reshape(-1, len(names)).T for each in (scores, counts))
        groups = dict(zip(names, map(Scores, *columns), strict=True))
        is_reused = bool(copies_if_reused(p))
        if per_class:
            limit: Any = conformal.of_each(groups, level, is_reused, "targets")
            limit = limit.reshape(count, classes) if count > 1 else limit
        else:
            limit = conformal.pooled(groups, level, is_reused, "per_class")
        self._limit = limit if score == "aps" else conformal.loosened(limit)

    @property
    def threshold(self) -> Any:
        """A number; with `per_class`, `[classes]` or `[channels, 2]`."""
        return -np.expm1(-self._limit) if self.score == "aps" else np.exp(-self._limit)

    def _scores(self, logs: Any, is_new: bool = True) -> tf.Tensor:
        if self.score != "aps":
            return -logs
        # Graphs have no float64 in every format.
        logs = tf.cast(logs, tf.float64) if tf.executing_eagerly() else logs
        random = np.random.default_rng([self._seed, is_new])
        return _adaptive_scores(logs, random.random(_UNIFORMS if is_new else len(logs)))

    def _decided(self, summary: Summary) -> dict[str, tf.Tensor]:
        scores = self._scores(summary.logs)
        limits = np.broadcast_to(self._limit, (len(np.atleast_2d(self._limit)), scores.shape[-1]))
        is_in = summary.by_channel(scores, *limits.shape) <= limits[:, None]
        return {"set": tf.reshape(is_in, [*shape_of(summary.total), limits.shape[1]])}

    def __call__(self, p: Prediction) -> np.ndarray:
        """Gives each element's set.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            Booleans `[n, ..., classes]`: whether each class is in the set.
        """
        return self._answers(p)["set"]
