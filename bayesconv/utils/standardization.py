"""Measures the centre, the size and the usual range of each channel of some examples."""

from typing import Any, NamedTuple

import numpy as np

from bayesconv.utils import data

# At this ratio of the mean to the deviation, float32 (1e-7) resolves 0.001 of a deviation.
_FLOAT32_REACH = 1e4
# The square of a deviation beyond these would leave the range of float32.
_FLOAT32_DEVIATIONS = (1e-12, 1e12)
# Values that differ by no more units in their last place than this are one value, rounded.
_ROUNDING_UNITS = 8
# This share of the examples, at either end, lies outside a channel's bulk.
_TAIL = 0.05
# How many numbers are measured at once: 32 MiB in float64.
_NUMBERS = 2**22
# Of more numbers than this, half as many give the mean and the deviation.
_MOST_MEASURED = 2**26


def _by_channel(a: np.ndarray, axis: int | None) -> np.ndarray:
    """`[n, positions, channels]`. Without an axis, all the values are of one channel."""
    a = a[..., None] if axis is None else np.moveaxis(a, axis, -1)
    return a.reshape(len(a), -1, a.shape[-1])


def _pieces(values: np.ndarray) -> list[slice]:
    """A float64 copy of all the values may not fit the memory."""
    spans = data.spans(len(values), max(_NUMBERS // values[0].size, 1))
    return [slice(start, start + count) for start, count in spans]


def _ends(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest over the positions. NumPy is slow at that across few channels."""
    rows = np.ascontiguousarray(values.swapaxes(1, 2))
    return rows.min(2), rows.max(2)


class ChannelStatistics(NamedTuple):
    """The mean and the standard deviation of each channel on `axis`, or of all the values."""

    mean: np.ndarray
    deviation: np.ndarray
    axis: int

    @classmethod
    def of(
        cls, values: np.ndarray, weights: np.ndarray, axis: int | None, limits: Any = None
    ) -> "ChannelStatistics":
        """Any `limits` are a low and a high end for each channel, to which the values are cut."""
        weights = np.broadcast_to(weights, values.shape)

        def average(power: int, centre: Any) -> np.ndarray:
            total, weight = 0, np.finfo(float).tiny
            for rows in _pieces(values):
                part, shares = (_by_channel(a[rows], axis) for a in (values, weights))
                part = part.astype(float) if limits is None else np.clip(part, *limits, dtype=float)
                total += np.einsum("npc,npc->c", (part - centre) ** power, shares)
                weight += shares.sum((0, 1), float)
            return np.asarray(total / weight)

        deviation = np.sqrt(average(2, mean := average(1, 0)))
        # A constant deviates only by the rounding of its mean, a multiple of float64's 2e-16.
        return cls(mean, np.where(deviation > 1e-13 * np.abs(mean), deviation, 0), axis or -1)

    @property
    def dtype(self) -> str:
        """The narrowest type that keeps the differences between the values."""
        mean, deviation = (a[self.deviation > 0] for a in (self.mean, self.deviation))
        is_far = np.abs(mean) > _FLOAT32_REACH * deviation
        is_extreme = deviation != np.clip(deviation, *_FLOAT32_DEVIATIONS)
        return "float64" if (is_far | is_extreme).any() else "float32"


def _fence(highest: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """For each channel, the limit over which its values are wild; infinite where none is.

    Values are wild if the gap under them is wider than the whole range below that gap. The limit
    lies one such range above the tame values.

    Args:
        highest: `[examples, channels]`: the largest of the bulk and all larger ones, sorted.
        bottom: The lower end of the bulk.
    """
    # The gap over a value v is wider than the range under it if next - v > v - bottom.
    fences = 2 * highest[:-1] - bottom
    return np.where(highest[1:] > fences, fences, np.inf).min(0, initial=np.inf)


class Standardization(NamedTuple):
    """How to take the channels of one input to a mean of 0 and a size of 1.

    Attributes:
        moments: Their shifts and scales. A scale of zero marks a constant channel.
        low: The value to which smaller ones are raised; minus infinity for most channels.
        high: Likewise for larger ones.
        is_wild: Which examples hold a value that is far from all the others.
    """

    moments: ChannelStatistics
    low: np.ndarray
    high: np.ndarray
    is_wild: np.ndarray

    @classmethod
    def of(
        cls, values: np.ndarray, counts: np.ndarray, axis: int | None, targets: np.ndarray | None
    ) -> "Standardization":
        """Ordinary channels get their mean and deviation. Two kinds are cut to a range first.

        A wild value would squeeze all the others into one. It is cut, unless its example's target
        is the most extreme too, which shows that it is meant.

        A nearly constant channel says nothing of how large its values may be: a pixel that was 0
        or 1 may yet be 255. It is cut to the range that was seen, and scaled by that.

        Args:
            values: The examples.
            counts: Which of them to measure.
            axis: That of the channels; None if all the values are of one.
            targets: For a regression, one number for each example.
        """
        by_piece = (_by_channel(values[rows], axis) for rows in _pieces(values))
        lows, highs = data.concatenate(list(map(_ends, by_piece)))
        tail = int(_TAIL * counts.sum()) + 1
        lowest = np.sort(lows[counts], 0)[: tail + 1].astype(float)
        highest = np.sort(highs[counts], 0)[-tail - 1 :].astype(float)
        least, bottom, top, most = lowest[0], lowest[-1], highest[0], highest[-1]

        rounding = _ROUNDING_UNITS * np.finfo("float32").eps * np.abs(most)
        is_faint = most - least <= rounding
        is_sparse = (top <= bottom) & (len(top) > 1)
        is_ordinary = (top > bottom) & ~is_faint
        high = np.where(is_ordinary, _fence(highest, bottom), np.inf)
        low = np.where(is_ordinary, -_fence(-lowest[::-1], -top), -np.inf)
        is_cut = ((lows < low) | (highs > high)) & counts[:, None]
        if targets is not None and (tame := targets[counts & ~is_cut.any(1)]).size:
            is_usual = (tame.min() <= targets) & (targets <= tame.max())
            is_meant = ~is_cut[is_usual].any(0)
            low[is_meant], high[is_meant], is_cut[:, is_meant] = -np.inf, np.inf, False
        is_held = is_sparse | is_faint
        low[is_held], high[is_held] = least[is_held], most[is_held]

        weights = counts.reshape(-1, *[1] * (values.ndim - 1))
        if values.size > _MOST_MEASURED:
            count = min(_MOST_MEASURED // (2 * values[0].size) + 1, counts.sum())
            rows = np.sort(np.random.default_rng(0).choice(np.flatnonzero(counts), count, False))
            values, weights = values[rows], weights[rows]
        statistics = ChannelStatistics.of(values, weights, axis, (low, high))
        # A quarter of its range keeps a sparse channel within the size of ordinary values.
        deviation = np.maximum(statistics.deviation, is_sparse * (most - least) / 4)
        is_float32 = (least.astype("float32") == least) & (most.astype("float32") == most)
        deviation[is_faint & is_float32 & (values.dtype.kind == "f")] = 0
        low[deviation == 0], high[deviation == 0] = -np.inf, np.inf
        return cls(statistics._replace(deviation=deviation), low, high, is_cut.any(1))
