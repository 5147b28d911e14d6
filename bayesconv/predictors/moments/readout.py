"""Turns an output's moments into a few fixed points, which a likelihood mixes as it would draws."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.ops.axes import shape_of
from bayesconv.weights.spec import Moments

# The factor stops growing at so many deviations from the centre. Saved files depend on it.
REACH = 3.0


class Readout(NamedTuple):
    """What stands for the distribution of one output.

    Attributes:
        points: Standard normal ones, `[points, channels]`.
        slopes: `[5, channels]`: a centre and a deviation of the means; a factor on the variance,
            and what it gains for each deviation that the mean is above the centre, and below.
    """

    points: np.ndarray
    slopes: np.ndarray

    def __call__(self, output: Moments, axis: int) -> tf.Tensor:
        """`[points, n, ...]`, for an output with its channels on `axis`."""
        shape = [-1] + [1] * output.mean.shape.rank
        shape[axis + (axis > 0)] = self.points.shape[1]

        def laid_out(values: np.ndarray) -> tf.Tensor:
            return tf.constant(values.reshape(shape), output.mean.dtype)

        # The ONNX converter would misplace a broadcast between different ranks.
        mean = tf.reshape(output.mean, [1, *shape_of(output.mean)])
        variance = tf.zeros_like(mean)
        if output.variance is not None:
            variance = tf.reshape(output.variance, shape_of(mean))
        centre, deviation, factor, up, down = map(laid_out, self.slopes)
        if self.slopes[3:].any():
            z = tf.clip_by_value((mean - centre) / deviation, -REACH, REACH)
            factor += up * tf.nn.relu(z) + down * tf.nn.relu(-z)
        return mean + tf.sqrt(variance * factor) * laid_out(self.points)
