"""Convolutions of any rank."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv import ops
from bayesconv.layers.base import arguments, option_names
from bayesconv.layers.linear import LinearLayer
from bayesconv.ops.args import prepare_padding
from bayesconv.ops.convolution import convolve, fused
from bayesconv.ops.ending import Ending
from bayesconv.ops.geometry import Window
from bayesconv.ops.operands import Operands
from bayesconv.utils import checks, config
from bayesconv.utils.types import Activation, Constraint, Initializer, Ints, Regularizer

_WINDOW_SETTINGS = ("kernel_size", "strides", "padding", "data_format", "dilation_rate")


class ConvLayer(LinearLayer):
    """What every convolutional layer has: a window, and a side on which the channels stand."""

    setting_names = (*LinearLayer.setting_names, *_WINDOW_SETTINGS)
    filters: int

    def __init__(
        self,
        *,
        kernel_size: Ints,
        strides: Ints,
        padding: str,
        data_format: str | None,
        dilation_rate: Ints,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size = ops.prepare_tuple_argument(kernel_size, self.rank, "kernel_size")
        self.strides = ops.prepare_tuple_argument(strides, self.rank, "strides")
        self.dilation_rate = ops.prepare_tuple_argument(dilation_rate, self.rank, "dilation_rate")
        prepared = prepare_padding(padding, self.rank)
        self.padding = prepared.lower() if isinstance(prepared, str) else prepared
        self.window = Window(tuple(self.strides), prepared, tuple(self.dilation_rate))
        self.data_format = checks.one_of(
            data_format or keras.config.image_data_format(),
            "data_format",
            ["channels_last", "channels_first"],
        )
        self.channels_first = self.data_format == "channels_first"
        self.input_spec = keras.layers.InputSpec(ndim=self.rank + 2)

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.compute_output_shape(input_shape)
        super().build(input_shape)

    def output_depth(self, depth: int) -> int:
        return self.filters

    def as_convolution(self, name: str, kernel: tf.Tensor) -> tuple[tf.Tensor, Window]:
        """The kernel called `name` in the form that `convolution_batch` takes, and its window."""
        return kernel, self.window

    def linear(self, name: str, x: tf.Tensor, kernel: tf.Tensor, data_format: str) -> tf.Tensor:
        kernel, window = self.as_convolution(name, kernel)
        # Only a replica, at the end of an epoch, is handed a batch of no examples.
        never_empty = not tf.distribute.has_strategy()
        # A lone kernel gains from the compiled op only through `fused`, since TensorFlow fuses too.
        is_lone = kernel.shape[: -window.rank - 2].num_elements() == 1
        strategy = "portable" if is_lone else "auto"
        return convolve(x, kernel, window, data_format, strategy, never_empty)

    def fused(
        self, name: str, x: tf.Tensor, kernel: tf.Tensor, layout: str, ending: Ending
    ) -> tf.Tensor | None:
        is_plain = type(self).linear is ConvLayer.linear
        return fused(x, *self.as_convolution(name, kernel), layout, ending) if is_plain else None

    def output_sizes(self, operands: Operands) -> list[int | None]:
        return operands.output().spatial

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        layout = "NCHW" if self.channels_first else "NHWC"
        kernel = (*self.kernel_size, None, None)
        operands = Operands(input_shape, kernel, self.window, layout, ("input_shape", "kernel"))
        depth = operands.input.channels
        output = operands.input._replace(
            spatial=self.output_sizes(operands), channels=depth and self.output_depth(depth)
        )
        return tuple(output.join(layout))


class Conv(ConvLayer):
    """A convolution. The kernel is `kernel_size + [c / groups, filters]`."""

    option_names = option_names("kernel", "bias")
    setting_names = (*ConvLayer.setting_names, "filters", "groups")

    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Ints = 1,
        groups: int = 1,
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
        """Takes the arguments of Keras's convolutions.

        Args:
            filters: The number of output channels.
            kernel_size: The filter's size: one integer, or one per spatial axis.
            strides: Its step, likewise.
            padding: `"valid"`, `"same"`, or for signals `"causal"`.
            data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
            dilation_rate: The distance between the filter's entries.
            groups: Into how many groups the channels fall, each with filters of its own.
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
        super().__init__(**arguments(locals(), "filters", "groups"))
        self.filters = checks.integer(filters, "filters")
        self.groups = checks.integer(groups, "groups")
        if filters % groups:
            raise checks.refuse("groups", f"divide the {filters} filters", groups)

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        if depth % self.groups:
            raise checks.refuse("groups", f"divide the {depth} input channels", self.groups)
        patch = (*self.kernel_size, depth // self.groups)
        return {"kernel": ((*patch, self.filters), math.prod(patch))}


@config.register
class Conv1D(Conv):
    """`keras.layers.Conv1D` with random weights, for signals `[n, length, channels]`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv1D(8, 3, padding="causal")(np.ones((4, 20, 2))).shape
        TensorShape([4, 20, 8])
    """

    rank = 1


@config.register
class Conv2D(Conv):
    """`keras.layers.Conv2D` with random weights, for images `[n, height, width, channels]`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv2D(8, 3, activation="relu")(np.ones((4, 10, 10, 2))).shape
        TensorShape([4, 8, 8, 8])
    """

    rank = 2


@config.register
class Conv3D(Conv):
    """`keras.layers.Conv3D` with random weights, for volumes with their channels last.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Conv3D(8, 3, padding="same")(np.ones((1, 6, 6, 6, 2))).shape
        TensorShape([1, 6, 6, 6, 8])
    """

    rank = 3
