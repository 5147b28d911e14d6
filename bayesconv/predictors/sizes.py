"""Finds by trial which spatial sizes a network takes, and which sizes its outputs then have."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.runner import Runner
from bayesconv.utils.types import Arrays

Sizes = tuple[int, ...]

# The total strides that are tried: those of poolings by 2, with up to two by 3 or one by 5.
STRIDES = sorted(2**n * odd for n in range(10) for odd in (1, 3, 5, 9) if 2**n * odd <= 512)


def rounded_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def replaced(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


class Shapes:
    """Inputs like `x`, which may be specs, at other spatial sizes.

    An input is spatial if it has the same positions as the largest input. Any other, such as a
    vector, stays whole.

    Attributes:
        first: The first spatial axis.
        axes: All the spatial axes.
        sizes: The spatial sizes of `x` itself.
    """

    def __init__(self, x: Arrays, channel_axis: int) -> None:
        self.x, self.first = x, 2 if channel_axis == 1 else 1
        self.axes = slice(2, None) if channel_axis == 1 else slice(1, -1)
        each = [tuple(a.shape)[self.axes] for a in keras.tree.flatten(x)]
        # An open size counts as larger than any fixed one.
        self.sizes = max(each, key=lambda sizes: (len(sizes), math.prod(s or 2**20 for s in sizes)))
        self._is_spatial = [sizes == self.sizes for sizes in each]

    def shape(self, like: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        shape = list(like)
        shape[self.axes] = sizes
        return shape

    def spatial(self, x: Arrays) -> Any:
        """The first of the spatial inputs in `x`."""
        return keras.tree.flatten(x)[self._is_spatial.index(True)]

    def map(self, function: Callable[..., Any], x: Arrays, *others: Arrays) -> Arrays:
        """`x` with `function` applied to its spatial inputs, beside those of any `others`."""
        each = zip(self._is_spatial, *map(keras.tree.flatten, (x, *others)), strict=True)
        return keras.tree.pack_sequence_as(
            x, [function(*a) if is_so else a[0] for is_so, *a in each]
        )

    def blank(self, sizes: Sizes) -> Arrays:
        """One example, which takes no memory."""

        def zeros(a: Any, shape: list[int] | None = None) -> np.ndarray:
            dtype = a.dtype.as_numpy_dtype if isinstance(a.dtype, tf.DType) else a.dtype
            return np.broadcast_to(np.zeros((), dtype), shape or [1, *a.shape[1:]])

        x = self.map(lambda a: zeros(a, self.shape([1, *a.shape[1:]], sizes)), self.x)
        return keras.tree.map_structure(zeros, x)

    def outputs(self, runner: Runner, sizes: Sizes) -> list[Sizes]:
        """Each output's spatial sizes; none unless the network takes these, and all have some."""
        try:
            trace = runner.trace(self.blank(sizes))
        except (ValueError, tf.errors.InvalidArgumentError):
            return []
        spatial = [tuple(spec.shape)[self.axes] for spec in keras.tree.flatten(trace.outputs)]
        return (
            spatial
            if sizes and all(len(each) == len(sizes) and all(each) for each in spatial)
            else []
        )

    def keeps(self, runner: Runner, sizes: Sizes) -> bool:
        """Whether the network takes inputs of these sizes, and gives outputs of the same."""
        return set(self.outputs(runner, sizes)) == {sizes}

    def ratios(self, runner: Runner, sizes: Sizes, axis: int) -> list[Fraction]:
        """For each output, how many positions it gains with one more of the input, along an axis.

        For a network that takes no other size it is a guess: the next power of 2.
        """
        lengths = [each[axis] for each in self.outputs(runner, sizes)]
        if twice := self.outputs(runner, replaced(sizes, axis, 2 * sizes[axis])):
            return [Fraction(b[axis] - a, sizes[axis]) for a, b in zip(lengths, twice, strict=True)]
        exact = [Fraction(size, sizes[axis]) for size in lengths]
        return [
            r if 1 in r.as_integer_ratio() else Fraction(2) ** math.ceil(math.log2(r))
            for r in exact
        ]

    def nearest(self, runner: Runner, tile: Sizes) -> Sizes:
        """Sizes that the network takes: `tile`, or else the first that rounding it up gives."""
        rounded = (tuple(rounded_up(size, stride) for size in tile) for stride in STRIDES)
        if found := next((s for s in dict.fromkeys(rounded) if self.outputs(runner, s)), None):
            return found
        specs = keras.tree.flatten(runner.trace(self.blank(tile)).outputs)
        raise ValueError(
            "`tile` needs a network whose outputs follow the spatial shape of its inputs. "
            f"Received: outputs of shapes {[tuple(spec.shape) for spec in specs]} for tile={tile}"
        )
