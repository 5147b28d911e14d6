"""Random changes of an example that may leave its answer alone."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesconv.ops import execution
from bayesconv.utils.arrays import widen
from bayesconv.utils.types import Array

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
        shares = [np.float32(places % 1) if (places % 1).any() else None for places in self.places]
        below = [np.floor(places).astype("int32") for places in self.places]
        return _traced(execution.current())(x, first, below, shares, np.float32(self.gains))

    def of_masks(self, y: tf.Tensor, first: int) -> tf.Tensor:
        """Targets or weights at the inputs' positions, each from the nearest one."""
        for axis, places in enumerate(self.places, first):
            y = _read(y, np.round(places).astype("int32"), axis)
        return y


def _read(a: tf.Tensor, places: Array, axis: int) -> tf.Tensor:
    return tf.gather(a, places, axis=axis, batch_dims=1)


def _changed(x: tf.Tensor, first: int, below: list, shares: list, gains: tf.Tensor) -> tf.Tensor:
    """Along each axis a place lies its share of the way from the position `below` to the next."""
    x = widen(x) if x.dtype.is_floating else tf.cast(x, tf.float32)
    for axis, (places, share) in enumerate(zip(below, shares, strict=True), first):
        low, shape = _read(x, places, axis), np.ones(x.shape.rank, int)
        if share is not None:
            shape[[0, axis]] = places.shape
            high = _read(x, places + tf.cast(share > 0, tf.int32), axis)
            low += tf.reshape(tf.cast(share, x.dtype), shape) * (high - low)
        x = low
    mean = tf.reduce_mean(x, range(first, first + len(below)), keepdims=True)
    return x + tf.reshape(tf.cast(gains - 1, x.dtype), [-1, *[1] * (x.shape.rank - 1)]) * (x - mean)


@functools.cache
def _traced(here: execution.Execution) -> Callable[..., tf.Tensor]:
    """One call, in the place of dozens of eager ops for every step."""
    return here.graph(_changed, here.compiles)
