"""Reads and sets Keras's masks of padding, which only a layer may do."""

import functools
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from bayesconv.utils.types import Tensors

_last_read: ContextVar[tf.Tensor | None] = ContextVar("last_read", default=None)


class _Reader(keras.Layer):
    def call(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> None:
        _last_read.set(mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """None: the layer has no output to mask."""


class _Marker(keras.Layer):
    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return tf.identity(inputs[0])

    def compute_mask(self, inputs: list[tf.Tensor], previous_mask: Any) -> tf.Tensor:
        return inputs[1]


@functools.cache
def _layer(kind: type) -> keras.Layer:
    return kind(name=kind.__name__.lstrip("_"), dtype="float32", autocast=False)


def read(values: Tensors) -> Tensors:
    """The mask of each tensor, or None, in the structure of `values`."""

    def one(tensor: tf.Tensor) -> tf.Tensor | None:
        _layer(_Reader)(tensor)
        return _last_read.get()

    return keras.tree.map_structure(one, values)


def marked(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`values` under `mask`."""
    return values if mask is None else _layer(_Marker)([values, mask])


def applied(weights: Any, mask: Any) -> Any:
    """Sample weights, or None, times a mask, or None. Each may have the fewer axes."""
    if weights is None or mask is None:
        return mask if weights is None else weights
    both = [tf.cast(each, tf.float64) for each in (weights, mask)]
    rank = max(each.shape.rank for each in both)
    return tf.multiply(*(each[(..., *[None] * (rank - each.shape.rank))] for each in both))
