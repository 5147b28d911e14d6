"""Transposed convolutions of any rank."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv import ops
from bayesconv.layers.base import arguments, option_names
from bayesconv.layers.convolution import ConvLayer
from bayesconv.ops.axes import shape_of
from bayesconv.ops.operands import Operands
from bayesconv.utils import checks, config
from bayesconv.utils.types import Activation, Constraint, Initializer, Ints, Regularizer


class ConvTranspose(ConvLayer):
    """A transposed convolution. The kernel is `kernel_size + [filters, c]`."""

    option_names = option_names("kernel", "bias")

    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        output_padding: Ints | None = None,
        data_format: str | None = None,
        dilation_rate: Ints = 1,
        activation: Activation = None,
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments(locals(), "filters", "output_padding"))
        self.filters = checks.integer(filters, "filters")
        self.output_padding = output_padding

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        fan_in = depth * math.prod(self.kernel_size) // math.prod(self.strides)
        return {"kernel": ((*self.kernel_size, self.filters, depth), max(fan_in, depth))}

    def output_depth(self, depth: int) -> int:
        return self.filters

    def linear(self, name: str, x: tf.Tensor, kernel: tf.Tensor, data_format: str) -> tf.Tensor:
        geometry = (self.rank, self.strides, self.padding, data_format, self.dilation_rate)
        extra = self.output_padding
        return ops.convolution_transpose_batch(x, kernel, *geometry, output_padding=extra)

    def as_matrix(self, kernel: tf.Tensor) -> tf.Tensor:
        return super().as_matrix(tf.linalg.matrix_transpose(kernel))

    def as_kernel(self, matrix: tf.Tensor) -> tf.Tensor:
        shape = [*shape_of(matrix)[:-2], *self.kernel_size, self.input_depth, self.filters]
        return tf.linalg.matrix_transpose(tf.reshape(matrix, shape))

    def _identity_kernel(self, dtype: tf.DType) -> tf.Tensor:
        patch = (*self.kernel_size, self.input_depth)
        identity = tf.reshape(tf.eye(math.prod(patch), dtype=dtype), [*patch, -1])
        return tf.linalg.matrix_transpose(identity)

    def output_sizes(self, operands: Operands) -> list[int | None]:
        sizes = operands.transposed_sizes(operands.input.spatial, self.output_padding)
        operands.check_transposed(sizes, "output_padding", self.output_padding)
        return sizes

    def get_config(self) -> dict[str, Any]:
        settings = {"filters": self.filters, "output_padding": self.output_padding}
        return super().get_config() | settings


@config.register
class Conv1DTranspose(ConvTranspose):
    """`keras.layers.Conv1DTranspose` with random weights."""

    rank = 1


@config.register
class Conv2DTranspose(ConvTranspose):
    """`keras.layers.Conv2DTranspose` with random weights."""

    rank = 2


@config.register
class Conv3DTranspose(ConvTranspose):
    """`keras.layers.Conv3DTranspose` with random weights."""

    rank = 3

    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        data_format: str | None = None,
        output_padding: Ints | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Keras gives `data_format` and `output_padding` in the other order at this rank.
        window = (kernel_size, strides, padding, output_padding, data_format)
        super().__init__(filters, *window, *args, **kwargs)
