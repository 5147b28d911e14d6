"""Adaptive conformal inference (Gibbs and Candès 2021), over a window of recent scores."""

import math
from typing import Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bayesconv.calibration import conformal, intervals
from bayesconv.metrics.scores import require, scored
from bayesconv.prediction.prediction import Prediction
from bayesconv.storage import container
from bayesconv.utils import checks
from bayesconv.utils.types import FilePath

# The updates aim at this share of the allowed misses, to pay back the misses of a recent change.
_AIM = 0.95
_KIND = "AdaptiveIntervals"


def _ends(p: Prediction, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = (tf.constant(a, tf.float64) for a in (p.mean, p.variance))
    low, high = intervals.ends(mean, variance, threshold, *intervals.support_of(p))
    return low.numpy(), high.numpy()


class AdaptiveIntervals:
    """Intervals along a series that drifts, which in the long run hold `level` of its targets.

    Each is the mean plus or minus a quantile of the latest errors, counted in predictive standard
    deviations. A miss raises that quantile, and a hit lowers it a little. This needs no
    exchangeable data. Each element of an example, such as an output or a horizon, adapts by itself.

    Args:
        p: A held-out prediction, with its examples in the order of time.
        y: Its targets.
        level: The share of targets to hold.
        mask: A weight for each target, by which its hit or miss counts. Zero where it is missing.
        rate: How far a miss moves the quantile's level; by default a fifth of `1 - level`. More
            follows a change sooner, and less evenly.
        window: How many errors to remember; by default enough to expect 10 misses among them.

    Raises:
        ValueError: If an output has too few targets for the level: 9 for 0.9.

    References:
        Gibbs and Candès (2021). Adaptive conformal inference under distribution shift.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> y = np.random.default_rng(0).normal(0, 2, size=500)  # Twice the claimed noise.
        >>> p = bc.Prediction.from_outputs(np.zeros((1, 500, 1)), bc.likelihoods.Gaussian(1.0))
        >>> intervals = bc.calibration.AdaptiveIntervals(p[:100], y[:100], level=0.9)
        >>> low, high = intervals.update(p[100:], y[100:])
        >>> round(float(np.mean(np.abs(y[100:]) <= high[:, 0])), 1)
        0.9
    """

    def __init__(
        self,
        p: Prediction,
        y: ArrayLike,
        level: float = 0.9,
        *,
        mask: ArrayLike | None = None,
        rate: float | None = None,
        window: int | None = None,
    ) -> None:
        values, weights = scored(p, y, mask, classes=False)
        self._unit = weights[counted := weights > 0].mean()
        self.level = checks.fraction(level, "level")
        self.rate = (1 - level) / 5 if rate is None else checks.fraction(rate, "rate")
        least, self._shape = conformal.least_count(level), p.mean.shape[1:]
        window = checks.optional_integer(window, "window", least) or round(10 / (1 - level))
        if (fewest := counted.sum(0).min()) < least:
            raise conformal.too_few(level, fewest, "targets of each output")
        # For each element a ring of scores, how many it has been given, and its present level.
        self._scores = np.full((window, p.mean[0].size), np.inf)
        self._seen, self._levels = np.zeros(p.mean[0].size, int), np.full(p.mean[0].size, level)
        for scores, known in zip(intervals.deviations(p, values), counted, strict=True):
            self._remember(scores.ravel(), known.ravel())

    def _remember(self, scores: np.ndarray, known: np.ndarray) -> None:
        self._scores[self._seen[known] % len(self._scores), known] = scores[known]
        self._seen += known

    @property
    def threshold(self) -> np.ndarray:
        """The present half-width of each element's interval, in standard deviations."""
        held = np.minimum(self._seen, len(self._scores))
        ranks = np.clip(np.ceil(self._levels * (held + 1) - 1e-9), 0, held).astype(int)
        quantiles = np.sort(self._scores, 0)[ranks - 1, np.arange(len(held))]
        # Past the largest score the method asks for an endless interval. Doubling gets as far.
        excess = np.maximum(self._levels - held / (held + 1), 0)
        return np.where(ranks, quantiles * 2 ** (excess / self.rate), 0).reshape(self._shape)

    def _require_like(self, p: Prediction) -> None:
        require(p, classes=False)
        if p.mean.shape[1:] != self._shape:
            raise checks.refuse("p", f"have examples of the held-out shape, {self._shape}", p)

    def __call__(self, p: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """Gives intervals as things stand. It learns nothing from this call.

        Args:
            p: A prediction of the next steps.

        Returns:
            The lower and the upper ends, each shaped as `p.mean`.
        """
        self._require_like(p)
        return _ends(p, self.threshold)

    def update(
        self, p: Prediction, y: ArrayLike, *, mask: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Learns from the next steps, once their targets are known.

        Args:
            p: Their prediction, in the order of time.
            y: Their targets.
            mask: A weight for each example or each element. Zero leaves a target out.

        Returns:
            The lower and upper ends that each step had before its own target was seen.
        """
        self._require_like(p)
        values, weights, _ = p.observe(y, mask)
        used = np.empty(p.mean.shape)
        for step, scores in enumerate(intervals.deviations(p, values)):
            used[step], known = self.threshold, np.ravel(weights[step] > 0)
            is_missed = np.ravel(scores > used[step])
            step_size = self.rate * np.ravel(weights[step]) / self._unit
            # Gibbs and Candès's `α += γ (α* - missed)`, for the level `1 - α`.
            self._levels += step_size * (is_missed - _AIM * (1 - self.level))
            self._remember(scores.ravel(), known)
        return _ends(p, used)

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole.

        Args:
            path: Where to write, such as `"intervals.h5"`.
        """
        with container.writing(path, _KIND) as file:
            settings = {"level": self.level, "rate": self.rate, "unit": float(self._unit)}
            file.json("settings", settings | {"shape": self._shape})
            for name in ("scores", "seen", "levels"):
                file.array(name, getattr(self, f"_{name}"))

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads a file that `save` wrote.

        Args:
            path: The file.

        Returns:
            Intervals that go on exactly where the saved ones were.
        """
        file, new = container.Reader(path, _KIND), cls.__new__(cls)
        with file.reading():
            saved = file.json("settings")
            new.level, new.rate, new._unit = saved["level"], saved["rate"], saved["unit"]
            new._shape, size = tuple(saved["shape"]), math.prod(saved["shape"])
            new._scores = file.shaped("scores", (file.shapes["scores"][0], size))
        new._seen, new._levels = (file.shaped(name, (size,)) for name in ("seen", "levels"))
        return new
