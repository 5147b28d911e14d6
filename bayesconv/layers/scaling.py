"""The layers that keep the units of the data, before and after a network."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.utils import arrays, config


class _Units(keras.layers.Layer):
    """A shift and a scale for each channel on `axis`, or one of each for all.

    The layer's `dtype` is that of the raw values.
    """

    def __init__(
        self, shift: Sequence[float], scale: Sequence[float], axis: int = -1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.shift, self.scale, self.axis = tuple(shift), tuple(scale), axis
        self.supports_masking = True

    def _beside(self, values: Sequence[float], x: tf.Tensor) -> tf.Tensor:
        after = x.shape.rank - 2 if self.axis == 1 else 0
        return tf.constant(values, self.compute_dtype, [len(values)] + [1] * after)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"shift": list(self.shift), "scale": list(self.scale), "axis": self.axis}
        return super().get_config() | own


@config.register
class FromRawUnits(_Units):
    """`(x - shift) / scale`; and zero in a channel whose scale is zero.

    Any `limits` hold a low and a high end for each channel, or None, to which `x` is cut first.
    """

    def __init__(self, *args: Any, limits: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.limits = limits and tuple(map(tuple, limits))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        factors = [1 / scale if scale else 0.0 for scale in self.scale]
        x = tf.cast(x, self.compute_dtype)
        if self.limits:
            largest = x.dtype.max
            low, high = (
                self._beside([stand_in if end is None else end for end in ends], x)
                for ends, stand_in in zip(self.limits, (-largest, largest), strict=True)
            )
            x = tf.minimum(tf.maximum(x, low), high)
        return (x - self._beside(self.shift, x)) * self._beside(factors, x)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """The raw inputs that have these standardised values."""
        shape = [-1] + [1] * (values.ndim - 2 if self.axis == 1 else 0)
        return np.reshape(self.shift, shape) + np.reshape(self.scale, shape) * values

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"limits": self.limits and list(map(list, self.limits))}


@config.register
class ToRawUnits(_Units):
    """`shift + scale * y`. With `has_noise`, as many channels follow whose softplus is scaled."""

    def __init__(self, *args: Any, has_noise: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_noise = has_noise

    def call(self, y: tf.Tensor) -> tf.Tensor:
        y = tf.cast(y, self.compute_dtype)
        shift, scale = self._beside(self.shift, y), self._beside(self.scale, y)
        if not self.has_noise:
            return shift + scale * y
        mean, raw = tf.split(y, 2, self.axis)
        noise = arrays.inverse_softplus(scale * tf.nn.softplus(raw))
        return tf.concat([shift + scale * mean, noise], self.axis)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"has_noise": self.has_noise}


@config.register
class LogDeviation(keras.layers.Layer):
    """The logarithm of a deviation that is `exp(first)` at an input of 0, and grows like its size.

    Far from the data, the draws of a ReLU network part in proportion to the distance. So does this
    deviation, where the exponential of a linear layer would overflow or vanish.
    """

    def __init__(self, first: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.first, self.supports_masking = tuple(first), True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # This is asinh(x): the deviation is 2x for x far above 0, and 1 / (2|x|) far below.
        sign = tf.stop_gradient(2 * tf.cast(x >= 0, x.dtype) - 1)
        return tf.constant(self.first) + sign * tf.math.log(sign * x + tf.sqrt(1 + tf.square(x)))

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"first": list(self.first)}
