"""Prevents two fusions of ops that would give wrong results.

oneDNN fuses a convolution with a residual addition. That kernel keeps its state between calls, so
two calls at once give wrong values or crash. In this process a lock keeps calls apart. An exported
graph has no lock, so it must not be fused.

TFLite's converter folds a change of units into the layer next to it, which in 8 bits would then
round raw values of unlike sizes to one scale.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bayesconv.layers.scaling import FromRawUnits, ToRawUnits
from bayesconv.utils.types import Arrays

T = TypeVar("T")

UNIT_LAYERS = (FromRawUnits, ToRawUnits, keras.layers.Normalization, keras.layers.Rescaling)

# True while a graph is being made that will run without our lock.
exporting: ContextVar[bool] = ContextVar("exporting", default=False)


def locked(function: Callable[..., T]) -> Callable[..., T]:
    """A graph whose calls are kept apart on each device, since each has its own kernels."""
    locks: dict[str, threading.Lock] = {}

    def call(x: Arrays, *others: Any) -> T:
        x = keras.tree.map_structure(tf.convert_to_tensor, x)
        # A new tensor has the full name of the device in scope, however `tf.device` spelled it.
        with locks.setdefault(tf.constant(0.0).device, threading.Lock()):
            return function(x, *others)

    return call


def guarded(function: Callable[[], T]) -> T:
    """`function()`, with the same values. In an export, none of its additions can be fused.

    Only a tensor with a single reader is fused away. So each operand of a sum of feature maps, of
    rank 4 or more, gets a second reader, which makes a zero that is added to the outputs.
    """
    if not exporting.get():
        return function()
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())
    outputs = function()
    sums = (op for op in graph.get_operations()[before:] if op.type in ("Add", "AddV2", "AddN"))
    of_maps = (op for op in sums if all((t.shape.rank or 0) >= 4 for t in op.inputs))
    operands = [tensor for op in of_maps for tensor in op.inputs if tensor.dtype.is_floating]
    if not operands:
        return outputs
    firsts = [tf.cast(tf.reshape(tensor, [-1])[:1], tf.float32) for tensor in operands]
    # They are not concatenated: in 8 bits, TFLite would give all the operands the range of one.
    zero = sum(tf.reduce_sum(tf.minimum(tf.abs(first), 0)) for first in firsts)

    def tied(output: tf.Tensor) -> tf.Tensor:
        floating = output is not None and output.dtype.is_floating
        return output - tf.cast(zero, output.dtype) if floating else output

    return keras.tree.map_structure(tied, outputs)


def fenced(call: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """A layer's `call`, in an export between two maxima, which clip nothing but stop a fold."""

    def fence(x: tf.Tensor) -> tf.Tensor:
        is_needed = exporting.get() and x.dtype == tf.float32
        return tf.maximum(x, x.dtype.min / 2) if is_needed else x

    return lambda inputs: fence(call(fence(inputs)))
