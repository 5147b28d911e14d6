"""Makes up inputs near the given ones.

Members agree on what they were trained on, so only other inputs show a student where they differ.
"""

from collections.abc import Sequence
from functools import partial

import keras
import numpy as np

from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views.view import IDENTITY, View
from bayesconv.utils import data
from bayesconv.utils.types import Arrays

# So many inputs share a view, and the axis along which they are spliced.
_BLOCK = 32
# The chance of each change. An input gets each on its own, and so sometimes none.
_VIEWED, _SPLICED, _MIXED, _NOISY = 0.6, 0.25, 0.4, 0.4
# The most noise, as a share of a channel's standard deviation.
_MOST_NOISE = 0.7
# The chance that an input is moved far from the data, and the most deviations by which it is.
_FAR, _FARTHEST = 0.15, 64


class Inventor:
    """Changes examples by views, splices, mixtures and noise, within each channel's range.

    Args:
        x: The examples.
        views: Those that suit them.
        axis: That of their channels.
        is_discrete: The values are tokens or text, which can only be spliced.
        goes_far: Some inputs leave that range, as those of a regression may.
    """

    def __init__(
        self, x: Arrays, views: Sequence[View], axis: int, is_discrete: bool, goes_far: bool
    ) -> None:
        self._far_share = _FAR * goes_far
        self._x, self._views = x, [*views] or [IDENTITY]
        self._axis, self._is_discrete = axis, is_discrete
        self._shapes, self._size = Shapes(x, axis), data.count(x)
        sample = data.take(x, slice(None, None, -(-self._size // 1000)))
        self._ranges = [None if is_discrete else self._range(a) for a in keras.tree.flatten(sample)]

    def _range(self, a: np.ndarray) -> list[np.ndarray]:
        others = tuple(i for i in range(a.ndim) if i == 0 or i != self._axis % a.ndim)
        return [f(a, others, keepdims=True).astype(float) for f in (np.min, np.max, np.std)]

    def _some(self, random: np.random.Generator) -> Arrays:
        x = data.take(self._x, random.integers(self._size, size=_BLOCK))
        # Each choice of a view adds to the last, so that shifts, zooms and flips combine.
        while not self._is_discrete and random.random() < _VIEWED:
            view = self._views[random.integers(len(self._views))]
            apply = partial(view.applied, first=self._shapes.first)
            x = self._shapes.map(apply, data.to_tensors(x))
        return data.to_numpy(x)

    def _block(self, random: np.random.Generator) -> Arrays:
        x, others = self._some(random), self._some(random)
        is_spliced, is_mixed, is_noisy = random.random([3, _BLOCK]) < [
            [_SPLICED],
            [_MIXED],
            [_NOISY],
        ]
        mixing, noise, start, length = random.random([4, _BLOCK])
        distance = (random.random(_BLOCK) < self._far_share) * _FARTHEST ** random.random(_BLOCK)

        def changed(a: np.ndarray, b: np.ndarray, ranges: list[np.ndarray] | None) -> np.ndarray:
            def each(values: np.ndarray) -> np.ndarray:
                return values.reshape(-1, *[1] * (a.ndim - 1))

            axis = self._shapes.first + random.integers(a.ndim - 2) if a.ndim > 2 else a.ndim - 1
            places = (
                np.arange(a.shape[axis]).reshape(-1, *[1] * (a.ndim - axis - 1)) / a.shape[axis]
            )
            a = np.where(each(is_spliced) & ((places + each(start)) % 1 < each(length) / 2), b, a)
            if ranges is None:
                return a
            (low, high, deviation), dtype = ranges, "float64" if a.dtype == "float64" else "float32"
            a = a + each(is_mixed * mixing / 2) * (b.astype(float) - a)
            a += each(is_noisy * noise * _MOST_NOISE) * deviation * random.standard_normal(a.shape)
            # A random number of the channels move, each by one amount at all its positions.
            shape = (len(a), *deviation.shape[1:])
            moves = random.standard_normal(shape) * (random.random(shape) < each(mixing**0.5))
            return (np.clip(a, low, high) + each(distance) * deviation * moves).astype(dtype)

        leaves = map(changed, keras.tree.flatten(x), keras.tree.flatten(others), self._ranges)
        return keras.tree.pack_sequence_as(x, list(leaves))

    def __call__(self, count: int, random: np.random.Generator) -> Arrays:
        """Makes `count` new inputs, or a few more."""
        return data.concatenate([self._block(random) for _ in data.spans(count, _BLOCK)])
