"""The compiled op that draws normal numbers, and its gradient."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.ops import support
from bayesconv.ops.axes import Size
from bayesconv.ops.compiled import graphs, library


def is_usable(like: tf.Tensor) -> bool:
    """Whether the op may run here and now, beside the tensor `like`."""
    return (
        graphs.is_private() and library.kernel_status().in_use and support.device_of(like) == "CPU"
    )


def draw(
    seed: tf.Tensor,
    stream: Any,
    shape: Sequence[Size] | tf.Tensor,
    mean: tf.Tensor | None = None,
    scale: tf.Tensor | None = None,
) -> tf.Tensor:
    """`mean + scale * noise` in float32, with no temporary. In a graph its shape is unknown.

    Args:
        seed: An int64 scalar.
        stream: Two int64 scalars: the salt of the seed, and the number of the first draw.
        shape: `[count] + shape of a draw`.
        mean: Of `shape`, with or without the count.
        scale: Likewise.
    """
    operands = (library.nothing() if each is None else each for each in (mean, scale))
    return library.loaded().ops.bayesconv_normal(
        seed, stream, shape, *operands, **library.resources()
    )


@tf.RegisterGradient("BayesconvNormal")
def _gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    """Making the noise again costs less than keeping it."""
    seed, stream, shape, mean, scale = op.inputs

    def summed(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        is_shared = like.shape.rank < values.shape.rank
        return tf.reduce_sum(values, 0) if is_shared else values

    if mean.shape == [0]:
        return [None] * 5
    upstream = tf.convert_to_tensor(upstream)
    noise = tf.ensure_shape(draw(seed, stream, shape), upstream.shape)
    return [None, None, None, summed(upstream, mean), summed(upstream * noise, scale)]
