"""Depthwise and separable convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bayesconv.layers.base import arguments, option_names
from bayesconv.layers.convolution import ConvLayer
from bayesconv.ops.axes import shape_of
from bayesconv.ops.geometry import Window
from bayesconv.utils import checks, config
from bayesconv.utils.types import Activation, Constraint, Initializer, Ints, Regularizer


def as_grouped(kernel: tf.Tensor) -> tf.Tensor:
    """A depthwise kernel as that of a convolution with a group for each channel."""
    *leading, depth, multiplier = shape_of(kernel)
    return tf.reshape(kernel, [*leading, 1, depth * multiplier])


class _Depthwise(ConvLayer):
    """A layer whose first kernel, `kernel_size + [c, depth_multiplier]`, keeps channels apart."""

    setting_names = (*ConvLayer.setting_names, "depth_multiplier")

    def __init__(self, *, depth_multiplier: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depth_multiplier = checks.integer(depth_multiplier, "depth_multiplier")

    def depthwise_kernel(self, depth: int) -> tuple[Sequence[int], int]:
        return (*self.kernel_size, depth, self.depth_multiplier), math.prod(self.kernel_size)

    def as_convolution(self, name: str, kernel: tf.Tensor) -> tuple[tf.Tensor, Window]:
        if name == "pointwise_kernel":
            return kernel, Window.unit(self.rank)
        return as_grouped(kernel), self.window


class DepthwiseConv(_Depthwise):
    """A convolution of each channel on its own. As in Keras, its weight is called `kernel`."""

    option_names = option_names("depthwise", "bias")

    def __init__(
        self,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        depth_multiplier: int = 1,
        data_format: str | None = None,
        dilation_rate: Ints = 1,
        activation: Activation = None,
        use_bias: bool = True,
        depthwise_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        depthwise_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
        depthwise_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of Keras's depthwise convolutions.

        Args:
            kernel_size: The filter's size: one integer, or one per spatial axis.
            strides: Its step, likewise.
            padding: `"valid"` or `"same"`.
            depth_multiplier: The outputs of the depthwise filter for each input channel.
            data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
            dilation_rate: The distance between the filter's entries.
            activation: A function of the outputs, or its name.
            use_bias: Whether to add a random bias.
            depthwise_initializer: Starts the depthwise kernel's mean.
            bias_initializer: Starts the bias's mean.
            depthwise_regularizer: A penalty on the depthwise kernel's mean.
            bias_regularizer: A penalty on the bias's mean.
            activity_regularizer: A penalty on the outputs.
            depthwise_constraint: Limits the depthwise kernel's mean after each step.
            bias_constraint: Limits the bias's mean after each step.
            **kwargs: `posterior`, `prior`, `estimator`, `members`, `seed` and the others of
                `LinearLayer`.
        """
        super().__init__(**arguments(locals()))

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        return {"kernel": self.depthwise_kernel(depth)}

    def output_depth(self, depth: int) -> int:
        return depth * self.depth_multiplier

    def _identity_kernel(self, dtype: tf.DType) -> tf.Tensor:
        size = math.prod(self.kernel_size)
        return tf.reshape(tf.eye(size, dtype=dtype), [*self.kernel_size, 1, size])

    def option_prefix(self, name: str) -> str:
        return "depthwise" if name == "kernel" else name


class SeparableConv(_Depthwise):
    """A `depthwise_kernel`, then a `pointwise_kernel`, which `kernel_posterior` describes."""

    option_names = option_names("depthwise", "pointwise", "bias")
    setting_names = (*_Depthwise.setting_names, "filters")

    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Ints = 1,
        depth_multiplier: int = 1,
        activation: Activation = None,
        use_bias: bool = True,
        depthwise_initializer: Initializer = "glorot_uniform",
        pointwise_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        depthwise_regularizer: Regularizer = None,
        pointwise_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
        depthwise_constraint: Constraint = None,
        pointwise_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        **kwargs: Any,
    ) -> None:
        """Takes the arguments of Keras's separable convolutions.

        Args:
            filters: The number of output channels.
            kernel_size: The filter's size: one integer, or one per spatial axis.
            strides: Its step, likewise.
            padding: `"valid"` or `"same"`.
            data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
            dilation_rate: The distance between the filter's entries.
            depth_multiplier: The outputs of the depthwise filter for each input channel.
            activation: A function of the outputs, or its name.
            use_bias: Whether to add a random bias.
            depthwise_initializer: Starts the depthwise kernel's mean.
            pointwise_initializer: Starts the pointwise kernel's mean.
            bias_initializer: Starts the bias's mean.
            depthwise_regularizer: A penalty on the depthwise kernel's mean.
            pointwise_regularizer: A penalty on the pointwise kernel's mean.
            bias_regularizer: A penalty on the bias's mean.
            activity_regularizer: A penalty on the outputs.
            depthwise_constraint: Limits the depthwise kernel's mean after each step.
            pointwise_constraint: Limits the pointwise kernel's mean after each step.
            bias_constraint: Limits the bias's mean after each step.
            **kwargs: `posterior`, `prior`, `estimator`, `members`, `seed` and the others of
                `LinearLayer`.
        """
        super().__init__(**arguments(locals(), "filters"))
        self.filters = checks.integer(filters, "filters")

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        middle = depth * self.depth_multiplier
        return {
            "depthwise_kernel": self.depthwise_kernel(depth),
            "pointwise_kernel": ((*[1] * self.rank, middle, self.filters), middle),
        }


@config.register
class DepthwiseConv1D(DepthwiseConv):
    """`keras.layers.DepthwiseConv1D` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.DepthwiseConv1D(3, depth_multiplier=2)(np.ones((4, 20, 3))).shape
        TensorShape([4, 18, 6])
    """

    rank = 1


@config.register
class DepthwiseConv2D(DepthwiseConv):
    """`keras.layers.DepthwiseConv2D` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.DepthwiseConv2D(3, padding="same")(np.ones((4, 10, 10, 3))).shape
        TensorShape([4, 10, 10, 3])
    """

    rank = 2


@config.register
class SeparableConv1D(SeparableConv):
    """`keras.layers.SeparableConv1D` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.SeparableConv1D(8, 3)(np.ones((4, 20, 3))).shape
        TensorShape([4, 18, 8])
    """

    rank = 1


@config.register
class SeparableConv2D(SeparableConv):
    """`keras.layers.SeparableConv2D` with random weights.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.SeparableConv2D(8, 3, strides=2)(np.ones((4, 9, 9, 3))).shape
        TensorShape([4, 4, 4, 8])
    """

    rank = 2
