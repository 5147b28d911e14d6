"""The base of the layers whose weights are computed once, and never trained."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.ops.convolution import convolve
from bayesconv.ops.geometry import Window


def convolved(x: tf.Tensor, kernels: tf.Tensor, rank: int, stride: int = 1) -> tf.Tensor:
    """`convolution_batch` on `[n] + batch + positions + [channels]`, with no padding.

    A graph that may not hold the C++ kernel is only looked at or exported, and so needs no twin of
    it.
    """
    window = Window.parse(rank, stride, "VALID", 1)
    strategy = "auto" if execution.may_use_kernel() else "portable"
    return convolve(x, kernels, window, "NBHWC", strategy, never_empty=True)


class FixedLayer(keras.layers.Layer):
    """Has a frozen float32 weight for each name in `shapes`, as the attribute of that name."""

    def __init__(self, shapes: Sequence[tuple[str, Sequence[int]]], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.shapes = tuple((name, tuple(shape)) for name, shape in shapes)
        for name, shape in self.shapes:
            weight = self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)
            setattr(self, name, weight)

    @classmethod
    def holding(cls, weights: Mapping[str, np.ndarray], **settings: Any) -> Self:
        layer = cls([(name, values.shape) for name, values in weights.items()], **settings)
        layer.set_weights([values.astype("float32", copy=False) for values in weights.values()])
        return layer

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shapes": [[name, list(s)] for name, s in self.shapes]}
