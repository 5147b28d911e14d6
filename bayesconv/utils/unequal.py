"""Lists of examples, whose sizes may differ."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.utils import arrays, checks, data

# Bounds the memory of a batch: its numbers, with the padding.
_NUMBERS = 2**22
# A network that has not recorded its inputs is taken to have no more than so many.
_MOST_INPUTS = 9


def may_be_examples(x: Any, inputs: int | None) -> bool:
    """Whether a list would hold examples, for a network that has so many inputs, or might have."""
    is_list = isinstance(x, list | tuple)
    return not is_list or (len(x) > 1 and (inputs == 1 or (not inputs and len(x) > _MOST_INPUTS)))


def listed(x: Any) -> list[np.ndarray] | None:
    """The arrays of a list, a `RaggedTensor` or a column of arrays; None for any other data."""
    if isinstance(x, tf.RaggedTensor):
        return [(a.to_tensor() if isinstance(a, tf.RaggedTensor) else a).numpy() for a in x]
    is_column = getattr(x, "dtype", None) == np.dtype(object) and x.ndim == 1
    if not (is_column or isinstance(x, list | tuple)) or not len(x := list(x)):
        return None
    are_arrays = all(getattr(a, "shape", ()) != () for a in x)
    are_lists = all(isinstance(a, list) for a in x) and len(set(map(len, x))) > 1
    return list(map(arrays.to_numpy, x)) if are_arrays or are_lists else None


def check(examples: Sequence[np.ndarray], name: str = "x") -> None:
    for index, example in enumerate(examples):
        if example.ndim != examples[0].ndim or not example.size:
            rule = (
                f"hold examples that are not empty, with {examples[0].ndim} axes as its first has"
            )
            raise checks.refuse(name, rule, f"the shape {example.shape} at index {index}")


def stacked(examples: Sequence[np.ndarray], size: Sequence[int] = (), fill: Any = 0) -> np.ndarray:
    """One array. Its examples' first axes are padded or cut to `size`, and the others padded."""
    shape = [*size, *np.max([a.shape for a in examples], 0).astype(int)[len(size) :]]
    whole = np.full([len(examples), *shape], fill, np.result_type(*{a.dtype for a in examples}))
    for row, example in zip(whole, examples, strict=True):
        part = tuple(map(slice, np.minimum(example.shape, shape)))
        row[part] = example[part]
    return whole


def edged(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """With its first axes padded to `size` by their last values, which are sure to be possible."""
    added = [(0, max(wanted - own, 0)) for wanted, own in zip(size, mask.shape, strict=False)]
    return np.pad(mask, added + [(0, 0)] * (mask.ndim - len(added)), "edge")


def padded_like(values: Any, inside: np.ndarray) -> Any:
    """A list of masks, padded as `inside` is, which marks their positions. Other values stay."""
    if not (each := listed(values)) or len(each) != len(inside):
        return values
    size = inside.shape[1 : 1 + each[0].ndim]
    for index, (mask, own) in enumerate(zip(each, inside, strict=True)):
        shape = mask.shape[: len(size)]
        if np.greater(shape, size).any() or own[*map(slice, shape)].sum() < own.sum():
            given = f"the shape {mask.shape} at index {index}"
            raise checks.refuse("y", "hold masks of their examples' sizes", given)
    return np.stack([edged(mask, size) for mask in each])


def pieces(examples: Sequence[np.ndarray], is_padded: bool) -> Iterator[slice]:
    """Runs of examples that make a batch: those of one shape, unless it `is_padded`."""
    runs = itertools.groupby(range(len(examples)), lambda i: is_padded or examples[i].shape)
    for rows in (list(run) for _, run in runs):
        numbers = np.max([examples[i].shape for i in rows], 0).prod()
        for start, count in data.spans(len(rows), max(_NUMBERS // numbers, 1)):
            yield slice(rows[start], rows[start] + count)


def by_example(values: Any, count: int, name: str) -> Any:
    """Targets or weights beside a list of examples: another such list, arrays, or None."""
    if values is None:
        return None
    each = listed(values)
    values = each if each and len(each) == count else data.to_numpy(values)
    if (size := len(each) if values is each else data.count(values, name)) != count:
        raise checks.refuse(
            name, f"have an entry for each of the {count} examples", f"{size} entries"
        )
    # Several outputs come as a tuple, so that a list always holds examples.
    return tuple(values) if isinstance(values, list) and values is not each else values


def rows_of(values: Any, rows: slice) -> Any:
    """Some of what `by_example` gives, as arrays."""
    return stacked(values[rows]) if isinstance(values, list) else data.take(values, rows)


def batches(
    examples: list[np.ndarray], y: Any, weights: Any, is_padded: bool
) -> Iterator[tuple[Any, ...]]:
    """A list of examples as a stream."""
    check(examples)
    y, weights = (
        by_example(a, len(examples), n) for a, n in [(y, "y"), (weights, "sample_weight")]
    )
    for rows in pieces(examples, is_padded):
        yield stacked(examples[rows]), rows_of(y, rows), rows_of(weights, rows)
