"""Keras's 3-D poolings as two planar ones, which give the same values.

Where several values of a window tie for its maximum, as on a background of zeros, the gradient of
TensorFlow's `MaxPool3D` may count each of them in full. TFLite has no 3-D pooling at all.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine import fusion
from bayesconv.ops.axes import shape_of

LAYERS = (keras.layers.MaxPooling3D, keras.layers.AveragePooling3D)


def planar_call(layer: Any) -> Callable[..., tf.Tensor]:
    """The layer's `call`, which pools each slice, and then across the slices."""
    ordinary, is_max = layer.call, isinstance(layer, keras.layers.MaxPooling3D)
    pool, padding = tf.nn.max_pool2d if is_max else tf.nn.avg_pool2d, layer.padding.upper()
    sizes, strides = layer.pool_size, layer.strides

    def call(inputs: tf.Tensor) -> tf.Tensor:
        if not (is_max or fusion.exporting.get()):
            return ordinary(inputs)
        is_first = layer.data_format == "channels_first"
        x = tf.transpose(inputs, [0, 2, 3, 4, 1]) if is_first else inputs
        examples, depth, *plane, channels = shape_of(x)
        x = tf.reshape(x, [examples * depth, *plane, channels])
        _, height, width, _ = shape_of(x := pool(x, sizes[1:], strides[1:], padding))
        x = tf.reshape(x, [examples, depth, height * width, channels])
        x = pool(x, [sizes[0], 1], [strides[0], 1], padding)
        x = tf.reshape(x, [examples, shape_of(x)[1], height, width, channels])
        return tf.transpose(x, [0, 4, 1, 2, 3]) if is_first else x

    return call
