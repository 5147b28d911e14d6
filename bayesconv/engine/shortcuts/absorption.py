"""Joins a convolution with the steps around it, for prediction.

Where the compiled op runs, they all become part of it. Elsewhere a batch normalisation moves into
the weights, and TensorFlow fuses the bias and the ReLU itself.
"""

import contextlib
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import layers
from bayesconv.engine.shortcuts import safety
from bayesconv.interop.internals import op_name
from bayesconv.layers.base import RandomLayer
from bayesconv.layers.depthwise import as_grouped
from bayesconv.layers.normalization import as_affine, weight_names
from bayesconv.ops import execution
from bayesconv.ops.convolution import fused
from bayesconv.ops.ending import LARGEST_WINDOW, Ending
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
_DEPTHWISE = (*_ORDINARY_DEPTHWISE, layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_ORDINARY = (*safety.ordinary("Conv{}D"), *_ORDINARY_DEPTHWISE)
_POOLINGS = safety.ordinary("MaxPooling{}D")
_PADDINGS = safety.ordinary("ZeroPadding{}D")
NORMALIZATIONS = (keras.layers.BatchNormalization, layers.BatchNormalization)


def _has_channels_last(layer: Any) -> bool:
    return layer.data_format == "channels_last"


def _is_relu(step: Any) -> bool:
    if type(step) is keras.layers.ReLU:
        return not step.negative_slope and not step.threshold
    return type(step) is keras.layers.Activation and step.activation is keras.activations.relu


def window_of(step: Any) -> tuple[int, ...] | None:
    """The window of a pooling that the compiled op can do; None for any other step."""
    if type(step) not in _POOLINGS or step.padding != "valid" or not _has_channels_last(step):
        return None
    size = tuple(step.pool_size)
    return size if tuple(step.strides) == size and math.prod(size) <= LARGEST_WINDOW else None


class Chain(NamedTuple):
    """A convolution, after any `pad`, and then any of the other four in this order.

    Each is the only reader of the one before. A chain with an `add` takes a second input.
    """

    conv: Any
    norm: Any = None
    add: Any = None
    relu: Any = None
    pool: Any = None
    pad: Any = None

    def __call__(self, x: tf.Tensor, addend: tf.Tensor | None = None) -> tf.Tensor:
        """The result at inference, under the pass in progress."""
        current: Any = current_pass.get()
        conv, is_ours = self.conv, type(self.conv) in _CONVOLUTIONS
        # Folded draws have few examples, so their kernels may well outweigh their outputs.
        is_folded = is_ours and current.draws is not None
        if not is_folded and conv.dtype_policy.name == "float32":
            # A pooling's gradient would run the convolution again.
            can_pool = not (is_ours and current.needs_gradients)
            if can_pool and (y := self._compiled(x, addend)) is not None:
                return y
            if self.pool and (y := self._replace(pool=None)._compiled(x, addend)) is not None:
                return _in_turn(y, self.pool)
        if is_folded or not is_ours:
            y = _in_turn(x, self.pad, conv, self.norm)
        else:
            x = tf.cast(_in_turn(x, self.pad), conv.compute_dtype)
            y = conv.activation(conv.pre_activation(x, _absorbed(*self._weights())))
        return _in_turn(y if addend is None else y + tf.cast(addend, y.dtype), self.relu, self.pool)

    def _weights(self) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor | None]:
        """The kernel, and the factor and the bias that follow it."""
        weights = _read(self.conv, ["kernel", "bias"][: 1 + self.conv.use_bias])
        kernel, bias = weights["kernel"], weights.get("bias")
        if self.norm is None:
            return kernel, None, bias
        own = _read(self.norm, weight_names(self.norm))
        with _beside(own):
            own = {name: tf.cast(value, kernel.dtype) for name, value in own.items()}
            factor, offset = as_affine(own, self.norm.epsilon)
        return kernel, factor, offset if bias is None else bias * factor + offset

    def _compiled(self, x: tf.Tensor, addend: tf.Tensor | None) -> tf.Tensor | None:
        conv, x = self.conv, tf.cast(x, tf.float32)
        if not execution.may_use_kernel() or not (addend is None or self._fits(x, addend)):
            return None
        kernel, factor, bias = self._weights()
        is_rectified = self.relu is not None or conv.activation is keras.activations.relu
        most = getattr(self.relu, "max_value", None)
        ceiling = math.inf if most is None else float(most)
        ending = Ending(bias, is_rectified, window_of(self.pool), ceiling, factor, addend)
        padding = np.reshape(self.pad.padding, (-1, 2)).tolist() if self.pad else conv.padding
        window = Window.parse(conv.rank, conv.strides, padding, conv.dilation_rate)
        kernel = as_grouped(kernel) if type(conv) in _DEPTHWISE else kernel
        return fused(x, kernel, window, "BNHWC", ending)

    def _fits(self, x: tf.Tensor, addend: tf.Tensor) -> bool:
        """Whether `addend` has the outputs' own type and shape, with nothing to broadcast."""
        shape = tuple(x.shape)
        for step in filter(None, [self.pad, self.conv]):
            shape = tuple(step.compute_output_shape(shape))
        is_known = None not in shape[1:]
        return is_known and addend.dtype == tf.float32 and tuple(addend.shape) == shape


