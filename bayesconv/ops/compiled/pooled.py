"""Moves the gradients of a bias and a ReLU behind the maximum pooling that follows them.

Both commute with a maximum, so there they give the same result from a fraction of the numbers.
A layer cannot know what reads its outputs, but in a graph its gradient can see that. Volumes are
left out, since their pooling's gradient can count each of several equal maxima.
"""

from typing import NamedTuple

import tensorflow as tf

from bayesconv.ops.axes import shape_of

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Identity")


def _before_reshapes(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _RESHAPES:
        tensor = tensor.op.inputs[0]
    return tensor


def _long_sizes(shape: tf.TensorShape) -> list[int | None]:
    return [size for size in shape if size != 1]


class Pooling(NamedTuple):
    """The op that is a pooling's gradient, and its three inputs."""

    op: tf.Operation
    inputs: tf.Tensor
    outputs: tf.Tensor
    upstream: tf.Tensor

    @classmethod
    def after(cls, y: tf.Tensor, gradient: tf.Tensor, leading: int) -> "Pooling | None":
        """The pooling from which alone `y` has this gradient, if there is one.

        The pooling must keep apart the channels, and the examples on the first `leading` axes.
        """
        if tf.executing_eagerly() or (op := _before_reshapes(gradient).op).type != "MaxPoolGrad":
            return None
        pooling, window = cls(op, *op.inputs), op.get_attr("ksize")
        sizes = _long_sizes(pooling.inputs.shape[1:])
        conditions = (
            _before_reshapes(pooling.inputs) is y,
            op.get_attr("data_format") == b"NHWC" and window[0] == window[-1] == 1,
            pooling.inputs.shape[-1] == gradient.shape[-1],
            None not in sizes and sizes == _long_sizes(gradient.shape[leading:]),
        )
        return pooling if all(conditions) else None

    def spread(self, upstream: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Another gradient by the outputs as one by the inputs, in the shape of `like`."""
        names = ("ksize", "strides", "padding", "explicit_paddings")
        window = {name: self.op.get_attr(name) for name in names}
        gradient = tf.raw_ops.MaxPoolGrad(
            orig_input=self.inputs, orig_output=self.outputs, grad=upstream, **window
        )
        return tf.reshape(gradient, shape_of(like))
