"""The Mahalanobis distance of features from the nearest class (Lee et al. 2018)."""

import collections
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.utils import checks
from bayesconv.utils.reservoir import Reservoir
from bayesconv.utils.types import Array

# Bounds the rows that are kept to estimate the shrinkage (Ledoit and Wolf 2004).
_SAMPLE = 2048
# Bounds the covariance's condition number to about 1,000 times its channels, for float32's sake.
_LEAST_SHRINKAGE = 1e-3
# Keeps the logarithm and the whitening finite for constant features.
_TINY = 1e-12


class Cloud(NamedTuple):
    """Gaussians with one covariance, which `(features - mean) @ whitening` makes the identity.

    Attributes:
        centres: The classes' means in those coordinates, `[classes, channels]`.
    """

    mean: Array
    whitening: Array
    centres: Array


def log_distance(cloud: Cloud, features: tf.Tensor) -> tf.Tensor:
    """The log of the least squared distance per channel, for `[..., channels]`."""
    rows = tf.reshape(features - cloud.mean, [-1, features.shape[-1]]) @ cloud.whitening
    # |r - c|² = |r|² + |c|² - 2 r·c, so one product serves all the centres.
    offsets = tf.reduce_sum(tf.square(cloud.centres), 1)
    offsets -= 2 * tf.matmul(rows, cloud.centres, transpose_b=True)
    squared = tf.reduce_sum(tf.square(rows), 1) + tf.reduce_min(offsets, 1)
    logs = tf.math.log(tf.maximum(squared / features.shape[-1], _TINY))
    return tf.reshape(logs, tf.shape(features)[:-1])


class CloudFit:
    """Fits a `Cloud` to rows that come in batches, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Any] = collections.Counter()
        self._sums: dict[Any, Any] = collections.defaultdict(float)
        self._sample = Reservoir()

    def add(self, rows: np.ndarray, labels: np.ndarray | None = None) -> None:
        labels = np.zeros(len(rows), int) if labels is None else labels
        if not self._counts:
            # Sums about a value near the mean lose no digits.
            self._origin, self._scatter = rows.mean(0, "float64"), np.zeros([rows.shape[1]] * 2)
        self._sample.add((rows, labels), _SAMPLE)
        shifted = rows - self._origin
        self._scatter += shifted.T @ shifted
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
            self._counts[label] += count
            self._sums[label] += shifted[labels == label].sum(0)

    def finish(self) -> Cloud:
        from sklearn.covariance import ledoit_wolf_shrinkage, shrunk_covariance

        counts, total = np.array(list(self._counts.values())), self._counts.total()
        if total == len(counts):
            rule = f"hold more examples than there are classes, {len(counts)}"
            raise checks.refuse("x", rule, f"{total} examples")
        means = {label: self._sums[label] / count for label, count in self._counts.items()}
        centres = np.array(list(means.values()))
        covariance = (self._scatter - centres.T * counts @ centres) / (total - len(counts))
        rows, labels = self._sample.rows
        residuals = rows - self._origin - [means[label] for label in labels]
        # The estimate's error, and with it the best shrinkage, falls as one over the rows' number.
        shrinkage = ledoit_wolf_shrinkage(residuals, assume_centered=True) * len(rows) / total
        shrunk = shrunk_covariance(covariance, float(np.clip(shrinkage, _LEAST_SHRINKAGE, 1)))
        variances, basis = np.linalg.eigh(shrunk)
        whitening = basis / np.sqrt(np.maximum(variances, _TINY))
        return Cloud(*map(np.float32, (self._origin, whitening, centres @ whitening)))
