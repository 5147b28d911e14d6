"""Makes up inputs near the given ones.

Members agree on what they were trained on, so only other inputs show a student where they differ.
"""

from functools import partial

import keras
import numpy as np

from bayesconv.inference import input_views
from bayesconv.predictors.predictor import Predictor
from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views import viewed
from bayesconv.predictors.views.view import IDENTITY
from bayesconv.utils import data
from bayesconv.utils.types import Arrays

# So many inputs share a view, and the axis along which they are spliced: a view is one op for all.
_BLOCK = 32
# The chance of each change. An input gets each on its own, and so sometimes none.
_VIEWED, _SPLICED, _MIXED, _NOISY = 0.6, 0.25, 0.4, 0.4
# The most noise, as a share of a channel's standard deviation.
_MOST_NOISE = 0.7
# The chance that a regression's input is moved far from the data, and the most deviations by which
# it is. Without such inputs, a student's `epistemic` can grow without bound there.
_FAR, _FARTHEST = 0.15, 64


def _ranges(a: np.ndarray, axis: int) -> list[np.ndarray]:
    """Each channel's least value, largest value and deviation, from at most 1,000 examples."""
    a = a[:: -(-len(a) // 1000)]
    others = tuple(i for i in range(a.ndim) if i == 0 or i != axis % a.ndim)
    return [f(a, others, keepdims=True).astype(float) for f in (np.min, np.max, np.std)]


def invented(teacher: Predictor, given: Arrays, count: int, random: np.random.Generator) -> Arrays:
    """`count` new inputs, or a few more: views, splices, mixtures and noisy copies of the given.

    They stay within each channel's range, but for some of a regression's. Tokens are only spliced.
    """
    net, outputs = teacher._runner.program.net, teacher._runner.trace(given).outputs
    channel_axis, is_discrete = viewed.channel_axis(net), input_views.takes_tokens(net)
    views = [view for group in input_views.suited(net, given, outputs) for view in group]
    views, shapes = views or [IDENTITY], Shapes(given, channel_axis)
    far_share = _FAR * (not any(one.has_classes for one in teacher._outputs.likelihoods))
    by_leaf = [None if is_discrete else _ranges(a, channel_axis) for a in keras.tree.flatten(given)]

    def some() -> Arrays:
        x = data.take(given, random.integers(data.count(given), size=_BLOCK))
        # Each choice of a view adds to the last, so that shifts, zooms and flips combine.
        while not is_discrete and random.random() < _VIEWED:
            view = views[random.integers(len(views))]
            x = shapes.map(partial(view.applied, first=shapes.first), data.to_tensors(x))
        return data.to_numpy(x)

    def block() -> Arrays:
        x, others = some(), some()
        is_spliced, is_mixed, is_noisy = (
            random.random(_BLOCK) < p for p in (_SPLICED, _MIXED, _NOISY)
        )
        mixing, noise, start, length = random.random([4, _BLOCK])
        distance = (random.random(_BLOCK) < far_share) * _FARTHEST ** random.random(_BLOCK)

        def changed(a: np.ndarray, b: np.ndarray, ranges: list[np.ndarray] | None) -> np.ndarray:
            def each(values: np.ndarray) -> np.ndarray:
                return values.reshape(-1, *[1] * (a.ndim - 1))

            axis = shapes.first + random.integers(a.ndim - 2) if a.ndim > 2 else a.ndim - 1
            size = a.shape[axis]
            places = np.arange(size).reshape(-1, *[1] * (a.ndim - axis - 1)) / size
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

        leaves = map(changed, keras.tree.flatten(x), keras.tree.flatten(others), by_leaf)
        return keras.tree.pack_sequence_as(x, list(leaves))

    return data.concatenate([block() for _ in data.spans(count, _BLOCK)])
