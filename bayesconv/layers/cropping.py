"""The layer by which a U-Net takes inputs of any size."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from bayesconv.ops.axes import shape_of
from bayesconv.utils import config

Shape = Sequence[int | None]


@config.register
class CropToMatch(keras.layers.Layer):
    """Cuts the far ends off its first input, to the spatial sizes of its second. Channels last."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        x, like = inputs
        cropped = tf.slice(x, [0] * x.shape.rank, [-1, *shape_of(like)[1:-1], -1])
        # Not `tf.ensure_shape`, which TFLite lacks.
        cropped.set_shape(self.compute_output_shape([x.shape, like.shape]))
        return cropped

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        own, like = input_shape
        return (own[0], *like[1:-1], own[-1])
