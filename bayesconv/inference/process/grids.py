"""Averages over a coarse grid of positions."""

import math
from collections.abc import Sequence

import tensorflow as tf

from bayesconv.ops.axes import shape_of

# The most features in a block of values; and entries in the matrix of `means`, which exports hold.
_MOST_VALUES, _MOST_SHARES = 1024, 2**22


def fitting(sizes: Sequence[int], cells: float) -> list[int]:
    """A grid of at most so many cells, for positions of these sizes. Long axes shrink first."""
    side = max(sizes, default=1)
    while side > 1 and math.prod(min(size, side) for size in sizes) > cells:
        side = min(side - 1, int(cells))
    return [min(size, max(side, 1)) for size in sizes]


def means(x: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """`[n] + grid + [channels]`. A position on the edge of two cells is shared between them."""
    for axis, cells in enumerate(grid, 1):
        if x.shape[axis] == cells:
            continue
        shape = shape_of(x)
        ends = tf.cast(tf.range(shape[axis] + 1) * cells, x.dtype) / tf.cast(shape[axis], x.dtype)
        shares = tf.clip_by_value(ends - tf.range(cells, dtype=x.dtype)[:, None], 0, 1)
        lines = tf.reshape(x, [-1, shape[axis], math.prod(shape[axis + 1 :])])
        x = tf.matmul(shares[:, 1:] - shares[:, :-1], lines)
        x = tf.reshape(x, [-1, *shape[1:axis], cells, *shape[axis + 1 :]])
    return x


def flat(x: tf.Tensor) -> tf.Tensor:
    """`[n, features]`."""
    return tf.reshape(x, [-1, math.prod(x.shape[1:])])


def values(x: tf.Tensor) -> tf.Tensor:
    """The examples themselves as a block of features, made coarser if they are large."""
    cells = min(_MOST_VALUES / x.shape[-1], _MOST_SHARES / max(x.shape[1:-1]))
    return flat(means(x, fitting(x.shape[1:-1], cells)))
