"""Lets ops that take one batch axis take any number."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from bayesconv.ops.args import Padding
from bayesconv.ops.axes import product, shape_of
from bayesconv.ops.convolution import convolve
from bayesconv.ops.geometry import Window
from bayesconv.utils import checks
from bayesconv.utils.types import Ints, TensorLike


@tf.autograph.experimental.do_not_convert
def batchify_op(
    op: Callable[..., tf.Tensor], op_min_input_ndims: int, x: TensorLike, *args: Any
) -> tf.Tensor:
    """Folds the leading axes of `x` into one, calls `op(x, *args)` and unfolds the result.

    `op_min_input_ndims` counts the trailing axes that make one example: 3 for an image.
    """
    ndims = checks.integer(op_min_input_ndims, "op_min_input_ndims", 0)
    x = tf.convert_to_tensor(x)
    if x.shape.rank is None or x.shape.rank < ndims:
        raise ValueError(
            f"`x` must have at least op_min_input_ndims={ndims} axes. Received: x.shape={x.shape}"
        )
    cut, shape = x.shape.rank - ndims, shape_of(x)
    if cut == 1:
        return op(x, *args)
    y = op(tf.reshape(x, [product(shape[:cut]), *shape[cut:]]), *args)
    return tf.reshape(y, [*shape[:cut], *shape_of(y)[1:]])


def make_convolution_fn(
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    dilations: Ints = 1,
    *,
    validate_args: bool = False,
) -> Callable[[TensorLike, TensorLike], tf.Tensor]:
    """Returns `f(x, kernel)` for one kernel `F + [c / groups, c']` and `x` of any `N + D + [c]`."""
    window = Window.parse(rank, strides, padding, dilations)

    @tf.autograph.experimental.do_not_convert
    def convolution(x: TensorLike, kernel: TensorLike) -> tf.Tensor:
        shape = tf.convert_to_tensor(kernel).shape
        if shape.rank != window.rank + 2:
            raise ValueError(
                f"`kernel` must have rank + 2 = {window.rank + 2} axes; for a batch of kernels "
                f"use `convolution_batch`. Received: kernel.shape={shape}"
            )
        return convolve(x, kernel, window, "NHWBC")

    return convolution
