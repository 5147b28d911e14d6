"""Moves a batch normalisation into the weights of the convolution before it, for prediction.

What is left is a convolution, a bias and an activation, which TensorFlow runs as one kernel.
"""

from typing import Any

import keras
import tensorflow as tf

from bayesconv import layers
from bayesconv.layers.convolution import Conv
from bayesconv.weights.current_pass import Pass, current_pass

# Exact classes, since a subclass may compute something else.
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_NORMALIZATIONS = (keras.layers.BatchNormalization, layers.BatchNormalization)


def possible(conv: Any, norm: Any) -> bool:
    """Whether `norm`, at inference, only scales and shifts the channels that `conv` makes."""
    return (
        type(conv) in _CONVOLUTIONS
        and type(norm) in _NORMALIZATIONS
        and conv.activation is keras.activations.linear
        and not conv.channels_first
        and norm.axis in (-1, conv.rank + 1)
        and conv.dtype_policy.name == norm.dtype_policy.name
    )


def run(conv: Conv, norm: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    """`norm(conv(x))` at inference, under the pass in progress."""
    current: Any = current_pass.get()
    if current.draws is not None:
        # Folded draws have few examples, so their kernels may well outweigh their outputs.
        return norm(conv(x), training=False)
    weights = conv.weights_in(current)
    gamma, beta, mean, variance = (
        tf.cast(tf.convert_to_tensor(value), weights["kernel"].dtype)
        for value in _values(norm, current)
    )
    scale = gamma * tf.math.rsqrt(variance + norm.epsilon)
    absorbed = {
        "kernel": weights["kernel"] * scale,
        "bias": (weights.get("bias", 0.0) - mean) * scale + beta,
    }
    return conv.pre_activation(tf.cast(x, conv.compute_dtype), absorbed)


def _values(norm: keras.Layer, current: Pass) -> list[Any]:
    neutral = {"gamma": 1.0, "beta": 0.0, "moving_mean": 0.0, "moving_variance": 1.0}
    if isinstance(norm, layers.BatchNormalization):
        found = norm.weights_in(current)
    else:
        found = {name: getattr(norm, name) for name in neutral}
    return [value if found.get(name) is None else found[name] for name, value in neutral.items()]
