"""Runs a convolution and the steps around it in as few passes over the data as can be.

In prediction they are one op of the compiled kernel. In training a normalisation has to see the
whole batch first, so there it is a second op, with the ReLU and the addition. Without the kernel, a
normalisation at inference moves into the weights, and TensorFlow fuses the rest itself.
"""

import contextlib
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv import layers
from bayesconv.layers.base import RandomLayer
from bayesconv.layers.depthwise import as_grouped
from bayesconv.layers.normalization import STATISTICS, as_affine, weight_names
from bayesconv.ops import blocks, execution
from bayesconv.ops.convolution import fused
from bayesconv.ops.ending import Ending
from bayesconv.ops.geometry import Window
from bayesconv.utils.types import Params
from bayesconv.weights.current_pass import Pass, current_pass

ORDINARY_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


class Chain(NamedTuple):
    """Any of `pad`, `conv`, `norm`, `add`, `relu` and `pool`, in this order.

    Each is the only reader of the one before. A chain with an `add` takes a second input.

    Attributes:
        pools_first: The pooling comes before the normalisation.
        adds_last: The addition comes after the ReLU.
    """

    conv: Any = None
    norm: Any = None
    add: Any = None
    relu: Any = None
    pool: Any = None
    pad: Any = None
    pools_first: bool = False
    adds_last: bool = False

    @property
    def in_order(self) -> list[Any]:
        """Its steps, in an order that gives their result."""
        last = [self.norm, *((self.relu, self.add) if self.adds_last else (self.add, self.relu))]
        last.insert(0 if self.pools_first else len(last), self.pool)
        return [step for step in (self.pad, self.conv, *last) if step is not None]

    @property
    def is_rectified(self) -> bool:
        return bool(self.relu or getattr(self.conv, "activation", None) is keras.activations.relu)

    def __call__(
        self, x: tf.Tensor, addend: tf.Tensor | None = None, training: bool = False
    ) -> tf.Tensor:
        """The result under the pass in progress."""
        if training and self._is_float32 and blocks.serve(x):
            return self._trained(x, addend)
        if not training and (y := self._compiled(x, addend)) is not None:
            return y
        if self.pool and self.pools_first:
            y = _pooled(self.pool, Chain(self.conv, pad=self.pad)(x, training=training))
            return self._replace(conv=None, pad=None, pool=None)(y, addend, training)
        if self.pool:
            return _pooled(self.pool, self._replace(pool=None)(x, addend, training))
        if training or not isinstance(self.conv, RandomLayer) or self._is_folded:
            return self._ended(_in_turn(x, training, self.pad, self.conv, self.norm), addend)
        x = tf.cast(_in_turn(x, False, self.pad), self.conv.compute_dtype)
        y = self.conv.pre_activation(x, _absorbed(*self._weights()))
        return self._ended(self.conv.activation(y), addend)

    @property
    def _is_float32(self) -> bool:
        own = (step for step in self.in_order if isinstance(step, keras.Layer))
        return all(layer.dtype_policy.name == "float32" for layer in own)

    @property
    def _is_folded(self) -> bool:
        """Folded draws have few examples, so their kernels may well outweigh their outputs."""
        is_random = isinstance(self.conv, RandomLayer) or isinstance(self.norm, RandomLayer)
        return is_random and _current().draws is not None

    def _ended(self, y: tf.Tensor, addend: tf.Tensor | None) -> tf.Tensor:
        if addend is None:
            return _in_turn(y, False, self.relu)
        if self.adds_last:
            return (y := _in_turn(y, False, self.relu)) + tf.cast(addend, y.dtype)
        return _in_turn(y + tf.cast(addend, y.dtype), False, self.relu)

    def _ending(self, factor: Any, bias: Any, addend: tf.Tensor | None) -> Ending:
        most = getattr(self.relu, "max_value", None)
        ceiling = math.inf if most is None else float(most)
        own = bias, self.is_rectified, None, ceiling, factor, addend
        return Ending(*own, adds_last=self.adds_last and addend is not None)

    def _weights(self) -> tuple[tf.Tensor, tf.Tensor | None, tf.Tensor | None]:
        """The kernel, and the factor and the bias that follow it at inference."""
        weights = _read(self.conv, ["kernel", "bias"][: 1 + self.conv.use_bias])
        kernel, bias = weights["kernel"], weights.get("bias")
        if self.norm is None:
            return kernel, None, bias
        own = _read(self.norm, weight_names(self.norm))
        with _beside(own):
            own = {name: tf.cast(value, kernel.dtype) for name, value in own.items()}
            factor, offset = as_affine(own, self.norm.epsilon)
        return kernel, factor, offset if bias is None else bias * factor + offset

    def _convolved(self, x: tf.Tensor, kernel: tf.Tensor, ending: Ending) -> tf.Tensor | None:
        conv = self.conv
        padding = np.reshape(self.pad.padding, (-1, 2)).tolist() if self.pad else conv.padding
        window = Window.parse(conv.rank, conv.strides, padding, conv.dilation_rate)
        kernel = as_grouped(kernel) if type(conv) in DEPTHWISE + ORDINARY_DEPTHWISE else kernel
        return fused(tf.cast(x, tf.float32), kernel, window, "BNHWC", ending)

    def _compiled(self, x: tf.Tensor, addend: tf.Tensor | None) -> tf.Tensor | None:
        """The whole chain at inference as one op; None where that cannot be, or would be slower."""
        if not (self.conv and self._is_float32 and execution.may_use_kernel()) or self._is_folded:
            return None
        if addend is not None and (self.pool or not self._fits(x, addend)):
            return None
        # The gradient of these two would run the convolution again.
        is_differentiated = isinstance(self.conv, RandomLayer) and _current().needs_gradients
        if is_differentiated and self.adds_last and addend is not None:
            y = self._compiled(x, None)
            return y if y is None else y + addend
        if is_differentiated and self.pool:
            return None
        kernel, factor, bias = self._weights()
        ending = self._ending(factor, bias, addend)
        if self.pool:
            window, pads = tuple(self.pool.pool_size), self.pool.padding == "same"
            ending = ending._replace(pool=window, pads_pool=pads, pools_first=self.pools_first)
        return self._convolved(x, kernel, ending)

    def _fits(self, x: tf.Tensor, addend: tf.Tensor) -> bool:
        """Whether `addend` has the outputs' own type and shape, with nothing to broadcast."""
        shape = tuple(x.shape)
        for step in filter(None, [self.pad, self.conv]):
            shape = tuple(step.compute_output_shape(shape))
        return _is_like(addend, shape)

    def _sums(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The convolution in training; and its bias, if that and its ReLU are still to come."""
        conv = self.conv
        is_own = isinstance(conv, RandomLayer)
        is_plain = conv and not (is_own and (self._is_folded or conv.decorrelates(_current())))
        if is_plain and (self.norm or self.pool):
            kernel, _, bias = self._replace(norm=None)._weights()
            if (y := self._convolved(x, kernel, Ending())) is not None:
                return y, bias
        return _in_turn(x, True, self.pad, conv), None

    def _trained(self, x: tf.Tensor, addend: tf.Tensor | None) -> tf.Tensor:
        """A bias and a ReLU commute with a maximum, and so wait until there are fewer numbers."""
        y, bias = self._sums(x)
        pools_first = self.pools_first or not self.norm
        if self.pool and pools_first:
            y = _pooled(self.pool, y)
        if addend is not None and not _is_like(addend, tuple(y.shape)):
            return self._ended(self._replace(relu=None)._normalized(y, bias, None), addend)
        if self.norm or (self.pool and (self.is_rectified or bias is not None)):
            y = self._normalized(y, bias, addend)
        else:
            y = self._ended(y, addend)
        return _pooled(self.pool, y) if self.pool and not pools_first else y

    def _normalized(
        self, y: tf.Tensor, bias: tf.Tensor | None, addend: tf.Tensor | None
    ) -> tf.Tensor:
        norm, depth = self.norm, y.shape[-1]
        weights = _read(norm, weight_names(norm)) if norm else {}
        measures = bool(norm and norm.trainable)
        factor, offset = weights.get("gamma", 1.0), weights.get("beta", 0.0)
        if norm and not measures:
            factor, offset = as_affine(weights, norm.epsilon)
        if bias is not None:
            # The batch's mean takes a bias off again, which leaves it a gradient of zero.
            offset += bias * (0.0 if measures else factor)
        draws = _current().draws if isinstance(norm, RandomLayer) else None
        factor, offset = (tf.broadcast_to(a, [draws or 1, depth]) for a in (factor, offset))
        ending = self._ending(factor, offset, addend)
        y, mean, variance = blocks.normalized(y, ending, norm.epsilon if measures else None)
        if measures:
            _move_statistics(norm, (mean if bias is None else mean + bias, variance), y)
        return y


def _current() -> Pass:
    return current_pass.get()  # type: ignore[return-value]


def _is_like(addend: tf.Tensor, shape: tuple[int | None, ...]) -> bool:
    return None not in shape[1:] and addend.dtype == tf.float32 and tuple(addend.shape) == shape


def _pooled(layer: Any, x: tf.Tensor) -> tf.Tensor:
    if layer.dtype_policy.name == "float32" and blocks.serve(x, layer.pool_size):
        return blocks.max_pool(x, layer.pool_size, layer.padding == "same")
    return layer(x)


def _move_statistics(norm: Any, batch: tuple[tf.Tensor, tf.Tensor], y: tf.Tensor) -> None:
    if isinstance(norm, RandomLayer):
        norm._move_statistics(_current(), batch, y)  # type: ignore[attr-defined]
        return
    for name, values in zip(STATISTICS, batch, strict=True):
        variable = getattr(norm, name)
        variable.assign(
            norm.momentum * variable + (1 - norm.momentum) * tf.stop_gradient(values[0])
        )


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


def _in_turn(x: tf.Tensor, training: bool, *steps: Any) -> tf.Tensor:
    for step in steps:
        x = x if step is None else step(x, training=training)
    return x
