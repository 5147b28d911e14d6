"""Prediction of images or volumes too large for one pass, tile by tile under the same draws."""

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from tqdm import tqdm

from bayesconv.engine.snapshot import Piece, Snapshot
from bayesconv.ops.args import Ints, prepare_tuple_argument
from bayesconv.predictors.receptive_field import Axis, Shapes, Sizes, rounded_up
from bayesconv.utils import checks, data
from bayesconv.utils.types import Arrays


class Cut(NamedTuple):
    """One tile along one axis: what it reads, what of that it keeps, and where that goes."""

    read: slice
    keep: slice
    place: slice


class Line(NamedTuple):
    """The tiles along one axis: their length, and how much of their inner edges is discarded."""

    tile: int
    margin: int
    cuts: list[Cut]


def _line(size: int, tile: int, margin: int | None, axis: Axis) -> Line:
    """Tiles that start at multiples of the stride, on an input that is padded to such a one."""
    stride, padded = axis.stride, max(rounded_up(size, axis.stride), axis.fixed or 0)
    tile = axis.fixed or max(tile - tile % stride, stride)
    if margin is None:
        is_possible = axis.reach < math.inf and (not axis.fixed or 2 * axis.reach + stride <= tile)
        margin = int(axis.reach) if is_possible else tile // 4
    if 2 * margin + stride > tile:
        if axis.fixed:
            margin = (tile - stride) // 2
        else:
            tile = rounded_up(2 * margin + max(margin, stride), stride)
    tile = min(tile, padded)
    step = max((tile - 2 * margin) // stride, 1) * stride
    cuts, done = [], 0
    for start in [*range(0, padded - tile, step), padded - tile]:
        stop = size if start + tile == padded else min(start + tile - margin, size)
        keep = slice(done - start, stop - start)
        cuts.append(Cut(slice(start, start + tile), keep, slice(done, stop)))
        done = stop
    return Line(tile, margin, cuts)


def sizes_of(shapes: Shapes, tile: Ints) -> Sizes:
    return tuple(prepare_tuple_argument(tile, len(shapes.sizes), "tile"))


def margins_of(shapes: Shapes, tiles: Sizes, margin: Ints | None) -> tuple[int | None, ...]:
    if margin is None:
        return (None,) * len(tiles)
    margins = prepare_tuple_argument(margin, len(tiles), "margin", minimum=0)
    if any(2 * m >= t for m, t, size in zip(margins, tiles, shapes.sizes, strict=True) if size > t):
        raise checks.refuse("margin", f"be less than half of the tile, {tiles}", margin)
    return tuple(margins)


def _padded(part: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.pad(part, [(0, a - b) for a, b in zip(like.shape, part.shape, strict=True)])


class Tiling:
    """How inputs of one shape are cut up, for a network that does this along its `axes`.

    Attributes:
        piece: One example of the shape that the network will be given.
    """

    def __init__(
        self, shapes: Shapes, tiles: Sizes, margins: tuple[int | None, ...], axes: list[Axis]
    ) -> None:
        self._shapes, self._axes = shapes, axes
        self._lines = list(map(_line, shapes.sizes, tiles, margins, axes))
        self.piece = shapes.blank(tuple(line.tile for line in self._lines))

    def warn_of_seams(self) -> None:
        pairs = list(zip(self._lines, self._axes, strict=True))
        if all(len(line.cuts) == 1 or line.margin >= axis.reach for line, axis in pairs):
            return
        reach, margin = tuple(a.reach for a in self._axes), tuple(e.margin for e in self._lines)
        remedy = "Leave `margin` out. A network of a fixed size also needs `None` in its `Input`."
        if math.inf in reach:
            remedy = (
                "Its outputs depend on a whole tile, or on their place in it. Use larger tiles, "
                "with `None` in its `Input`, and no pooling or normalisation over whole images."
            )
        warnings.warn(
            f"The tiles will differ from one pass: the network sees {reach} positions far, and the "
            f"margin is {margin}. {remedy}",
            stacklevel=4,
        )

    def pieces(self, snapshot: Snapshot, x: Arrays, bar: tqdm) -> Iterator[Piece]:
        """Like `Snapshot.pieces`, for one example at a time."""
        shapes, specs = self._shapes, snapshot.trace(self.piece).outputs
        lead, flat = (slice(None),) * shapes.first, keras.tree.flatten(specs)
        grid = list(itertools.product(*(line.cuts for line in self._lines)))
        draws = max(1, snapshot.plan(self.piece, 1)[0] // len(grid))
        for start, count in data.spans(snapshot.source.size, draws):
            chunk = snapshot.chunk(start, count)
            for row in range(data.count(x)):
                example = data.take(x, slice(row, row + 1))
                whole = [
                    np.empty(
                        [count, *shapes.shape([1, *spec.shape[1:]], shapes.sizes)],
                        spec.dtype.as_numpy_dtype,
                    )
                    for spec in flat
                ]
                for cuts in grid:
                    read, keep, place = zip(*cuts, strict=True)
                    part = data.take(example, lead + read)
                    y = snapshot.run(keras.tree.map_structure(_padded, part, self.piece), chunk)
                    for target, found in zip(whole, keras.tree.flatten(y), strict=True):
                        target[:, *lead, *place] = np.asarray(found)[:, *lead, *keep]
                outputs = keras.tree.pack_sequence_as(specs, whole)
                yield slice(start, start + count), slice(row, row + 1), outputs
                bar.update(count)
