"""Turns an output's moments into a few fixed points, which a likelihood mixes as it would draws."""

import numpy as np
import tensorflow as tf

from bayesconv.inference.propagation.gaussian import Moments
from bayesconv.likelihoods import Likelihood
from bayesconv.likelihoods.classification import Classification
from bayesconv.ops.axes import shape_of


def number_of_points(likelihood: Likelihood, spec: tf.TensorSpec) -> int:
    """Points cost little beside a network, unless there is an output at every position."""
    if spec.shape.rank <= 2:
        return 128
    has_few_classes = isinstance(likelihood, Classification) and spec.shape[likelihood.axis] <= 4
    return 16 if has_few_classes else 32


def lay_points(count: int, channels: int, correlation: np.ndarray | None, seed: int) -> np.ndarray:
    """Evenly spread standard normal points in opposite pairs, `[count, channels]`.

    Each channel has a variance of exactly 1. With up to `count / 2` channels they have exactly this
    correlation, or none; with more, along its main directions.
    """
    from scipy.stats import norm, qmc

    pairs = count // 2
    half = norm.ppf(qmc.LatinHypercube(channels, scramble=False, seed=seed).random(pairs) / 2)
    half *= np.random.default_rng(seed).choice([-1, 1], half.shape)
    half[:, :pairs] = np.linalg.qr(half[:, :pairs])[0] * np.sqrt(pairs)
    if correlation is not None:
        values, basis = np.linalg.eigh(correlation)
        half = half @ (basis * np.sqrt(np.maximum(values, 0))).T[::-1]
    half /= np.sqrt(np.mean(half**2, 0))
    return np.concatenate([half, -half])


def at_points(output: Moments, points: np.ndarray, axis: int) -> tf.Tensor:
    """`[points, n, ...]`, for an output with its channels on `axis`."""
    mean, variance = output
    shape = [len(points)] + [1] * mean.shape.rank
    shape[axis + (axis > 0)] = -1
    deviation = tf.zeros_like(mean) if variance is None else tf.sqrt(variance)
    # The ONNX converter would misplace a broadcast between different ranks.
    mean, deviation = (tf.reshape(each, [1, *shape_of(each)]) for each in (mean, deviation))
    return mean + deviation * tf.constant(points.reshape(shape), mean.dtype)
