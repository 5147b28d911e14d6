"""A user's inputs as NumPy arrays, checked, and cut into pieces."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.utils import arrays, checks

# How many numbers of a sparse input are made dense at once: 64 MiB in float32.
_DENSE_NUMBERS = 2**24


def is_stream(x: Any) -> bool:
    """Whether `x` yields batches, rather than holding examples."""
    streams = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Iterator)
    return isinstance(x, streams)


def to_numpy(x: Any) -> Any:
    """`x` as NumPy arrays, in its own structure."""
    return arrays.map_arrays(arrays.to_numpy, x)


def to_tensors(x: Any) -> Any:
    """A network's inputs as dense tensors, in their own structure."""
    return arrays.each_input(arrays.to_tensor, x)


def length(x: Any) -> int:
    """The number of examples in inputs that are as the user gave them."""
    return count(arrays.each_input(arrays.lazily, x))


def count(x: Any, name: str = "x") -> int:
    """The number of examples in arrays, on which they must agree."""
    sizes = [a.shape[0] if len(a.shape) else None for a in keras.tree.flatten(x) if a is not None]
    if len(set(sizes)) != 1 or not sizes[0]:
        raise ValueError(
            f"`{name}` must hold at least one example, and as many in each of its arrays. "
            f"Received: first axes of sizes {sizes}"
        )
    return sizes[0]


def numbers(x: Any) -> int:
    """How many numbers one example holds, over all its arrays."""
    return sum(math.prod(a.shape[1:]) for a in keras.tree.flatten(x))


def nbytes(x: Any) -> int:
    return sum(a.nbytes for a in keras.tree.flatten(x) if a is not None)


def as_arrays(x: Any, name: str = "x") -> Any:
    """A network's inputs as finite NumPy arrays, in their own structure."""
    x = arrays.each_input(arrays.to_numpy, x)
    count(x, name)
    for array in keras.tree.flatten(x):
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            where = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
            raise ValueError(f"`{name}` must be finite. Received: {array[where]} at index {where}")
    return x


def take(x: Any, rows: Any) -> Any:
    """Some rows of every array."""
    return keras.tree.map_structure(lambda a: None if a is None else a[rows], x)


def gather(x: Any, rows: Any) -> Any:
    """Some rows of every tensor."""
    return keras.tree.map_structure(lambda a: None if a is None else tf.gather(a, rows), x)


def concatenate(parts: list[Any], axis: int = 0) -> Any:
    """Joins equal structures of arrays, or of tensors."""

    def join(*each: Any) -> Any:
        if each[0] is None:
            return None
        return tf.concat(each, axis) if tf.is_tensor(each[0]) else np.concatenate(each, axis)

    return parts[0] if len(parts) == 1 else keras.tree.map_structure(join, *parts)


class Batch(NamedTuple):
    """Some inputs as arrays, with their targets and sample weights if those are known."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    def split(self, size: int) -> Iterator["Batch"]:
        """Pieces of at most `size` examples, all in arrays."""
        parts = [None if part is None else arrays.map_arrays(arrays.lazily, part) for part in self]
        names = (name for name, part in zip(self._fields, parts, strict=True) if part is not None)
        total = count([part for part in parts if part is not None], "` and `".join(names))
        for start, length in spans(total, size):
            rows = slice(start, start + length)
            yield Batch(*take(parts, rows))


def joined(batches: list[Batch]) -> Batch:
    """`concatenate`, with sample weights of 1 for a batch that has none, if others do."""
    given = next((b.sample_weight for b in batches if b.sample_weight is not None), None)

    def weighted(batch: Batch) -> Batch:
        if given is None or batch.sample_weight is not None:
            return batch
        ones = keras.tree.map_structure(lambda w: np.ones((count(batch.x), *w.shape[1:])), given)
        return batch._replace(sample_weight=ones)

    return concatenate(list(map(weighted, batches)))


def _array_batches(x: Any, y: Any, sample_weight: Any) -> Iterator[Batch]:
    """Arrays as one batch, or as several where some are sparse."""
    leaves = keras.tree.flatten(x := arrays.each_input(arrays.lazily, x))
    batches: Any = [Batch(x, y, sample_weight)]
    if any(isinstance(a, arrays.SparseRows) for a in leaves):
        batches = batches[0].split(max(1, _DENSE_NUMBERS // numbers(x)))
    return (batch._replace(x=as_arrays(batch.x)) for batch in batches)


def _is_endless(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY


def raw_batches(x: Any) -> Any:
    """What a stream yields, unchecked."""
    if not isinstance(x, keras.utils.PyDataset):
        return x
    return map(as_tuple, (x[i] for i in itertools.islice(itertools.count(), x.num_batches)))


def as_tuple(batch: Any) -> Any:
    """Keras reads a batch that is a list as the inputs, the targets and any sample weights."""
    return tuple(batch) if isinstance(batch, list) and len(batch) <= 3 else batch


def is_used_up(x: Any) -> bool:
    """Whether reading takes batches away. Keras's old image iterators can be indexed too."""
    return isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset)


