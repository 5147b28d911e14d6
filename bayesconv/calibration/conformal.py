"""Split conformal sets, intervals and masks."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesconv.metrics.scores import require, scored
from bayesconv.prediction import channels
from bayesconv.prediction.prediction import Prediction
from bayesconv.utils import checks
from bayesconv.weights.noise import as_seed

# A group is badly covered if it is so far under the level, beyond what chance would explain.
_SHORTFALL, _CHANCE = 0.1, 0.05
_TURNS_PER_NAT = 16


def least_count(level: float) -> int:
    """How many held-out scores a finite threshold needs."""
    return math.ceil(level / (1 - level) - 1e-9)


def too_few(level: float, count: int, what: str) -> ValueError:
    return ValueError(
        f"`level` needs at least {least_count(level)} held-out {what}. "
        f"Received: level={level} with {count}"
    )


def _threshold(scores: np.ndarray, level: float) -> float:
    """The smallest score that a new one stays under with probability at least `level`."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    if rank > len(scores):
        raise too_few(level, len(scores), "targets")
    return float(np.partition(scores, rank - 1)[rank - 1])


def _of_each(
    groups: dict[str, Any], threshold: Callable[[Any, float], float], level: float, what: str
) -> np.ndarray:
    """Each group's threshold. A group that is too small lets everything in, with a warning."""
    small = {name: len(each) for name, each in groups.items() if len(each) < least_count(level)}
    if len(small) == len(groups):
        raise too_few(level, max(small.values()), what)
    if small:
        warnings.warn(
            f"A level of {level} needs at least {least_count(level)} held-out {what} of each kind, "
            f"and these have fewer: {small}. Their results will leave nothing out.",
            stacklevel=3,
        )
    return np.array([np.inf if k in small else threshold(v, level) for k, v in groups.items()])


def _warn_if_uneven(groups: dict[str, np.ndarray], limit: float, level: float, remedy: str) -> None:
    from scipy.stats import binom

    bar, chance = max(level - _SHORTFALL, 0), _CHANCE / len(groups)
    bad = [
        f"{np.mean(scores <= limit):.0%} of {name}"
        for name, scores in groups.items()
        if binom.cdf(np.sum(scores <= limit), len(scores), bar) < chance
    ]
    if bad:
        warnings.warn(
            f"The level of {level} holds only on average: on the held-out data it covers "
            f"{', '.join(bad)}. Pass `{remedy}=True` for a guarantee on each.",
            stacklevel=3,
        )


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
        mask: Zero where a label is to be ignored.
        per_class: Hold the level for each true class, however rare; with several Bernoulli
            channels, for the no and the yes of each.
        score: `"probability"` keeps the classes whose probability is at least `threshold`, which
            gives the smallest sets (Sadinle et al. 2019). `"aps"` takes the likeliest classes until
            their sum reaches `threshold` (Romano et al. 2020). Its sets are larger, and cover hard
            and easy examples more evenly.
        seed: Fixes the random part of `"aps"`. The same prediction always gets the same sets.

    Attributes:
        threshold: A number; with `per_class`, `[classes]` or `[channels, 2]`.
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
        rows, counted = scored(p, y, mask, classes=True)
        self.level, self._channels = checks.fraction(level, "level"), channels.count(p)
        self.score = checks.one_of(score, "score", ("probability", "aps"))
        self._seed = int(as_seed(seed))
        labels, classes = rows.argmax(-1), rows.shape[-1]
        scores = np.take_along_axis(self._scores(p, is_new=False), labels[..., None], -1)[..., 0]
        names = [f"class {label}" for label in range(classes)]
        if (count := self._channels if channels.are_elements(p) else 1) > 1:
            labels = labels + classes * channels.along(p, np.arange(count))
            names = [f"{name} in channel {index}" for index in range(count) for name in names]
        scores, labels = scores[counted], labels[counted]
        groups = {name: scores[labels == index] for index, name in enumerate(names)}
        limit: Any
        if per_class:
            limit = _of_each(groups, _threshold, level, "targets")
            limit = limit.reshape(count, classes) if count > 1 else limit
        else:
            _warn_if_uneven(groups, limit := _threshold(scores, level), level, "per_class")
        self._log_threshold = -limit
        self.threshold = -np.expm1(-limit) if score == "aps" else np.exp(-limit)

    def _scores(self, p: Prediction, is_new: bool = True) -> np.ndarray:
        if self.score != "aps":
            return -p.class_log_probs
        return _adaptive_scores(p.class_log_probs, np.random.default_rng([self._seed, is_new]))

    def __call__(self, p: Prediction) -> np.ndarray:
        """Whether each class is in each element's set: `elements + [classes]`."""
        _require_like(p, self._channels, classes=True)
        limit = -self._log_threshold
        return self._scores(p) <= (channels.along(p, limit) if np.ndim(limit) == 2 else limit)


