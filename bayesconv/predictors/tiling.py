"""Prediction of images or volumes too large for one pass, tile by tile under the same draws."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import keras
import numpy as np

from bayesconv.engine import tracing
from bayesconv.engine.runner import Piece, Runner
from bayesconv.ops.args import prepare_tuple_argument
from bayesconv.predictors.receptive_field import Axis, measure
from bayesconv.predictors.sizes import Shapes, Sizes, rounded_up
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.progress import Bar
from bayesconv.utils.types import Arrays, Ints, Tensors


class Cut(NamedTuple):
    """One tile along one axis: the input it reads; for each output, the part kept and its place."""

    read: slice
    keep: list[slice]
    place: list[slice]


class Line(NamedTuple):
    """The tiles along one axis: their length, the margin at their inner edges, and their span."""

    tile: int
    margin: int
    padded: int
    cuts: list[Cut]


def _line(size: int, tile: int, margin: int | None, axis: Axis, is_taken: bool) -> Line:
    """Tiles that start at multiples of the stride.

    The input is padded to such a multiple, unless it `is_taken` as it is. Each tile then has its
    remainder.
    """
    stride, odd = axis.stride, size % axis.stride * is_taken
    padded = size if is_taken else max(rounded_up(size, stride), axis.fixed or 0)
    tile = axis.fixed or max(tile - tile % stride, stride)
    overlap = axis.lost + stride * bool(odd)
    if margin is None:
        is_possible = axis.reach < math.inf and (
            not axis.fixed or 2 * axis.reach + overlap + stride <= tile
        )
        # Where no margin can be exact, half of each tile is kept.
        margin = int(axis.reach) + stride * bool(odd) if is_possible else tile // 4
    margin = rounded_up(margin, max(ratio.denominator for ratio in axis.ratios))
    if (waste := 2 * margin + overlap) + stride > tile:
        if axis.fixed:
            margin = max((tile - overlap - stride) // 2, 0)
        else:
            # At least a third of the enlarged tile is kept.
            tile = rounded_up(waste + max(waste // 2, stride), stride)
    tile = min(tile + odd, padded)
    step = max((tile - odd - 2 * margin - overlap) // stride, 1) * stride
    starts, cuts = [*range(0, padded - tile, step), padded - tile], []
    for start, after in zip(starts, [*starts[1:], None], strict=True):
        # A tile's part ends where the next one's outputs are sound.
        first, stop = start + margin * bool(start), None if after is None else after + margin
        places = [slice(int(first * r), stop and int(stop * r)) for r in axis.ratios]
        keeps = [
            slice(int((first - start) * r), stop and int((stop - start) * r)) for r in axis.ratios
        ]
        cuts.append(Cut(slice(start, start + tile), keeps, places))
    return Line(tile, margin, padded, cuts)


def sizes_of(shapes: Shapes, tile: Ints) -> Sizes:
    return tuple(prepare_tuple_argument(tile, len(shapes.sizes), "tile"))


def _margins_of(shapes: Shapes, tiles: Sizes, margin: Ints | None) -> tuple[int | None, ...]:
    if margin is None:
        return (None,) * len(tiles)
    margins = prepare_tuple_argument(margin, len(tiles), "margin", minimum=0)
    if any(2 * m >= t for m, t, size in zip(margins, tiles, shapes.sizes, strict=True) if size > t):
        raise checks.refuse("margin", f"be less than half of the tile, {tiles}", margin)
    return tuple(margins)


def _read(where: tuple[slice, ...], x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A part of `x`, with zeros beyond its ends."""
    return np.pad(x[where], [(0, a - b) for a, b in zip(like.shape, x[where].shape, strict=True)])


class Tiling:
    """How inputs of one shape are cut up, for a network whose strides and reach are in `axes`.

    Attributes:
        piece: One example of the shape that the network will be given.
    """

    def __init__(
        self,
        runner: Runner,
        shapes: Shapes,
        tiles: Sizes,
        margins: tuple[int | None, ...],
        axes: list[Axis],
    ) -> None:
        self._shapes, self._axes = shapes, axes
        takes = shapes.keeps if any(axis.keeps_size for axis in axes) else shapes.outputs
        is_taken = not any(axis.fixed for axis in axes) and bool(takes(runner, shapes.sizes))
        self._lines = list(
            map(partial(_line, is_taken=is_taken), shapes.sizes, tiles, margins, axes)
        )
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
            stacklevel=5,
        )

    def pieces(self, x: Arrays, runner: Runner, bar: Bar) -> Iterator[Piece]:
        """Like `Runner.pieces`, for one example at a time."""
        grid = list(itertools.product(*(line.cuts for line in self._lines)))
        draws = max(1, runner.plan(self.piece, 1)[0] // len(grid))
        for start, count in data.spans(runner.size, draws):
            run = runner.under(start, count)
            for row in range(data.count(x)):
                rows = slice(row, row + 1)
                yield start, rows, self._stitched(run, data.take(x, rows), grid)
                bar.update(count)

    def _whole(self, part: np.ndarray, index: int) -> tuple[np.ndarray, list[slice]]:
        """Room for output `index` of the padded input, and the part of it that is wanted."""
        sizes, wanted = [], []
        lengths = part.shape[1:][self._shapes.axes]
        for length, size, line, axis in zip(
            lengths, self._shapes.sizes, self._lines, self._axes, strict=True
        ):
            sizes.append(length + int((line.padded - line.tile) * axis.ratios[index]))
            wanted.append(slice(sizes[-1] - int((line.padded - size) * axis.ratios[index])))
        return np.empty([len(part), *self._shapes.shape(part.shape[1:], sizes)], part.dtype), wanted

    def _stitched(self, run: Callable[[Arrays], Tensors], x: Arrays, grid: list[Any]) -> Arrays:
        lead, wholes = (slice(None),) * self._shapes.first, list[Any]()
        for cuts in grid:
            read = (*lead, *(cut.read for cut in cuts))
            y = run(self._shapes.map(partial(_read, read), x, self.piece))
            parts = list(map(np.asarray, keras.tree.flatten(y)))
            wholes = wholes or list(map(self._whole, parts, itertools.count()))
            for index, ((whole, _), part) in enumerate(zip(wholes, parts, strict=True)):
                keep, place = zip(
                    *((cut.keep[index], cut.place[index]) for cut in cuts), strict=True
                )
                whole[:, *lead, *place] = part[:, *lead, *keep]
        return keras.tree.pack_sequence_as(
            y, [whole[:, *lead, *wanted] for whole, wanted in wholes]
        )


def choose(
    runner: Runner, shapes: Shapes, tile: Ints, margin: Ints | None, measured: TraceCache
) -> Tiling | None:
    """The tiles for inputs of these shapes; None where they are to run whole."""
    margins = _margins_of(shapes, tiles := sizes_of(shapes, tile), margin)
    if np.less_equal(shapes.sizes, tiles).all() and shapes.keeps(runner, shapes.sizes):
        return None
    probed = cast(Runner, runner.plain) if runner.program.dropout else runner
    key = tracing.signature(shapes.x), tiles
    axes = measured.get(key, lambda: measure(probed, shapes, tiles))
    tiling = Tiling(probed, shapes, tiles, margins, axes)
    # Randomness that cannot be switched off differs from tile to tile, whatever the margin.
    if not probed.trace(tiling.piece).is_random:
        tiling.warn_of_seams()
    return tiling
