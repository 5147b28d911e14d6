"""Joins a convolution with the steps that follow it, for prediction.

A batch normalisation moves into its weights. A ReLU and a maximum pooling become part of the
compiled op, where that runs; elsewhere TensorFlow fuses the bias and the ReLU itself.
"""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv import layers
from bayesconv.engine.shortcuts import safety
from bayesconv.layers.depthwise import as_grouped
from bayesconv.layers.normalization import as_affine, weight_names
from bayesconv.ops.compiled.lowering import LARGEST_WINDOW, Ending
from bayesconv.ops.convolution import fused
from bayesconv.ops.geometry import Window
from bayesconv.utils.types import Params
from bayesconv.weights.current_pass import current_pass

# Exact classes, since a subclass may compute something else.
_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
)
_ORDINARY_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
_ORDINARY = (*safety.ordinary("Conv{}D"), *_ORDINARY_DEPTHWISE)
_POOLINGS = safety.ordinary("MaxPooling{}D")
NORMALIZATIONS = (keras.layers.BatchNormalization, layers.BatchNormalization)


def _is_relu(step: Any) -> bool:
    if type(step) is keras.layers.ReLU:
        return not step.negative_slope and not step.threshold
    return type(step) is keras.layers.Activation and step.activation is keras.activations.relu


def window_of(step: Any) -> tuple[int, ...] | None:
    """That of a pooling which the compiled op can do."""
    if type(step) not in _POOLINGS or (step.padding, step.data_format) != (
        "valid",
        "channels_last",
    ):
        return None
    size = tuple(step.pool_size)
    return size if tuple(step.strides) == size and math.prod(size) <= LARGEST_WINDOW else None


class Chain(NamedTuple):
    """A convolution, then any of these three in this order, each the only reader of the last."""

    conv: Any
    norm: Any = None
    relu: Any = None
    pool: Any = None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """The result at inference, under the pass in progress."""
        current: Any = current_pass.get()
        conv, norm, relu, pool = self
        is_rectified = relu is not None or conv.activation is keras.activations.relu
        ceiling = getattr(relu, "max_value", None)
        ending = Ending(relu=is_rectified, ceiling=math.inf if ceiling is None else float(ceiling))
        if type(conv) in _ORDINARY:
            y = self._of_ordinary(x, ending._replace(pool=window_of(pool)))
            return _in_turn(x, conv, norm, relu, pool) if y is None else y
        # Folded draws have few examples, so their kernels may well outweigh their outputs.
        if current.draws is not None:
            return _in_turn(x, conv, norm, relu, pool)
        weights, x = conv.weights_in(current), tf.cast(x, conv.compute_dtype)
        weights = weights if norm is None else _absorbed(weights, norm, current)
        window = None if current.needs_gradients else window_of(pool)
        if (y := conv.ended(x, weights, ending._replace(pool=window))) is not None:
            return y if window else _in_turn(y, pool)
        if window and (y := conv.ended(x, weights, ending)) is not None:
            return _in_turn(y, pool)
        return _in_turn(conv.activation(conv.pre_activation(x, weights)), relu, pool)

    def _of_ordinary(self, x: tf.Tensor, ending: Ending) -> tf.Tensor | None:
        conv = self.conv
        if conv.dtype_policy.name != "float32":
            return None
        names = ["kernel", "bias"][: 1 + conv.use_bias]
        weights = {name: tf.convert_to_tensor(getattr(conv, name)) for name in names}
        weights = (
            weights if self.norm is None else _absorbed(weights, self.norm, current_pass.get())
        )
        window = Window.parse(conv.rank, conv.strides, conv.padding, conv.dilation_rate)
        ending = ending._replace(bias=weights.get("bias"))
        kernel = (
            as_grouped(weights["kernel"])
            if type(conv) in _ORDINARY_DEPTHWISE
            else weights["kernel"]
        )
        return fused(tf.cast(x, tf.float32), kernel, window, "BNHWC", ending)


def _in_turn(x: tf.Tensor, *steps: Any) -> tf.Tensor:
    for step in steps:
        x = x if step is None else step(x, training=False)
    return x


def begun(step: Any, *, in_trunk: bool) -> Chain | None:
    """The chain of a convolution that others can join. Outside a trunk it has to be one of ours."""
    if (
        type(step) not in (_ORDINARY if in_trunk else _CONVOLUTIONS)
        or step.data_format != "channels_last"
    ):
        return None
    is_plain = step.activation in (keras.activations.linear, keras.activations.relu)
    return Chain(step) if is_plain else None


def extended(chain: Any, step: Any) -> Chain | None:
    """A chain with `step` joined to it, if that can be."""
    if not isinstance(chain, Chain) or chain.pool or not isinstance(step, keras.Layer):
        return None
    if (conv := chain.conv).dtype_policy.name != step.dtype_policy.name:
        return None
    if window_of(step):
        return chain._replace(pool=step)
    if chain.relu or conv.activation is keras.activations.relu:
        return None
    if type(step) in NORMALIZATIONS and not chain.norm and step.axis in (-1, conv.rank + 1):
        return chain._replace(norm=step)
    return chain._replace(relu=step) if _is_relu(step) else None


def _absorbed(weights: Params, norm: keras.Layer, current: Any) -> Params:
    is_ours = isinstance(norm, layers.BatchNormalization)
    own = norm.weights_in(current) if is_ours else {n: getattr(norm, n) for n in weight_names(norm)}
    own = {n: tf.cast(tf.convert_to_tensor(v), weights["kernel"].dtype) for n, v in own.items()}
    factor, offset = as_affine(own, norm.epsilon)
    # A depthwise kernel has its output channels on two axes.
    kernel = weights["kernel"]
    scaled = tf.reshape(tf.reshape(kernel, [-1, factor.shape[-1]]) * factor, kernel.shape)
    return {"kernel": scaled, "bias": weights.get("bias", 0) * factor + offset}
