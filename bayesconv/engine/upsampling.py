"""Keras's upsampling layers in the compiled kernel, or as gathers, which TFLite has at any size.

Keras repeats values in a way that hides the number of channels from the converter wherever a size
is left open. The next convolution would then need the Flex delegate. Keras's gradient is quicker.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import fusion
from bayesconv.ops import blocks, execution
from bayesconv.weights.current_pass import current_pass

LAYERS = (keras.layers.UpSampling1D, keras.layers.UpSampling2D, keras.layers.UpSampling3D)


def _repeated(x: tf.Tensor, count: int, axis: int) -> tf.Tensor:
    size = x.shape[axis] or tf.shape(x)[axis]
    return tf.gather(x, tf.range(size * count) // count, axis=axis)


def gathering_call(layer: Any) -> Callable[..., tf.Tensor]:
    """The layer's `call`, which in a prediction or an export gathers what it would repeat."""
    ordinary = layer.call

    def call(inputs: tf.Tensor) -> tf.Tensor:
        current = current_pass.get()
        predicts = (
            execution.may_use_kernel() and current is not None and not current.needs_gradients
        )
        is_nearest = getattr(layer, "interpolation", "nearest") == "nearest"
        first = 2 if getattr(layer, "data_format", None) == "channels_first" else 1
        window = np.ravel(layer.size).tolist()
        if is_nearest and first == 1 and current is not None and blocks.serve(inputs, window):
            return blocks.repeated(inputs, window)
        if not (is_nearest and (predicts or fusion.exporting.get())):
            return ordinary(inputs)
        # The last axis has the shortest pieces, so it comes while there are fewest.
        for axis, count in reversed([*enumerate(window, first)]):
            inputs = _repeated(inputs, count, axis)
        return inputs

    return call
