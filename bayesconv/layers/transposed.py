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
    setting_names = (*ConvLayer.setting_names, "filters", "output_padding")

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
        """Takes the arguments of Keras's transposed convolutions.

        Args:
            filters: The number of output channels.
            kernel_size: The filter's size: one integer, or one per spatial axis.
            strides: Its step, likewise.
            padding: `"valid"` or `"same"`.
            output_padding: An addition to the output's size, smaller than the stride.
            data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
            dilation_rate: The distance between the filter's entries.
            activation: A function of the outputs, or its name.
            use_bias: Whether to add a random bias.
            kernel_initializer: Starts the kernel's mean.
            bias_initializer: Starts the bias's mean.
            kernel_regularizer: A penalty on the kernel's mean.
            bias_regularizer: A penalty on the bias's mean.
            activity_regularizer: A penalty on the outputs.
            kernel_constraint: Limits the kernel's mean after each step.
            bias_constraint: Limits the bias's mean after each step.
            **kwargs: `posterior`, `prior`, `estimator`, `members`, `seed` and the others of
                `LinearLayer`.
        """
        super().__init__(**arguments(locals(), "filters", "output_padding"))
        self.filters = checks.integer(filters, "filters")
        self.output_padding = output_padding

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        fan_in = depth * math.prod(self.kernel_size) // math.prod(self.strides)
        return {"kernel": ((*self.kernel_size, self.filters, depth), max(fan_in, depth))}

    def linear(self, name: str, x: tf.Tensor, kernel: tf.Tensor, data_format: str) -> tf.Tensor:
        geometry = (self.rank, self.strides, self.padding, data_format, self.dilation_rate)
        extra = self.output_padding
        return ops.convolution_transpose_batch(x, kernel, *geometry, output_padding=extra)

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


@config.register
class Conv1DTranspose(ConvTranspose):
    """`keras.layers.Conv1DTranspose` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv1DTranspose(8, 2, strides=2)(np.ones((4, 20, 2))).shape
        TensorShape([4, 40, 8])
    """

    rank = 1


@config.register
class Conv2DTranspose(ConvTranspose):
    """`keras.layers.Conv2DTranspose` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv2DTranspose(8, 2, strides=2)(np.ones((4, 5, 5, 2))).shape
        TensorShape([4, 10, 10, 8])
    """

    rank = 2


@config.register
class Conv3DTranspose(ConvTranspose):
    """`keras.layers.Conv3DTranspose` with random weights.

    Args:
        filters: The number of output channels.
        kernel_size: The filter's size: one integer, or one per spatial axis.
        strides: Its step, likewise.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        output_padding: An addition to the output's size, smaller than the stride.
        *args: The further arguments of `Conv2DTranspose`, from `dilation_rate` on.
        **kwargs: The same by name, and those of `LinearLayer`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv3DTranspose(8, 2, strides=2)(np.ones((1, 3, 3, 3, 2))).shape
        TensorShape([1, 6, 6, 6, 8])
    """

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
