"""Convolutions under a batch of kernels.

`N` is the data's batch shape, `B` the kernel's, `D` the spatial shape and `F` the filter shape.
"""

from bayesconv.ops.args import prepare_conv_args, prepare_strides, prepare_tuple_argument
from bayesconv.ops.batchify import batchify_op, make_convolution_fn
from bayesconv.ops.compiled.library import kernel_status
from bayesconv.ops.convolution import convolution_batch
from bayesconv.ops.gradients import (
    convolution_batch_backprop_filter,
    convolution_batch_backprop_input,
)
from bayesconv.ops.shapes import conv_backprop_dimensions, conv_output_shape
from bayesconv.ops.transpose import convolution_transpose_batch

__all__ = [
    "batchify_op",
    "conv_backprop_dimensions",
    "conv_output_shape",
    "convolution_batch",
    "convolution_batch_backprop_filter",
    "convolution_batch_backprop_input",
    "convolution_transpose_batch",
    "kernel_status",
    "make_convolution_fn",
    "prepare_conv_args",
    "prepare_strides",
    "prepare_tuple_argument",
]
