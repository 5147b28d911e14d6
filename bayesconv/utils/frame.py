"""Brings examples of any size to the one size on which a predictor was trained."""

import dataclasses
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesconv.utils import arrays, checks


def _sizes(x: tf.Tensor) -> list[Any]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _along(values: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """`[n, size]`, laid out to broadcast against an array whose `axis` has that size."""
    examples, size = _sizes(values)
    return tf.reshape(values, [examples, *[1] * (axis - 1), size, *[1] * (rank - axis - 1)])


def _extent(x: tf.Tensor, axis: int) -> tf.Tensor:
    """`[n, 1]`: each example's size along an axis, without the zeros at its far end."""
    others = [other for other in range(1, x.shape.rank) if other != axis]
    is_used = tf.sign(tf.reduce_max(tf.abs(x), others))
    sizes = tf.cast(tf.range(_sizes(x)[axis]) + 1, x.dtype)
    return tf.maximum(tf.reduce_max(is_used * sizes, 1, keepdims=True), 1)


def _shrunk(x: tf.Tensor, axis: int, extent: tf.Tensor, size: int) -> tf.Tensor:
    """The first `size` positions; or where the `extent` is longer, all of it, interpolated."""
    examples, length, *rest = _sizes(x := tf.experimental.numpy.swapaxes(x, 1, axis))
    places = (tf.range(size, dtype=x.dtype) + 0.5) * tf.maximum(extent / size, 1) - 0.5
    # ONNX cannot gather for each example apart, so all their positions stand in one list.
    rows, first = tf.reshape(x, [-1, *rest]), length * tf.expand_dims(tf.range(examples), 1)
    below = tf.cast(places, tf.int32)
    low, high = (tf.gather(rows, first + tf.minimum(below + n, length - 1)) for n in (0, 1))
    share = _along(places - tf.cast(below, x.dtype), 1, x.shape.rank)
    return tf.experimental.numpy.swapaxes(low + share * (high - low), 1, axis)


@dataclasses.dataclass(frozen=True)
class Frame:
    """Zeros at an example's far ends count as padding, so no amount of them changes its answer.

    Attributes:
        size: The spatial size. A smaller example is padded to it.
        fill: For each channel, the value of that padding: the mean of the training data.
        channels_first: Whether the channels come before the positions.
        has_masks: The answers have positions, so a larger example keeps its size. Else it shrinks.
        standardizes: Each example is first given a mean of 0 and a deviation of 1.
        is_patch: Training saw patches of this size. Larger examples run in tiles, and no zeros
            count as padding.
    """

    size: tuple[int, ...]
    fill: tuple[float, ...]
    channels_first: bool = False
    has_masks: bool = False
    standardizes: bool = False
    is_patch: bool = False

    @classmethod
    def from_config(cls, size: list[int], fill: list[float], **others: bool) -> Self:
        return cls(tuple(size), tuple(fill), **others)

    def axes(self) -> slice:
        """The spatial axes of a batch."""
        return slice(1 + self.channels_first, 1 + self.channels_first + len(self.size))

    def shape(self, given: Any) -> list[Any]:
        """That which a batch of the `given` shape has in the frame."""
        shape, rank = list(given), len(self.size)
        channels = [*shape[1 : self.axes().start], *shape[self.axes().stop :]] or [1]
        if len(shape) <= rank + self.channels_first or channels != [len(self.fill)]:
            rule = f"hold examples with {rank} spatial axes and {len(self.fill)} channels"
            raise checks.refuse("x", rule, f"examples of the shape {tuple(shape[1:])}")
        pairs = zip(shape[self.axes()], self.size, strict=True)
        shape[self.axes()] = [own and max(own, n) if self.has_masks else n for own, n in pairs]
        return shape

    def __call__(self, x: Any) -> tf.Tensor:
        """A batch in the frame, as floats. It is differentiable, and runs in a graph too."""
        x = arrays.widen(tf.convert_to_tensor(x))
        shape, rank = self.shape(x.shape), len(self.size)
        if self.channels_first:
            y = self._of_channels_last(tf.transpose(x, [0, *range(2, rank + 2), 1]))
            y = tf.transpose(y, [0, rank + 1, *range(1, rank + 1)])
        elif x.shape.rank > rank + 1:
            y = self._of_channels_last(x)
        else:
            y = tf.squeeze(self._of_channels_last(tf.expand_dims(x, -1)), -1)
        y.set_shape(shape)
        return y

    def _of_channels_last(self, x: tf.Tensor) -> tf.Tensor:
        axes, inside = list(range(1, len(self.size) + 1)), tf.ones([], x.dtype)
        whole = [tf.cast(size, x.dtype) * tf.ones([1, 1], x.dtype) for size in _sizes(x)[1:-1]]
        extents = whole if self.is_patch else [tf.stop_gradient(_extent(x, a)) for a in axes]
        for axis, size, extent in zip(axes, self.size, extents, strict=True):
            (added := _sizes(x))[axis] = tf.maximum(size - _sizes(x)[axis], 0)
            x = tf.concat([x, tf.zeros(added, x.dtype)], axis)
            places = tf.cast(tf.range(_sizes(x)[axis]), x.dtype)
            inside *= _along(tf.cast(places < extent, x.dtype), axis, x.shape.rank)
        if self.standardizes:
            share = inside / tf.reduce_sum(inside, axes, keepdims=True)
            x -= tf.reduce_sum(share * x, axes, keepdims=True)
            x *= tf.math.rsqrt(tf.reduce_sum(share * x * x, axes, keepdims=True) + 1e-30)
        x = inside * x + (1 - inside) * np.array(self.fill)
        for axis, size, extent in (
            () if self.has_masks else zip(axes, self.size, extents, strict=True)
        ):
            x = _shrunk(x, axis, extent, size)
        return x

    def part(self, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Of a batch in the frame, which may be larger, a random part of just the frame's size."""
        starts = random.integers(np.subtract(x.shape[self.axes()], self.size) + 1)
        return x[*[slice(None)] * self.axes().start, *map(slice, starts, starts + self.size)]

    def cropped(self, y: Any, x: Any) -> tf.Tensor:
        """Outputs `[draws, n, ...]` at the positions of the inputs `x` alone."""
        if not self.has_masks:
            return y
        sizes = (_sizes(x) if tf.is_tensor(x) else x.shape)[self.axes()]
        (shape := _sizes(y := tf.convert_to_tensor(y)))[2 : 2 + len(sizes)] = sizes
        return tf.slice(y, [0] * len(shape), shape)
