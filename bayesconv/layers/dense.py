"""The fully connected layer."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import arguments, option_names, refuse_options
from bayesconv.layers.linear import LinearLayer
from bayesconv.ops.convolution import convolve
from bayesconv.ops.geometry import Window
from bayesconv.utils import checks, config
from bayesconv.utils.types import Activation, Constraint, Initializer, Regularizer


@config.register
class Dense(LinearLayer):
    """`keras.layers.Dense` with random weights. The kernel is `[c, units]`.

    Args:
        units: The number of outputs.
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

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> bc.layers.Dense(10, prior="laplace")(np.ones((4, 3))).shape
        TensorShape([4, 10])
    """

    option_names = option_names("kernel", "bias")
    setting_names = (*LinearLayer.setting_names, "units")

    def __init__(
        self,
        units: int,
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
        refuse_options(kwargs, "lora_rank", "lora_alpha", "quantization_config")
        super().__init__(**arguments(locals(), "units"))
        self.units = checks.integer(units, "units")
        self.input_spec = keras.layers.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.rank = max(len(input_shape) - 2, 0)
        super().build(input_shape)

    def kernels(self, depth: int) -> dict[str, tuple[Sequence[int], int]]:
        return {"kernel": ((depth, self.units), depth)}

    def output_depth(self, depth: int) -> int:
        return self.units

    def linear(self, name: str, x: tf.Tensor, kernel: tf.Tensor, data_format: str) -> tf.Tensor:
        # Only "NBHWC" has to tell the axes before `B` from those after it.
        rank = self.rank if data_format == "NBHWC" else 0
        for _ in range(rank):
            kernel = tf.expand_dims(kernel, -3)
        return convolve(x, kernel, Window.unit(rank), data_format, "matmul")

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.units)
