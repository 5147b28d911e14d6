"""Split conformal sets, intervals and masks."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.metrics.scores import as_counts, require, scored
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction, copies_if_reused, has_whole_values
from bayesconv.utils import checks
from bayesconv.weights.noise import as_seed

# A warning needs a group's coverage to be `_SHORTFALL` under the level, by binomial tests that
# together have at most this chance of a false alarm (Bonferroni).
_SHORTFALL, _CHANCE = 0.1, 0.05
# How fast an example's log-probabilities turn its random share in APS: slowly enough that their
# rounding changes few sets.
_TURNS_PER_NAT = 16
# Thresholds give way by this share. Scores that tie with one then pass however they are rounded,
# as they are in an exported model.
_ROUNDING = 4e-6


def least_count(level: float) -> int:
    """How many held-out scores a finite threshold needs: the least `n >= (n + 1) level`."""
    return math.ceil(level / (1 - level) - 1e-9)


def too_few(level: float, count: float, what: str) -> ValueError:
    return ValueError(
        f"`level` needs at least {least_count(level)} held-out {what}. "
        f"Received: level={level} with {count:g}"
    )


class _Scores(NamedTuple):
    """Held-out scores, and how many examples each stands for."""

    values: np.ndarray
    counts: np.ndarray

    @property
    def size(self) -> float:
        return round(float(self.counts.sum()), 6)

    def threshold(self, level: float, is_reused: bool) -> float:
        """The least score that a new one stays under with probability `level`; else infinity.

        A new score is equally likely to take any of `n + 1` ranks, so this is the score of rank
        `(n + 1) level`. Examples that have also stopped the training and chosen the method score a
        little better than new ones. The next rank makes up for that (`benchmarks.coverage`).
        """
        if (size := self.size) < least_count(level):
            return math.inf
        values, counts = (each[self.counts > 0] for each in self)
        rank, order = (size + 1) * level - 1e-6 + is_reused, np.argsort(values)
        return float(values[order[np.searchsorted(np.cumsum(counts[order])[:-1], rank)]])


def _by_channel(values: np.ndarray, counts: np.ndarray, what: str) -> dict[str, _Scores]:
    """A group for each index of the last axis, named as messages name it."""
    return {f"{what} {i}": _Scores(values[..., i], counts[..., i]) for i in range(values.shape[-1])}


def _counts(p: Prediction, weights: np.ndarray) -> np.ndarray:
    """Weights as numbers of examples. Rows that are copies of one share its count."""
    return as_counts(weights) / (copies_if_reused(p) or 1)


def _of_each(groups: dict[str, _Scores], level: float, is_reused: bool, what: str) -> np.ndarray:
    """Each group's threshold. A group that is too small lets everything in, with a warning."""
    small = {name: each.size for name, each in groups.items() if each.size < least_count(level)}
    if len(small) == len(groups):
        raise too_few(level, max(small.values()), what)
    if small:
        sizes = {name: int(size) for name, size in small.items()}
        warnings.warn(
            f"A level of {level} needs at least {least_count(level)} held-out {what} of each kind, "
            f"and these have fewer: {sizes}. Their results will leave nothing out.",
            stacklevel=3,
        )
    return np.array([each.threshold(level, is_reused) for each in groups.values()])


def _pooled(groups: dict[str, _Scores], level: float, is_reused: bool, remedy: str) -> float:
    """One threshold for all the groups, with a warning of any group that it covers badly."""
    from scipy.stats import binom

    pooled = {"all": _Scores(*map(np.stack, zip(*groups.values(), strict=True)))}
    limit = _of_each(pooled, level, is_reused, "targets").item()
    bar, chance, bad = max(level - _SHORTFALL, 0), _CHANCE / len(groups), []
    for name, (values, counts) in ((k, each) for k, each in groups.items() if each.size):
        share = np.average(values <= limit, weights=counts)
        # Copies of one score are no further evidence, so this is Kish's effective sample size.
        trials = round(min(counts.sum(), counts.sum() ** 2 / np.square(counts).sum()))
        if binom.cdf(round(share * trials), trials, bar) < chance:
            bad.append(f"{share:.0%} of {name}")
    if bad:
        warnings.warn(
            f"The level of {level} holds only on average: on the held-out data it covers "
            f"{', '.join(bad)}. Pass `{remedy}=True` for a guarantee on each.",
            stacklevel=3,
        )
    return limit


