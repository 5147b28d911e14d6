"""One transformation of the inputs that should leave the answer alone, and the way back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.ops.axes import shape_of
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Tensors

Function = Callable[[Tensors], Tensors]


def _nearest(a: tf.Tensor, axis: int, places: tf.Tensor) -> tf.Tensor:
    """The values at integer `places`, with the edge values repeated beyond the ends."""
    return tf.gather(a, tf.clip_by_value(places, 0, shape_of(a)[axis] - 1), axis=axis)


def _shifted(a: tf.Tensor, axis: int, offset: int) -> tf.Tensor:
    return _nearest(a, axis, tf.range(shape_of(a)[axis]) - offset) if offset else a


def _zoomed(a: tf.Tensor, axis: int, zoom: float) -> tf.Tensor:
    """About the middle, by linear interpolation."""
    size = shape_of(a)[axis]
    middle = tf.cast(size - 1, tf.float32) / 2
    places = middle + (tf.cast(tf.range(size), tf.float32) - middle) / zoom
    below = tf.floor(places)
    share = tf.reshape(tf.cast(places - below, a.dtype), [-1] + [1] * (a.shape.rank - axis - 1))
    low, high = (_nearest(a, axis, tf.cast(below, tf.int32) + step) for step in (0, 1))
    return low + share * (high - low)


def _transposed(a: tf.Tensor, first: int, order: Any) -> tf.Tensor:
    axes = list(range(a.shape.rank))
    axes[first : first + len(order)] = (first + int(axis) for axis in order)
    return a if axes == sorted(axes) else tf.transpose(a, axes)


class View(NamedTuple):
    """A transformation of the input. Its fields apply in order, and spatial axes count from 0.

    Attributes:
        order: A permutation of the spatial axes.
        flips: The axes to reverse.
        shift: By how many positions each axis moves on.
        zoom: A factor on all the distances. Outputs are not mapped back from it.
        gain: A factor on the values.
        function: The user's own, of a batch of inputs.
        inverse: Takes a batch of per-position outputs back, with zeros where it has none.
    """

    name: str = "identity"
    order: tuple[int, ...] = ()
    flips: tuple[int, ...] = ()
    shift: tuple[int, ...] = ()
    zoom: float = 1.0
    gain: float = 1.0
    function: Function | None = None
    inverse: Function | None = None

    @property
    def may_hide(self) -> bool:
        """Whether the network may not get to see some positions of the input."""
        return any(self.shift) or self.inverse is not None

    def applied(self, a: tf.Tensor, first: int) -> tf.Tensor:
        """The view of one input, whose spatial axes begin at `first`."""
        a = _transposed(a, first, self.order)
        for axis in self.flips:
            a = tf.reverse(a, [first + axis])
        for axis, offset in enumerate(self.shift, first):
            a = _shifted(a, axis, offset)
        for axis in range(first, first + a.shape.rank - 2) if self.zoom != 1 else ():
            a = _zoomed(widen(a), axis, self.zoom)
        return a if self.gain == 1 else self.gain * widen(a)

    def undone(self, y: tf.Tensor, first: int) -> tf.Tensor:
        """A batch of per-position outputs, each where its position was. Unseen ones get zeros."""
        if self.inverse is not None:
            return tf.convert_to_tensor(self.inverse(y))
        for axis, offset in enumerate(self.shift, first):
            if offset:
                places = tf.range(size := shape_of(y)[axis]) + offset
                is_seen = tf.cast((places >= 0) & (places < size), y.dtype)
                y = _shifted(y, axis, -offset) * tf.reshape(
                    is_seen, [-1] + [1] * (y.shape.rank - axis - 1)
                )
        for axis in self.flips:
            y = tf.reverse(y, [first + axis])
        return _transposed(y, first, np.argsort(self.order))

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self._asdict())

    @classmethod
    def from_config(cls, config: dict[str, Any], **options: Any) -> "View":
        """The options are those of Keras's `deserialize_keras_object`."""
        return cls(**keras.saving.deserialize_keras_object(config, **options))


IDENTITY = View()
