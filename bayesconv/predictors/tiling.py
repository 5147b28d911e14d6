"""Prediction of images or volumes too large for one pass, tile by tile under the same draws."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import keras
import numpy as np

from bayesconv.engine import tracing
from bayesconv.engine.runner import Piece, Runner
from bayesconv.ops.args import prepare_tuple_argument
from bayesconv.predictors.receptive_field import Axis, Shapes, Sizes, measure, rounded_up
from bayesconv.utils import checks, data
from bayesconv.utils.cache import TraceCache
from bayesconv.utils.progress import Bar
from bayesconv.utils.types import Arrays, Ints, Tensors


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


def _margins_of(shapes: Shapes, tiles: Sizes, margin: Ints | None) -> tuple[int | None, ...]:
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

    def _stitched(self, run: Callable[[Arrays], Tensors], x: Arrays, grid: list[Any]) -> Arrays:
        shapes, whole = self._shapes, list[np.ndarray]()
        lead = (slice(None),) * shapes.first
        for cuts in grid:
            read, keep, place = zip(*cuts, strict=True)
            y = run(keras.tree.map_structure(_padded, data.take(x, lead + read), self.piece))
            found = list(map(np.asarray, keras.tree.flatten(y)))
            whole = whole or [
                np.empty([len(a), *shapes.shape(a.shape[1:], shapes.sizes)], a.dtype) for a in found
            ]
            for target, part in zip(whole, found, strict=True):
                target[:, *lead, *place] = part[:, *lead, *keep]
        return keras.tree.pack_sequence_as(y, whole)


def choose(
    runner: Runner, shapes: Shapes, tile: Ints, margin: Ints | None, measured: TraceCache
) -> Tiling | None:
    """The tiles for inputs of these shapes; None where they are to run whole."""
    margins = _margins_of(shapes, tiles := sizes_of(shapes, tile), margin)
    if np.less_equal(shapes.sizes, tiles).all() and shapes.fits(runner, shapes.sizes):
        return None
    probed = cast(Runner, runner.plain) if runner.program.dropout else runner
    key = tracing.signature(shapes.x), tiles
    axes = measured.get(key, lambda: measure(probed, shapes, tiles))
    found = Tiling(shapes, tiles, margins, axes)
    # Randomness that cannot be switched off differs from tile to tile, whatever the margin.
    if not probed.trace(found.piece).is_random:
        found.warn_of_seams()
    return found
