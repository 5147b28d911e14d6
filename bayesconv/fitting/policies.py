"""Random changes of an example that may leave its answer alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.utils.arrays import widen

# The largest shift, as a share of an axis: the usual 4 of CIFAR's 32 pixels (He et al. 2016) hide
# too much of a centred object. And the largest factor of a zoom or a change of contrast.
_SHIFT, _FACTOR = 1 / 14, 1.15


class Policy(NamedTuple):
    """Which changes a member's examples get.

    Attributes:
        shifts: Moves each axis by whole positions.
        warps: Zooms each axis, and scales the values about their mean.
        mirrors: Reverses the last spatial axis of half the examples.
    """

    name: str
    shifts: bool = False
    warps: bool = False
    mirrors: bool = False


# Checkpoints number them in this order.
POLICIES = (
    Policy("none"),
    Policy("shift", shifts=True),
    Policy("warp", shifts=True, warps=True),
    Policy("mirror and shift", shifts=True, mirrors=True),
    Policy("mirror and warp", shifts=True, warps=True, mirrors=True),
)


def candidates(rank: int) -> list[int]:
    """The numbers of the policies for so many spatial axes. Time has a direction."""
    return [number for number, each in enumerate(POLICIES) if rank > 1 or not each.mirrors]


class Changes(NamedTuple):
    """One change for each of `n` examples.

    Attributes:
        places: For each spatial axis, `[n, size]`: where in the original each position is read.
        gains: `[n]`, the factors on the contrast.
    """

    places: list[np.ndarray]
    gains: np.ndarray

    @classmethod
    def drawn(
        cls, policies: Sequence[Policy], sizes: Sequence[int], random: np.random.Generator
    ) -> "Changes":
        """A change for each example, under its own policy."""
        shifts, warps, mirrors = np.array([each[1:] for each in policies]).T[..., None]

        def factors() -> np.ndarray:
            return _FACTOR ** (warps * random.uniform(-1, 1, warps.shape))

        places = []
        for size in sizes:
            most, middle = round(_SHIFT * size), (size - 1) / 2
            offsets = shifts * random.integers(-most, most + 1, shifts.shape)
            zoomed = middle + (np.arange(size) - middle) * factors()
            places.append(np.clip(zoomed + offsets, 0, size - 1))
        is_mirrored = mirrors & (random.random(mirrors.shape) < 0.5)
        places[-1] = np.where(is_mirrored, places[-1][:, ::-1], places[-1])
        return cls(places, factors()[:, 0])

    def of_inputs(self, x: tf.Tensor, first: int) -> tf.Tensor:
        """`[n, ...]`, whose spatial axes begin at `first`, by linear interpolation."""
        x = widen(x) if x.dtype.is_floating else tf.cast(x, tf.float32)
        for axis, places in enumerate(self.places, first):
            below, shape = np.floor(places), np.ones(x.shape.rank, int)
            shape[[0, axis]] = places.shape
            low = _read(x, below, axis)
            if (share := places - below).any():
                low += share.reshape(shape) * (_read(x, np.ceil(places), axis) - low)
            x = low
        mean = tf.reduce_mean(x, range(first, first + len(self.places)), keepdims=True)
        return x + (self.gains - 1).reshape(-1, *[1] * (x.shape.rank - 1)) * (x - mean)

    def of_masks(self, y: tf.Tensor, first: int) -> tf.Tensor:
        """Targets or weights at the inputs' positions, each from the nearest one."""
        for axis, places in enumerate(self.places, first):
            y = _read(y, np.round(places), axis)
        return y


def _read(a: tf.Tensor, places: np.ndarray, axis: int) -> tf.Tensor:
    return tf.gather(a, places.astype("int32"), axis=axis, batch_dims=1)
