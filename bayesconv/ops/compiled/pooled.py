"""Moves the gradients of a bias and a ReLU behind the maximum pooling that follows them.

Both commute with a maximum, so there they give the same result from a fraction of the numbers.
A layer cannot know what reads its outputs, but in a graph its gradient can see that.
"""

from typing import NamedTuple

import tensorflow as tf

from bayesconv.ops.axes import shape_of

_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Identity")


def _before_reshapes(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _RESHAPES:
        tensor = tensor.op.inputs[0]
    return tensor


class Pooling(NamedTuple):
    """The op that is a pooling's gradient, the pooling's outputs, and the gradient by those."""

    op: tf.Operation
    outputs: tf.Tensor
    upstream: tf.Tensor

    @classmethod
    def after(cls, outputs: tf.Tensor, upstream: tf.Tensor, leading: int) -> "Pooling | None":
        """The pooling from which alone `outputs` have this gradient, if there is one.

        It must keep the channels apart, and the examples, which have so many `leading` axes.
        """
        if tf.executing_eagerly() or (op := _before_reshapes(upstream).op).type not in _GRADIENTS:
            return None
        inputs, pooled, gradient = op.inputs
        sizes = [
            [n for n in each if n != 1] for each in (inputs.shape[1:], upstream.shape[leading:])
        ]
        is_last = op.get_attr("data_format").endswith(b"C")
        keeps_channels = is_last and inputs.shape[-1] == pooled.shape[-1] == upstream.shape[-1]
        keeps_examples = (
            op.get_attr("ksize")[0] == 1 and sizes[0] == sizes[1] and None not in sizes[0]
        )
        is_plain = op.get_attr("padding") != b"EXPLICIT" and keeps_channels and keeps_examples
        return (
            cls(op, pooled, gradient) if is_plain and _before_reshapes(inputs) is outputs else None
        )

    def spread(self, gradient: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Another gradient by the outputs as one by the inputs, in the shape of `like`."""
        inputs, outputs, _ = self.op.inputs
        names = ("ksize", "strides", "padding", "data_format")
        window = {name: self.op.get_attr(name) for name in names}
        found = getattr(tf.raw_ops, self.op.type)(
            orig_input=inputs, orig_output=outputs, grad=gradient, **window
        )
        return tf.reshape(found, shape_of(like))
