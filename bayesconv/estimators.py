"""Ways to put a kernel's noise into training. All give each example the same mean and variance."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from bayesconv.noise import Noise
from bayesconv.ops.axes import Size, shape_of

Linear = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """A draw of a weight, with the mean and variance of its posterior."""

    draw: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor


def per_example_and_channel(x: tf.Tensor, example_axes: int) -> list[Size]:
    """The shape of `x` with 1 in every spatial axis."""
    shape = shape_of(x)
    return [*shape[:example_axes], *[1] * (len(shape) - example_axes - 1), shape[-1]]


def flipout(
    linear: Linear, x: tf.Tensor, kernel: Moments, noise: Noise, example_axes: int
) -> tf.Tensor:
    """Gives each example its own signs on one shared perturbation (Wen et al. 2018)."""

    def flip(values: tf.Tensor) -> tf.Tensor:
        signs = noise.signs(per_example_and_channel(values, example_axes))[0]
        return values * tf.cast(signs, values.dtype)

    return linear(x, kernel.mean) + flip(linear(flip(x), kernel.draw - kernel.mean))


def local(
    linear: Linear, x: tf.Tensor, kernel: Moments, noise: Noise, example_axes: int
) -> tf.Tensor:
    """Draws the outputs, each on its own, in place of the weights (Kingma et al. 2015)."""
    mean = linear(x, kernel.mean)
    if x.dtype == tf.float16:
        x = tf.cast(x, tf.float32)  # Variances underflow in float16, and squares overflow.
    # The floor keeps the root's gradient finite where the input is all zero.
    scale = tf.sqrt(tf.maximum(linear(tf.square(x), kernel.variance), 1e-16))
    return mean + tf.cast(scale, mean.dtype) * tf.cast(noise.normal(shape_of(mean))[0], mean.dtype)


DECORRELATING = {"flipout": flipout, "local": local}
NAMES = ("reparameterization", *DECORRELATING)
