"""The fixed points that stand for a Gaussian over the outputs, in the place of random draws."""

from statistics import NormalDist

import numpy as np
import tensorflow as tf

from bayesconv.ops.axes import shape_of

# Saved predictors answer through these points, so neither their number nor their order may change.
COUNT = 16


def _points(channels: int) -> np.ndarray:
    """`[points, channels]`: evenly spaced quantiles of a standard normal, in an order for each."""
    quantiles = np.array([NormalDist().inv_cdf((i + 0.5) / COUNT) for i in range(COUNT)])
    # Bit reversal, and then a rotation, keeps the channels all but uncorrelated.
    mirrored = np.array([int(f"{i:04b}"[::-1], 2) for i in range(COUNT)])
    orders = [
        np.roll(mirrored, c // 2) if c % 2 else np.roll(range(COUNT), 3 * c)
        for c in range(channels)
    ]
    return (quantiles / quantiles.std())[np.transpose(orders)]


def repeated(y: tf.Tensor, count: int) -> tf.Tensor:
    """`y` as so many equal draws."""
    return tf.concat([tf.reshape(y, [1, *shape_of(y)])] * count, 0)


def spread(mean: tf.Tensor, deviation: tf.Tensor, axis: int = -1) -> tf.Tensor:
    """`[points, n, ...]`, with exactly this mean and deviation. The channels are on `axis`."""
    shape = [COUNT] + [1] * mean.shape.rank
    shape[axis + (axis > 0)] = channels = mean.shape[axis]
    offsets = tf.constant(_points(channels).reshape(shape), mean.dtype)
    return repeated(mean, 1) + repeated(deviation, 1) * offsets
