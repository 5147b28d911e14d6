"""Reshapes and transposes by axis name, for sizes that may be known only at run time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

# An int or, where it is known only at run time, a scalar int32 tensor.
Size: TypeAlias = int | tf.Tensor
# One entry per tensor axis: the names merged into it, slowest first. No name means size 1.
Axes = Sequence[Sequence[str]]


def shape_of(x: tf.Tensor) -> list[Size]:
    """`x`'s sizes: ints where they are static, scalar tensors elsewhere."""
    static = x.shape.as_list()
    if None not in static:
        return static
    dynamic = tf.unstack(tf.shape(x), len(static))
    return [dynamic[i] if size is None else size for i, size in enumerate(static)]


def static(sizes: Iterable[Size]) -> list[int | None]:
    """`sizes` with None for each tensor."""
    return [size if isinstance(size, int) else None for size in sizes]


def is_one(size: Size) -> bool:
    """Whether `size` is known to be 1 before the graph runs."""
    return isinstance(size, int) and size == 1


def product(sizes: Iterable[Size]) -> Size:
    """The product of ints and scalar tensors."""
    result = 1
    for size in sizes:
        result = size if is_one(result) else result * size
    return result


def each(names: Iterable[str]) -> list[list[str]]:
    """One axis per name."""
    return [[name] for name in names]


def regroup(x: tf.Tensor, source: Axes, target: Axes, sizes: Mapping[str, Size]) -> tf.Tensor:
    """Moves `x` from the `source` arrangement of named axes to the `target` one.

    Emits no transpose when only axes of size 1 move, and no op at all when nothing does: an op
    between a convolution and its bias would keep TensorFlow from fusing them.
    """
    before, after = (
        [[name for name in axis if not is_one(sizes[name])] for axis in axes]
        for axes in (source, target)
    )
    if before == after:
        return x
    old, new = ([name for axis in axes for name in axis] for axes in (before, after))
    if old != new:
        x = tf.reshape(x, [sizes[name] for name in old])
        x = tf.transpose(x, [old.index(name) for name in new])
    return tf.reshape(x, [product(sizes[name] for name in axis) for axis in after])
