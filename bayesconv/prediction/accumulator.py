"""Sums statistics over chunks of draws × examples, in memory that no draw adds to."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.prediction import summaries
from bayesconv.prediction.sampling import GroupMeans, Sampling
from bayesconv.utils import data
from bayesconv.utils.types import Array
from bayesconv.weights.spec import Moments

# Numbers per step of the arithmetic, so that its float64 temporaries stay in the cache.
_BLOCK = 2**16
# A step takes at least so many elements, since NumPy is slow along a short last axis.
_LEAST_ELEMENTS = 64
# A mean probability below this may have lost terms to float64's limit of 1e-308, so its logarithm
# is worked out from the logits.
_SMALLEST = 1e-290
# Two logits that are no further apart give no probability so small: e^-600 is 1e-261.
_WIDEST_GAP = 600


class Accumulator:
    """Running float64 statistics of one block of examples, each `[values, elements]`."""

    def __init__(
        self,
        likelihood: Likelihood,
        draws: int,
        examples: int,
        keep: bool | None,
        sampling: Sampling | None = None,
    ) -> None:
        self._is_sample, groups = sampling or Sampling()
        self._groups = GroupMeans(likelihood, groups, examples) if groups else None
        self._likelihood, self.draws, self._examples = likelihood, draws, examples
        self._keep = not likelihood.has_classes if keep is None else keep
        self._sums: dict[str, np.ndarray] = {}
        self._params: Any = None

    def _running(self, name: str, part: slice, like: np.ndarray, start: float = 0.0) -> np.ndarray:
        if name not in self._sums:
            self._sums[name] = np.full((len(like), math.prod(self._elements)), start)
        return self._sums[name][:, part]

    def add_outputs(self, first: int, rows: slice, outputs: Array) -> None:
        """`add`, from a network's outputs."""
        outputs = tf.convert_to_tensor(outputs)
        self.add(first, rows, self._likelihood.read_outputs(outputs, first))
        if (share := self._likelihood.epistemic_share(outputs)) is not None:
            flat, size = np.reshape(share, [1, -1]), math.prod(self._elements[1:])
            part = slice(rows.start * size, rows.start * size + flat.size)
            self._running("share", part, flat)[...] = flat

    def add(self, first: int, rows: slice, params: Array) -> None:
        """Takes in the `params` of the draws from `first` on, in order for any one example."""
        array = np.asarray(params)
        # A runner that makes all its draws at once does not know their number beforehand.
        draws, self.draws = slice(first, first + len(array)), max(self.draws, len(array))
        if not np.isfinite(array).all():
            raise FloatingPointError(
                "The network's outputs are not finite: its weights have diverged, or the inputs "
                "are far larger than those it was trained on."
            )
        self._dtype, self._elements = array.dtype, (self._examples, *array.shape[2:-1])
        if self._keep:
            if self._params is None:
                self._params = np.empty((self.draws, *self._elements, array.shape[-1]), array.dtype)
            self._params[draws, rows] = array
        if self._groups is not None:
            self._groups.add(first, rows, tf.constant(array))
        likelihood, offset = self._likelihood, rows.start * math.prod(self._elements[1:])
        add: Callable[[slice, slice, np.ndarray], None]
        if likelihood.has_classes:
            add, array = self._add_logits, likelihood.logits(array)
        else:
            wide = likelihood.precise(array)
            add = self._add_moments
            array = np.stack([likelihood.mean(wide), likelihood.variance(wide)], -1)
        array = np.moveaxis(array.reshape(len(array), -1, array.shape[-1]), -1, 0)
        step = max(_BLOCK // math.prod(array.shape[:2]), _LEAST_ELEMENTS)
        for start, count in data.spans(array.shape[-1], step):
            block = array[..., start : start + count]
            add(draws, slice(offset + start, offset + start + count), block)

    def _add_moments(self, draws: slice, part: slice, moments: np.ndarray) -> None:
        """Merges means and variances, `[2, draws, elements]`."""
        moments = np.array(moments, "float64", order="C")
        self._merge(draws, part, *summaries.moments(moments[:1], moments[1]))

    def _add_logits(self, draws: slice, part: slice, logits: np.ndarray) -> None:
        """Merges `[classes, draws, elements]`."""
        if len(logits) == 2:
            gaps = np.subtract(logits[1], logits[0], dtype="float64")
            if max(gaps.max(), -gaps.min()) < _WIDEST_GAP:
                self._merge(draws, part, *summaries.of_two_classes(gaps))
                return
        logits = np.array(logits, "float64", order="C")
        new, noise = summaries.moments(*summaries.softmax(logits))
        self._merge(draws, part, new, noise)
        if new.mean.min() < 2 * _SMALLEST * self.draws:
            logits -= np.logaddexp.reduce(logits, 0)
            tiny = self._running("tiny", part, logits, -np.inf)
            np.logaddexp(tiny, np.logaddexp.reduce(logits, 1), out=tiny)

    def _merge(self, draws: slice, part: slice, new: Moments, noise: np.ndarray) -> None:
        """Joins `b` new draws to `a` earlier ones, without cancellation (Chan et al. 1979).

        For means that differ by `d`, the sums of squared deviations add, plus `d² a b / (a + b)`.
        """
        count = draws.stop - draws.start
        self._running("noise", part, noise)[...] += count * noise
        mean, spread = (self._running(name, part, new.mean) for name in ("mean", "spread"))
        shift, share = new.mean - mean, count / draws.stop
        spread += count * new.variance + shift**2 * (draws.start * share)
        mean += shift * share

    def finish(self, mask: np.ndarray | None = None) -> tuple[dict[str, np.ndarray], Any]:
        """The statistics, each `elements` or `elements + [classes]`, and the draws if kept.

        Any `mask` of the network's is kept among them.
        """
        sums, likelihood = self._sums, self._likelihood
        sums["noise"] /= self.draws
        sums["spread"] /= self.draws
        if likelihood.has_classes:
            logs = sums["log_mean"] = np.log(np.maximum(sums["mean"], _SMALLEST))
            if "tiny" in sums:
                exact = sums.pop("tiny") - math.log(self.draws)
                np.copyto(logs, exact, where=sums["mean"] < _SMALLEST)
            probs, share = Moments(sums["mean"], sums["spread"]), sums.pop("share", None)
            sums["entropy"], sums["noise"], sums["information"] = summaries.entropies(
                probs, logs, sums["noise"], self.draws if self._is_sample else 0, share
            )
            if share is not None:
                sums["spread"] = share * sums["mean"] * (1 - sums["mean"])
            if not likelihood.joins_channels:  # Of a yes or no, only the yes is reported.
                sums |= {name: sums[name][1:] for name in ("mean", "spread")}
        statistics = {name: self._laid_out(sums.pop(name)) for name in [*sums]}
        if self._groups is not None:
            statistics["error"] = self._groups.squared_error().astype(self._dtype)
        return statistics if mask is None else statistics | {"mask": mask}, self._params

    def _laid_out(self, values: np.ndarray) -> np.ndarray:
        classes = [len(values)] if len(values) > 1 else []
        return np.array(values.T, self._dtype, order="C").reshape(*self._elements, *classes)