def _require_like(p: Prediction, count: int | None, *, classes: bool) -> None:
    require(p, classes)
    if count not in (None, channels.count(p)):
        raise checks.refuse("p", f"have the held-out prediction's {count} channels", p)


def _adaptive_scores(logs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each class, minus the log of the probability that ranks behind it, as APS cuts it.

    The cut takes a uniform share of the class's own. A uniform number stays so when it is shifted,
    and the shift keeps examples that are served one at a time from all getting the seed's first.
    """
    logs = logs.astype("float64")
    shift = _TURNS_PER_NAT * logs.sum(-1, keepdims=True)
    share = (random.random(shift.shape) + shift % 1) % 1
    rising = np.take_along_axis(logs, order := np.argsort(logs, -1), -1)
    behind = np.roll(np.logaddexp.accumulate(rising, -1), 1, -1)
    behind[..., 0] = -np.inf
    scores = np.empty_like(logs)
    np.put_along_axis(scores, order, -np.logaddexp(behind, rising + np.log1p(-share)), -1)
    return scores


class ConformalSets:
    """Sets of classes that hold the true one with probability at least `level`.

    Fit on a held-out prediction `p` and its labels `y`, then call on new predictions from the same
    draws, at the same temperature. A set can be empty. It warns where the level holds on average,
    but some class is badly covered.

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
        threshold: A number; with `per_class`, `[classes]` or `[channels, 2]`.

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
        self.level, self._channels = checks.fraction(level, "level"), channels.count(p)
        self.score = checks.one_of(score, "score", ("probability", "aps"))
        self._seed = int(as_seed(seed))
        # Each class of a label is a score, with its share of the label's weight.
        scores, counts = self._scores(p, is_new=False), rows * _counts(p, weights)[..., None]
        classes = rows.shape[-1]
        names = [f"class {label}" for label in range(classes)]
        if (count := self._channels if channels.are_elements(p) else 1) > 1:
            axis = p.likelihood.axis % p.mean.ndim
            scores, counts = (np.moveaxis(each, axis, -2) for each in (scores, counts))
            names = [f"{name} in channel {index}" for index in range(count) for name in names]
        columns = (each.reshape(-1, len(names)).T for each in (scores, counts))
        groups = dict(zip(names, map(_Scores, *columns), strict=True))
        is_reused = bool(copies_if_reused(p))
        if per_class:
            limit: Any = _of_each(groups, level, is_reused, "targets")
            limit = limit.reshape(count, classes) if count > 1 else limit
        else:
            limit = _pooled(groups, level, is_reused, "per_class")
        limit += _ROUNDING * (score != "aps")
        self._log_threshold = -limit
        self.threshold = -np.expm1(-limit) if score == "aps" else np.exp(-limit)

    def _scores(self, p: Prediction, is_new: bool = True) -> np.ndarray:
        if self.score != "aps":
            return -p.class_log_probs
        return _adaptive_scores(p.class_log_probs, np.random.default_rng([self._seed, is_new]))

    def __call__(self, p: Prediction) -> np.ndarray:
        """Gives each element's set.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            Booleans `[n, ..., classes]`: whether each class is in the set.
        """
        _require_like(p, self._channels, classes=True)
        limit = -self._log_threshold
        return self._scores(p) <= (channels.along(p, limit) if np.ndim(limit) == 2 else limit)


def deviations(p: Prediction, values: np.ndarray) -> np.ndarray:
    """How many predictive standard deviations each target lies from the mean."""
    return np.abs(values - p.mean) / np.sqrt(p.variance)


def ends(p: Prediction, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, less and plus so many predictive standard deviations; for counts, whole ones."""
    reach = threshold * np.sqrt(p.variance) * (1 + _ROUNDING) + np.spacing(np.abs(p.mean))
    low, high = p.mean - reach, p.mean + reach
    if not has_whole_values(p):
        return low, high
    nearest = np.round(p.mean)
    is_count = not p.likelihood.in_support(tf.constant(-1.0)) or p.cdf(-1) == 0
    low = np.where(is_count, np.maximum(low, 0), low)
    return np.minimum(np.ceil(low), nearest) + 0.0, np.maximum(np.floor(high), nearest)


class ConformalIntervals:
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
        self.level = checks.fraction(level, "level")
        both, is_reused = (deviations(p, values), _counts(p, weights)), bool(copies_if_reused(p))
        groups = _by_channel(channels.last(p, both[0]), channels.last(p, both[1]), "output")
        self.step_thresholds: np.ndarray | None = None
        if not per_output:
            self.threshold: Any = _pooled(groups, level, is_reused, "per_output")
            return
        self.threshold = _of_each(groups, level, is_reused, "targets")
        if p.mean.ndim == 3:
            self.step_thresholds = np.zeros(p.mean.shape[1:]) + channels.along(p, self.threshold)
            for step in np.ndindex(p.mean.shape[1:]):
                if (own := _Scores(*(a[:, *step] for a in both))).size >= least_count(level):
                    self.step_thresholds[step] = own.threshold(level, is_reused)

    def __call__(self, p: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """Gives each element's interval.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            The lower and the upper ends, each shaped as `p.mean`.
        """
        _require_like(p, len(self.threshold) if np.ndim(self.threshold) else None, classes=False)
        thresholds = self.step_thresholds
        if thresholds is None or thresholds.shape != p.mean.shape[1:]:
            thresholds = channels.along(p, self.threshold)
        return ends(p, thresholds.astype(p.mean.dtype))


class ConformalMasks:
    """Masks that hold, on average over images, at least `level` of each image's object.

    This is conformal risk control (Angelopoulos et al. 2022), which needs only the images to be
    exchangeable, not their pixels. Each channel of `p.mean` is an object of its own, and is judged
    on the images that hold it. Fit on held-out `p` and `y`, then call on new predictions.

    Args:
        p: The held-out prediction, with a class at each position.
        y: Its true masks.
        level: The least share of an object that a mask holds, on average.
        mask: A weight for each example or each element. Zero leaves a target out.

    Attributes:
        threshold: For each channel, the least probability that its masks take in.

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

    def __init__(
        self, p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
    ) -> None:
        rows, weights = scored(p, y, mask, classes=True)
        if p.mean.ndim < 3:
            raise checks.refuse("p", "have a label at each position; else use `ConformalSets`", p)
        self.level = checks.fraction(level, "level")
        parts = -p.class_log_probs, rows * (weights > 0)[..., None]
        scores, inside = (channels.last(p, channels.of_classes(p, each)) for each in parts)
        counts = channels.last(p, channels.of_classes(p, rows * _counts(p, weights)[..., None]))
        # An object's pixels share the weight of one image. Risk control lets `n` images lose
        # `(1 - level) (n + 1) - 1` of that weight, so they keep `(n + 1) level`: the usual rank.
        groups = _by_channel(scores, counts / np.maximum(inside.sum(1)[:, None], 1e-30), "channel")
        self._limit = _of_each(groups, level, False, "images with an object") + _ROUNDING
        self.threshold = np.exp(-self._limit)

    def __call__(self, p: Prediction) -> np.ndarray:
        """Gives each image's masks. Those of different classes can overlap.

        Args:
            p: A prediction of new examples, from the same draws.

        Returns:
            Booleans shaped as `p.mean`.
        """
        _require_like(p, len(self._limit), classes=True)
        return -channels.of_classes(p, p.class_log_probs) <= channels.along(p, self._limit)