def _read(layer: Any, names: list[str]) -> Params:
    if isinstance(layer, RandomLayer) and (current := current_pass.get()):
        return layer.weights_in(current)
    return {name: tf.convert_to_tensor(getattr(layer, name)) for name in names}


def _beside(weights: Params) -> contextlib.AbstractContextManager[Any]:
    """Puts new ops into the graph of `weights`, which keeps shared work out of the draws' loop."""
    home, *others = {getattr(value, "graph", None) for value in weights.values()}
    return contextlib.nullcontext() if home is None or others else home.as_default()


def _absorbed(kernel: tf.Tensor, factor: tf.Tensor | None, bias: tf.Tensor | None) -> Params:
    if factor is not None:
        # A depthwise kernel has its output channels on two axes.
        kernel = tf.reshape(tf.reshape(kernel, [-1, factor.shape[-1]]) * factor, kernel.shape)
    return {"kernel": kernel} if bias is None else {"kernel": kernel, "bias": bias}


def _in_turn(x: tf.Tensor, *steps: Any) -> tf.Tensor:
    for step in steps:
        x = x if step is None else step(x, training=False)
    return x


def begun(step: Any, *, in_trunk: bool) -> Chain | None:
    """The chain of a convolution that others can join. Outside a trunk it has to be one of ours."""
    if type(step) not in (_ORDINARY if in_trunk else _CONVOLUTIONS) or not _has_channels_last(step):
        return None
    is_plain = step.activation in (keras.activations.linear, keras.activations.relu)
    return Chain(step) if is_plain else None


def _is_addition(step: Any) -> bool:
    return type(step) is keras.layers.Add or op_name(step) == "Add"


def joined(before: Any, step: Any, inputs: int) -> Chain | None:
    """The chain that joins `step`, of so many `inputs`, to the step `before` it; or None."""
    if isinstance(step, Chain):
        is_padding = type(before) in _PADDINGS and _has_channels_last(before)
        can_pad = is_padding and step.conv.padding == "valid" and _agree(before, step.conv)
        return step._replace(pad=before) if can_pad else None
    if not isinstance(before, Chain) or before.pool or not _agree(step, before.conv):
        return None
    if window_of(step):
        return None if before.add else before._replace(pool=step)
    if before.relu or before.conv.activation is keras.activations.relu:
        return None
    if _is_addition(step) and inputs == 2 and not before.add:
        return before._replace(add=step)
    if type(step) in NORMALIZATIONS and not (before.norm or before.add):
        return before._replace(norm=step) if step.axis in (-1, before.conv.rank + 1) else None
    return before._replace(relu=step) if _is_relu(step) else None


def _agree(step: Any, conv: keras.Layer) -> bool:
    """Whether `step` computes in the convolution's precision. An op follows its inputs."""
    if isinstance(step, keras.Layer):
        return step.dtype_policy.name == conv.dtype_policy.name
    return conv.dtype_policy.name == "float32"
