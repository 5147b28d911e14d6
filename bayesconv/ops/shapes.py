"""The shapes of a convolution's output and gradients, without running it."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from bayesconv.ops.args import Padding
from bayesconv.ops.geometry import LAYOUTS, PLAIN, Slide, SpatialDimension, Window
from bayesconv.ops.operands import Operands, as_sizes
from bayesconv.utils import checks
from bayesconv.utils.types import Ints, Shape


class BackpropDimensions(NamedTuple):
    """What `conv_backprop_dimensions` returns. `batch_size` is the product of `N`."""

    batch_size: int | None
    in_depth: int | None
    out_depth: int | None
    spatial_dims: tuple[SpatialDimension, ...]


def _operands(input_shape: Shape, kernel_shape: Shape, data_format: str, *window: Any) -> Operands:
    checks.one_of(data_format, "data_format", LAYOUTS + PLAIN)
    rank, strides, padding, dilations = window
    return Operands(
        as_sizes(input_shape, "input_shape"),
        as_sizes(kernel_shape, "kernel_shape"),
        Window.parse(rank, strides, padding, dilations, data_format),
        data_format,
        ("input_shape", "kernel_shape"),
    )


def conv_output_shape(
    input_shape: Shape,
    kernel_shape: Shape,
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    data_format: str = "NHWBC",
    dilations: Ints = 1,
) -> tf.TensorShape:
    """The shape that `convolution_batch` returns, with None where a size is unknown.

    `data_format` may also be `"NHWC"` or `"NCHW"`, at any rank, with an unbatched kernel.
    """
    operands = _operands(input_shape, kernel_shape, data_format, rank, strides, padding, dilations)
    return tf.TensorShape(operands.output().join(data_format))


def conv_backprop_dimensions(
    input_shape: Shape,
    kernel_shape: Shape,
    out_backprop_shape: Shape,
    rank: int,
    strides: Ints = 1,
    padding: Padding = "VALID",
    data_format: str = "NHWBC",
    dilations: Ints = 1,
) -> BackpropDimensions:
    """Checks the three shapes against each other, and says how to pad the output gradient.

    Returns:
        `batch_size`, `in_depth`, `out_depth` and `spatial_dims`: one record per spatial axis with
        `input_size`, `filter_size`, `output_size`, `stride`, `dilation`, `expanded_output_size`,
        `pad_before` and `pad_after`. A value that depends on an unknown size is None.
    """
    operands = _operands(input_shape, kernel_shape, data_format, rank, strides, padding, dilations)
    name = "out_backprop_shape"
    gradient = operands.gradient(as_sizes(out_backprop_shape, name), name)
    x, slides = operands.input, operands.window.slides
    return BackpropDimensions(
        None if None in x.data else math.prod(x.data),
        x.channels,
        operands.kernel_out,
        tuple(map(Slide.backprop, slides, x.spatial, operands.filter, gradient.spatial)),
    )
