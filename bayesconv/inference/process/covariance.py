"""The covariance of two examples, from their blocks of features; and the layer that predicts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from bayesconv.inference.process.fixed import FixedLayer
from bayesconv.utils import config

Blocks = Sequence[tf.Tensor]

# The blocks' weights sum to 1, and a constant of 1 lets the mean be learned.
PRIOR_VARIANCE = 2.0
# Is added to the posterior's variance, whose root so has a gradient at an inducing example too.
LEAST_VARIANCE = 1e-6
# A feature is divided by its deviation plus this share of its block's mean deviation.
_DEVIATION_FLOOR = 0.05
# A block that varies by less than this is constant but for rounding, and is left out.
_ROUNDING = 1e-5


class Units(NamedTuple):
    """Take each block to a mean of 0 and a mean squared norm of 1. Each is `[all the features]`."""

    shift: Any
    factor: Any

    @classmethod
    def of(cls, blocks: Sequence[np.ndarray]) -> Self:
        factors = []
        for block in blocks:
            deviation = block.std(0)
            factor = 1 / (deviation + _DEVIATION_FLOOR * deviation.mean() + 1e-20)
            varies = deviation.max() > _ROUNDING * np.abs(block).max()
            factors.append(factor / np.linalg.norm(factor * deviation) if varies else 0 * factor)
        return cls(np.concatenate([block.mean(0) for block in blocks]), np.concatenate(factors))

    def __call__(self, blocks: Blocks) -> tuple[Blocks, tf.Tensor]:
        """The blocks in these units, and their squared norms `[blocks, n]`."""
        widths = [block.shape[1] for block in blocks]
        scaled = (tf.concat(blocks, 1) - self.shift) * self.factor
        membership = np.repeat(np.eye(len(widths), dtype="float32"), widths, 1)
        return tf.split(scaled, widths, 1), tf.matmul(membership, scaled * scaled, transpose_b=True)


def squared_distances(blocks: Blocks, norms: Any, points: Blocks, their_norms: Any) -> tf.Tensor:
    """`[blocks, n, m]`, between two results of `Units`."""
    pairs = zip(blocks, points, strict=True)
    products = tf.stack([tf.matmul(block, own, transpose_b=True) for block, own in pairs])
    return tf.nn.relu(tf.expand_dims(norms, 2) + tf.expand_dims(their_norms, 1) - 2 * products)


def covariance(distances: tf.Tensor, weights: Any, sharpness: Any) -> tf.Tensor:
    """A weighted sum of Gaussian covariances, one for each block, and the constant."""
    each = tf.reshape(tf.cast(weights, tf.float32), [-1, 1, 1]) * tf.exp(distances * -sharpness)
    return PRIOR_VARIANCE - 1 + tf.reduce_sum(each, 0)


@config.register
class Covariances(FixedLayer):
    """From blocks of features to the covariances `[n, m]` with the inducing examples."""

    @classmethod
    def of(cls, inducing: Blocks, units: Units, weights: np.ndarray, sharpness: float) -> Self:
        points, norms = units(inducing)
        held = {"shares": weights, "sharpness": sharpness, "norms": norms} | units._asdict()
        held |= {f"points_{index}": own for index, own in enumerate(points)}
        return cls.holding({name: np.asarray(values) for name, values in held.items()})

    def call(self, blocks: Blocks) -> tf.Tensor:
        points = [getattr(self, f"points_{index}") for index in range(len(blocks))]
        distances = squared_distances(*Units(self.shift, self.factor)(blocks), points, self.norms)
        return covariance(distances, self.shares, self.sharpness)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return None, self.norms.shape[1]


@config.register
class Posterior(FixedLayer):
    """From covariances to `[n, 2 * outputs]`: the means, and then their deviations."""

    def call(self, covariances: tf.Tensor) -> tf.Tensor:
        mean, explained = covariances @ self.coefficients, tf.square(covariances @ self.root)
        variance = tf.nn.relu(PRIOR_VARIANCE - tf.reduce_sum(explained, 1, keepdims=True))
        return tf.concat([mean, tf.tile(tf.sqrt(variance + LEAST_VARIANCE), [1, mean.shape[1]])], 1)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return None, 2 * self.coefficients.shape[1]
