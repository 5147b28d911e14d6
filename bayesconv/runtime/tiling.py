"""Prediction of images or volumes too large for one pass, tile by tile under the same draws."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from bayesconv.ops.args import Ints, prepare_tuple_argument
from bayesconv.runtime.snapshot import Piece, Snapshot
from bayesconv.utils import checks, data
from bayesconv.utils.types import Arrays


def _cuts(size: int, tile: int, margin: int) -> list[tuple[slice, slice, slice]]:
    """Per tile along one axis: what it reads, what of that it keeps, and where that goes."""
    if size <= tile:
        return [(slice(None),) * 3]
    cuts, done = [], 0
    for start in [*range(0, size - tile, tile - 2 * margin), size - tile]:
        stop = size if start + tile == size else start + tile - margin
        cuts.append(
            (slice(start, start + tile), slice(done - start, stop - start), slice(done, stop))
        )
        done = stop
    return cuts


def _spatial(x: Arrays, channel_axis: int) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    """An index over the axes before the spatial ones, and the spatial sizes."""
    shape = keras.tree.flatten(x)[0].shape
    return ((slice(None),) * 2, shape[2:]) if channel_axis == 1 else ((slice(None),), shape[1:-1])


def first_tile(x: Arrays, tile: Ints | None, channel_axis: int) -> Arrays:
    """What the network will be given: a tile of `x`, or all of it where there is no tiling."""
    if tile is None:
        return x
    lead, sizes = _spatial(x, channel_axis)
    return data.take(x, (*lead, *map(slice, prepare_tuple_argument(tile, len(sizes), "tile"))))


def tiled_pieces(
    snapshot: Snapshot, x: Arrays, tile: Ints, margin: Ints, channel_axis: int, bar: tqdm
) -> Iterator[Piece]:
    """Like `Snapshot.pieces`, for one example at a time."""
    lead, sizes = _spatial(x, channel_axis)
    tiles = prepare_tuple_argument(tile, len(sizes), "tile")
    margins = prepare_tuple_argument(margin, len(sizes), "margin", minimum=0)
    if any(2 * m >= t for m, t, size in zip(margins, tiles, sizes, strict=True) if size > t):
        raise checks.refuse("margin", f"be less than half of the tile, {tiles}", margin)
    grid = [
        list(zip(*cut, strict=True))
        for cut in itertools.product(*map(_cuts, sizes, tiles, margins))
    ]

    piece = first_tile(x, tile, channel_axis)
    inner = slice(len(lead), len(lead) + len(sizes))
    specs = snapshot.trace(data.take(piece, slice(1))).outputs
    for spec in keras.tree.flatten(specs):
        if (
            spec.shape.rank != len(sizes) + 2
            or spec.shape[inner] != _spatial(piece, channel_axis)[1]
        ):
            raise ValueError(
                "`tile` needs a network whose outputs have the spatial shape of its inputs. "
                f"Received: outputs of shape {spec.shape} for tile={tiles}"
            )
    draws = max(1, snapshot.plan(piece, 1)[0] // len(grid))

    def empty(spec: Any, count: int) -> np.ndarray:
        whole = [count, 1, *spec.shape[1:]]
        whole[inner.start + 1 : inner.stop + 1] = sizes
        return np.empty(whole, spec.dtype.as_numpy_dtype)

    for start, count in data.spans(snapshot.source.size, draws):
        chunk = snapshot.chunk(start, count)
        for row in range(data.count(x)):
            example = data.take(x, slice(row, row + 1))
            whole = [empty(spec, count) for spec in keras.tree.flatten(specs)]
            for read, keep, place in grid:
                y = snapshot.run(data.take(example, lead + read), chunk)
                for target, part in zip(whole, keras.tree.flatten(y), strict=True):
                    target[:, *lead, *place] = np.asarray(part)[:, *lead, *keep]
            outputs = keras.tree.pack_sequence_as(specs, whole)
            yield slice(start, start + count), slice(row, row + 1), outputs
            bar.update(count)