def refuse_beside_stream(y: Any, sample_weight: Any) -> None:
    for name, value in {"y": y, "sample_weight": sample_weight}.items():
        if value is not None:
            raise checks.refuse(name, "be None beside a dataset, which yields its own", type(value))


def labelled(x: Any, y: Any = None, sample_weight: Any = None) -> Iterator[Batch]:
    """Arrays as one batch; a stream as its own batches, which hold any targets and weights."""
    if not is_stream(x):
        yield from _array_batches(x, y, sample_weight)
        return
    refuse_beside_stream(y, sample_weight)
    if isinstance(x, tf.distribute.DistributedDataset):
        raise checks.refuse("x", "be a whole dataset here: `strategy=` shares that out", type(x))
    if _is_endless(x):
        raise ValueError("`x` must end. Received: a dataset that repeats for ever")
    empty = True
    for batch in raw_batches(x):
        empty = False
        # Unlike in Keras, a list from a generator holds several inputs.
        batch = batch if isinstance(batch, tuple) else (batch,)
        inputs, *rest = keras.utils.unpack_x_y_sample_weight(batch)
        yield Batch(as_arrays(inputs), *rest)
    if empty:
        raise ValueError("`x` must hold at least one example. Received: an empty dataset")


def blocks(x: Any) -> Iterator[Any]:
    """Arrays as one block; a stream as its batches of inputs, without their labels."""
    return (batch.x for batch in labelled(x))


def tensor_blocks(x: Any) -> Iterator[Any]:
    """`blocks` as tensors. Where `x` holds tensors they stay, for a tape or a graph to follow."""
    kinds, is_eager = tf.Tensor | tf.Variable | keras.Variable, tf.executing_eagerly()
    if is_eager and not any(isinstance(a, kinds) for a in keras.tree.flatten(x)):
        return map(to_tensors, blocks(x))
    x = to_tensors(x)
    if is_eager:
        as_arrays(x)
    return iter([x])


def spans(total: int, size: int) -> list[tuple[int, int]]:
    """The `(start, count)` of pieces of at most `size` that cover `total`."""
    return [(start, min(size, total - start)) for start in range(0, total, size)]


def peek(x: Any) -> tuple[Any, Any]:
    """The first block of `x`, and an `x` that still yields it."""
    first = next(rest := blocks(x))
    again = ((block,) for block in itertools.chain([first], rest))
    return first, again if is_used_up(x) else x


def first_batches(x: Any, steps: int, batch_size: int) -> Any:
    """What Keras's `steps` argument leaves of `x`."""
    if isinstance(x, tf.data.Dataset):
        return x.take(steps)
    if is_stream(x):
        return itertools.islice(raw_batches(x), steps)
    return take(arrays.each_input(arrays.lazily, x), slice(steps * batch_size))
