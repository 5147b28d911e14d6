"""Pads inputs whose sizes a network refuses, as a U-Net does odd ones, and crops its outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import tracing
from bayesconv.engine.runner import Piece, Runner
from bayesconv.ops.axes import shape_of
from bayesconv.predictors.sizes import STRIDES, Shapes, replaced, rounded_up
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.frame import Frame
from bayesconv.utils.progress import SILENT, Bar
from bayesconv.utils.types import Arrays, Tensors

# Multiples of the `STRIDES` of poolings by 2, 3 and 5. Nothing is run at them, only traced.
_BASES = (512, 576, 640)


class Padding(NamedTuple):
    """Zeros at the far ends, up to a multiple of the network's total stride along each axis.

    Attributes:
        ratios: For each axis, the `Shapes.ratios` of the outputs.
    """

    shapes: Shapes
    strides: list[int]
    ratios: list[list[Fraction]]

    def blank(self) -> Arrays:
        """One padded example. A size that is left open stands at some multiple."""
        sizes = (size or _BASES[0] for size in self.shapes.sizes)
        return self.shapes.blank(tuple(map(rounded_up, sizes, self.strides)))

    def added(self, x: Arrays) -> list[Any]:
        """How many positions each axis gains."""
        sizes = shape_of(a) if tf.is_tensor(a := self.shapes.spatial(x)) else a.shape
        pairs = zip(sizes[self.shapes.axes], self.strides, strict=True)
        return [rounded_up(size, stride) - size for size, stride in pairs]

    def padded(self, x: Arrays) -> Arrays:
        added = self.added(x)

        def pad(a: Any) -> Any:
            if not tf.is_tensor(a):
                return np.pad(a, self.shapes.shape([(0, 0)] * a.ndim, [(0, n) for n in added]))
            # After a `tf.pad` of open sizes, TFLite would no longer know the number of channels.
            for axis, count in enumerate(added, self.shapes.first):
                a = tf.concat(
                    [a, tf.zeros(replaced(tuple(shape_of(a)), axis, count), a.dtype)], axis
                )
            return a

        return self.shapes.map(pad, x)

    def cropped(self, y: Tensors, added: list[Any]) -> Tensors:
        """Outputs `[draws, n, ...]` without the positions that only the padding gave."""
        leaves = keras.tree.flatten(y)
        for index, (leaf, *ratios) in enumerate(zip(leaves, *self.ratios, strict=True)):
            draws, *shape = shape_of(leaf)
            each = zip(shape[self.shapes.axes], added, ratios, strict=True)
            sizes = [size - count * r.numerator // r.denominator for size, count, r in each]
            leaves[index] = tf.slice(
                leaf, [0] * leaf.shape.rank, [draws, *self.shapes.shape(shape, sizes)]
            )
        return keras.tree.pack_sequence_as(y, leaves)


def find(runner: Runner, shapes: Shapes) -> Padding | None:
    """None for a network that takes every size, or only one, or whose outputs have no positions."""
    rank = len(shapes.sizes)
    base = next((size for size in _BASES if shapes.outputs(runner, (size,) * rank)), None)
    if base is None or all(shapes.outputs(runner, (base + n,) * rank) for n in (1, 2)):
        return None
    sizes = (base,) * rank

    def stride(axis: int) -> int | None:
        def takes(step: int) -> bool:
            return all(
                shapes.outputs(runner, replaced(sizes, axis, base + n * step)) for n in (1, 2)
            )

        return next((step for step in STRIDES if base % step == 0 and takes(step)), None)

    if not all(strides := list[Any](map(stride, range(rank)))):
        return None
    return Padding(shapes, strides, [shapes.ratios(runner, sizes, axis) for axis in range(rank)])


def needed(runner: Runner, x: Arrays, channel_axis: int, found: TraceCache) -> Padding | None:
    """The padding for inputs like `x`, if the network refuses them as they are."""

    def search() -> Padding | None:
        try:
            runner.trace(x)
        except (ValueError, tf.errors.InvalidArgumentError):
            shapes = Shapes(tracing.specs_of(x), channel_axis)
            if (padding := find(runner, shapes)) is None:
                raise
            return padding
        return None

    return found.get(("padding", tracing.signature(x)), search)


@dataclass(frozen=True)
class Padded(Runner):
    """Another runner, which is given padded inputs wherever it needs them."""

    _inner: Runner
    _channel_axis: int
    _found: TraceCache

    @classmethod
    def of(cls, runner: Runner, channel_axis: int, found: TraceCache) -> "Padded":
        return cls(runner.program, runner.values, runner, channel_axis, found)

    def _padding(self, x: Arrays) -> Padding | None:
        return needed(self._inner, x, self._channel_axis, self._found)

    @property
    def size(self) -> int:
        return self._inner.size

    def trace(self, x: Arrays) -> tracing.Trace:
        return self._inner.trace(padding.blank() if (padding := self._padding(x)) else x)

    def masks(self, x: Arrays) -> Arrays | None:
        return None if self._padding(x) else self._inner.masks(x)

    def pieces(
        self, x: Arrays, batch_size: int | None = None, bar: Bar = SILENT
    ) -> Iterator[Piece]:
        if (padding := self._padding(x)) is None:
            return self._inner.pieces(x, batch_size, bar)
        pieces = self._inner.pieces(padding.padded(x), batch_size, bar)
        return ((first, rows, padding.cropped(y, padding.added(x))) for first, rows, y in pieces)


def cropped(frame: Frame, pieces: Iterator[Piece], x: Arrays) -> Iterator[Piece]:
    """The outputs of framed inputs, at the positions of `x` itself."""
    for first, rows, y in pieces:
        yield first, rows, keras.tree.map_structure(lambda a: frame.cropped(a, x), y)


@dataclass(frozen=True)
class Framed(Runner):
    """Another runner, which is given its inputs in the frame that it was trained in."""

    _inner: Runner
    _frame: Frame

    @classmethod
    def of(cls, runner: Runner, frame: Frame) -> "Framed":
        return cls(runner.program, runner.values, runner, frame)

    @property
    def size(self) -> int:
        return self._inner.size

    def trace(self, x: Any) -> tracing.Trace:
        shape = self._frame.shape([1, *x.shape[1:]])
        dtype = "float64" if x.dtype == "float64" else "float32"
        return self._inner.trace(np.broadcast_to(np.zeros((), dtype), shape))

    def pieces(
        self, x: Arrays, batch_size: int | None = None, bar: Bar = SILENT
    ) -> Iterator[Piece]:
        return cropped(self._frame, self._inner.pieces(self._frame(x), batch_size, bar), x)
