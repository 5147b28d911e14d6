"""Ways to put a kernel's noise into training. All give each example the same mean and variance."""

from collections.abc import Callable

import tensorflow as tf

from bayesconv.ops.axes import shape_of
from bayesconv.weights.noise import Noise
from bayesconv.weights.spec import Moments

# Applies a kernel to an input, then adds a bias unless that is None.
Affine = Callable[[tf.Tensor, tf.Tensor, tf.Tensor | None], tf.Tensor]
# A weight's posterior, and how far its draw lies from the mean.
Drawn = tuple[Moments, tf.Tensor | None]


def flipout(
    affine: Affine, x: tf.Tensor, kernel: Drawn, bias: Drawn, noise: Noise, example_axes: int
) -> tf.Tensor:
    """Gives each example its own signs on one shared perturbation (Wen et al. 2018).

    Signs r on the inputs and s on the outputs turn a perturbation D into D * outer(r, s). Its
    entries are independent and symmetric, so its distribution stays the same.
    """

    def flip(values: tf.Tensor) -> tf.Tensor:
        *leading, depth = shape_of(values)
        spatial = [1] * (len(leading) - example_axes)
        signs = noise.signs([*leading[:example_axes], *spatial, depth])[0]
        return values * tf.cast(signs, values.dtype)

    change = flip(affine(flip(x), kernel[1], bias[1]))
    return affine(x, kernel[0].mean, bias[0].mean) + change


def local(
    affine: Affine, x: tf.Tensor, kernel: Drawn, bias: Drawn, noise: Noise, example_axes: int
) -> tf.Tensor:
    """Draws the outputs, each on its own, in place of the weights (Kingma et al. 2015)."""
    mean = affine(x, kernel[0].mean, bias[0].mean)
    if x.dtype == tf.float16:
        x = tf.cast(x, tf.float32)  # Variances underflow in float16, and squares overflow.
    # The floor keeps the root's gradient finite where the input is all zero.
    variance = affine(tf.square(x), kernel[0].variance, bias[0].variance)
    scale = tf.sqrt(tf.maximum(variance, 1e-16))
    return mean + tf.cast(scale, mean.dtype) * tf.cast(noise.normal(shape_of(mean))[0], mean.dtype)


DECORRELATING = {"flipout": flipout, "local": local}
NAMES = ("reparameterization", *DECORRELATING)
