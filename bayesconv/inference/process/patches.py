"""Features of images and volumes, from kernels that are whitened patches (Coates et al. 2011)."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bayesconv.inference.process import grids
from bayesconv.inference.process.fixed import FixedLayer, convolved
from bayesconv.utils import config

# By rank: the side of a patch, the number of kernels, the positions to which a larger example is
# averaged down, and the sides of the grids over which responses are pooled.
_SIDE, _KERNELS, _POSITIONS = {2: 5, 3: 3}, {2: 128, 3: 96}, {2: 48**2, 3: 20**3}
_GRIDS = {2: (4, 2, 1), 3: (3, 2, 1)}
# Are added to a patch's variance, and to each eigenvalue of the patches' covariance.
_CONTRAST_FLOOR, _WHITENING_FLOOR = 0.01, 0.1
# With many channels a patch shrinks to so many values, since its whitening costs their cube.
_MOST_VALUES = 1024
# A response counts from so many deviations on.
_THRESHOLD = 0.5
# The whitening is measured on so many patches, from so many examples.
_PATCHES, _SOURCES = 8192, 256


def _coarse(x: tf.Tensor) -> tf.Tensor:
    return grids.means(x, grids.fitting(x.shape[1:-1], _POSITIONS[x.shape.rank - 2]))


def _patches(x: np.ndarray, sides: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """`[patches, values]`, each with a mean of 0 and a contrast of about 1."""
    every = np.lib.stride_tricks.sliding_window_view(x, (1, *sides, x.shape[-1]))
    places = tuple(random.integers(size, size=_PATCHES) for size in every.shape[: x.ndim])
    patches = every[places].reshape(_PATCHES, -1).astype(float)
    patches -= patches.mean(1, keepdims=True)
    return patches / np.sqrt(patches.var(1, keepdims=True) + _CONTRAST_FLOOR)


@config.register
class PatchFeatures(FixedLayer):
    """From images or volumes, channels last, to blocks of features, each `[n, features]`."""

    @classmethod
    def drawn(cls, x: np.ndarray, random: np.random.Generator) -> Self:
        """For standardised examples like `x`."""
        x, rank = _coarse(tf.constant(x[:_SOURCES])).numpy(), x.ndim - 2
        side = np.clip(int((_MOST_VALUES / x.shape[-1]) ** (1 / rank)), 1, _SIDE[rank])
        patches = _patches(x, sides := np.minimum(x.shape[1:-1], side).tolist(), random)
        centred = patches - patches.mean(0)
        # Whitening both a patch and a kernel is the inverse covariance, applied to the kernel
        # alone.
        covariance = centred.T @ centred / _PATCHES + _WHITENING_FLOOR * np.eye(centred.shape[1])
        contrast = patches.var(1) + 1e-12
        chosen = random.choice(_PATCHES, _KERNELS[rank], False, contrast / contrast.sum())
        kernels = np.linalg.solve(covariance, centred[chosen].T)
        kernels /= (centred @ kernels).std(0) + 1e-6
        shaped = kernels.reshape(*sides, x.shape[-1], -1)
        return cls.holding({"kernels": shaped, "offsets": patches.mean(0) @ kernels})

    def call(self, x: tf.Tensor) -> list[tf.Tensor]:
        x, rank = _coarse(x), x.shape.rank - 2
        box = tf.fill([*self.kernels.shape[:-1], 1], 1 / math.prod(self.kernels.shape[:-1]))
        mean, square = (convolved(each, box, rank) for each in (x, x * x))
        contrast = tf.sqrt(tf.nn.relu(square - mean * mean) + _CONTRAST_FLOOR)
        responses = convolved(x, self.kernels, rank) * (1 / contrast)
        finest, *others = (np.minimum(mean.shape[1:-1], side).tolist() for side in _GRIDS[rank])
        # Both signs count: relu(r - t) is max(r, t) - t, and relu(-r - t) is -t - min(r, -t).
        high, low = self.offsets + _THRESHOLD, self.offsets - _THRESHOLD
        maps = tf.maximum(responses, high), tf.minimum(responses, low), contrast, tf.abs(mean)
        above, below, *removed = (grids.means(each, finest) for each in maps)
        # What was taken out of the patches is put back, so that a change of level is noticed.
        pooled = tf.concat([above - high, low - below, *removed], -1)
        blocks = pooled, *(grids.means(pooled, grid) for grid in others)
        return [*(grids.flat(tf.sqrt(tf.nn.relu(each) + 1e-3)) for each in blocks), grids.values(x)]

    def compute_output_shape(self, input_shape: Any) -> list[Any]:
        return [(input_shape[0], None)] * (len(_GRIDS[len(input_shape) - 2]) + 1)