def deviations(p: Prediction, values: np.ndarray) -> np.ndarray:
    """How many predictive standard deviations each target lies from the mean."""
    return np.abs(values - p.mean) / np.sqrt(p.variance)


def ends(p: Prediction, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, less and plus so many predictive standard deviations."""
    reach = threshold * np.sqrt(p.variance)
    return p.mean - reach, p.mean + reach


class ConformalIntervals:
    """Intervals that hold the target with probability at least `level`.

    They are the mean plus or minus `threshold` predictive standard deviations, so they stay
    wider where the model is less sure. Fit on held-out `p` and `y`, then call on new predictions.
    With `per_output`, each channel has its own threshold, and holds the level by itself. Without,
    it warns where one is badly covered.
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
        values, counted = scored(p, y, mask, classes=False)
        self.level = checks.fraction(level, "level")
        scores, counted = (channels.last(p, each) for each in (deviations(p, values), counted))
        groups = {f"output {i}": scores[..., i][counted[..., i]] for i in range(scores.shape[-1])}
        self.threshold: Any
        if per_output:
            self.threshold = _of_each(groups, _threshold, level, "targets")
        else:
            self.threshold = _threshold(scores[counted], level)
            _warn_if_uneven(groups, self.threshold, level, "per_output")

    def __call__(self, p: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends."""
        _require_like(p, len(self.threshold) if np.ndim(self.threshold) else None, classes=False)
        return ends(p, channels.along(p, self.threshold).astype(p.mean.dtype))


def _risk_threshold(objects: list[np.ndarray], level: float) -> float:
    """The least score under which new objects keep `level` of their pixels, on average."""
    scores = np.concatenate(objects)
    shares = np.concatenate([np.full(len(each), 1 / len(each)) for each in objects])
    order = np.argsort(-scores)
    # The new image may lose all of its object, which is the 1.
    allowed = (1 - level) * (len(objects) + 1) - 1 + 1e-9
    return float(scores[order[np.searchsorted(np.cumsum(shares[order]), allowed, "right")]])


class ConformalMasks:
    """Masks that hold, on average over images, at least `level` of each image's object.

    This is conformal risk control (Angelopoulos et al. 2022), which needs only the images to be
    exchangeable, not their pixels. Each channel of `p.mean` is an object of its own, and is judged
    on the images that hold it. Fit on held-out `p` and `y`, then call on new predictions.

    Attributes:
        threshold: For each channel, the least probability that its masks take in.
    """

    def __init__(
        self, p: Prediction, y: ArrayLike, level: float = 0.9, *, mask: ArrayLike | None = None
    ) -> None:
        rows, counted = scored(p, y, mask, classes=True)
        if p.mean.ndim < 3:
            raise checks.refuse("p", "have a label at each position; else use `ConformalSets`", p)
        self.level = checks.fraction(level, "level")
        inside = (rows.argmax(-1)[..., None] == np.arange(rows.shape[-1])) & counted[..., None]
        scores, inside = (
            channels.last(p, channels.of_classes(p, each)) for each in (-p.class_log_probs, inside)
        )
        groups = {}
        for index in range(channels.count(p)):
            images = zip(scores[..., index], inside[..., index], strict=True)
            groups[f"channel {index}"] = [image[held] for image, held in images if held.any()]
        self._limit = _of_each(groups, _risk_threshold, level, "images with an object")
        self.threshold = np.exp(-self._limit)

    def __call__(self, p: Prediction) -> np.ndarray:
        """Boolean masks, shaped as `p.mean`. Those of different classes can overlap."""
        _require_like(p, len(self._limit), classes=True)
        return -channels.of_classes(p, p.class_log_probs) <= channels.along(p, self._limit)
