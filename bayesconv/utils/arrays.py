"""One array of a user's, of whatever kind Keras takes, as NumPy or TensorFlow needs it."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf


class Absent(NamedTuple):
    """An optional input that is not given. It has no leaves, so code over arrays passes it by."""


def for_network(x: Any) -> Any:
    """`x` with None for each `Absent`, as Keras spells it."""
    return keras.tree.traverse(lambda a: keras.tree.MAP_TO_NONE if type(a) is Absent else None, x)


def map_arrays(function: Any, x: Any) -> Any:
    """`function` on each array in `x`. Nested lists of numbers count as one array."""

    def is_part(item: Any) -> bool:
        return (
            item is None or isinstance(item, Absent | Mapping) or getattr(item, "shape", ()) != ()
        )

    def inner(item: Any) -> Any:
        return item if item is None else map_arrays(function, item)

    if isinstance(x, Absent):
        return x
    if isinstance(x, Mapping):
        return {key: inner(value) for key, value in x.items()}
    if isinstance(x, list | tuple) and any(i is not None for i in x) and all(map(is_part, x)):
        return type(x)(map(inner, x))
    return function(x)


def is_sparse(a: Any) -> bool:
    return isinstance(a, tf.SparseTensor) or scipy.sparse.issparse(a)


class SparseRows:
    """A sparse array whose rows become dense only as they are taken."""

    def __init__(self, a: Any) -> None:
        self.shape = tuple(a.shape)
        if isinstance(a, tf.SparseTensor):
            width = math.prod(self.shape[1:])
            where = np.divmod(np.ravel_multi_index(a.indices.numpy().T, self.shape), width)
            a = scipy.sparse.coo_array((a.values.numpy(), where), (self.shape[0], width))
        self._rows = scipy.sparse.csr_array(a)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._rows[rows].toarray().reshape(-1, *self.shape[1:])


def refuse_unequal(a: Any) -> None:
    """Refuses a list of examples of several shapes, for which NumPy's error names no remedy."""
    if isinstance(a, list | tuple) and all(isinstance(each, np.ndarray) for each in a):
        shapes = list(dict.fromkeys(each.shape for each in a))
        if len(shapes) > 1:
            raise ValueError(
                "Examples must have one shape: pad them with `bayesconv.datasets.stack`. "
                f"Received: a list of arrays of the shapes {shapes[:3]}"
            )


def _refuse_ragged(a: Any) -> None:
    if isinstance(a, tf.RaggedTensor):
        raise ValueError(
            "Examples must have one shape: pad them, and mask the padding with "
            f"`keras.layers.Masking`. Received: a RaggedTensor of shape {a.shape}"
        )


def as_text(a: np.ndarray) -> np.ndarray:
    """Strings, of which a dataset yields UTF-8 bytes."""
    return np.vectorize(tf.compat.as_text, [str])(a)


def is_mapped(a: Any) -> bool:
    """Whether `a` is a memory map, or a view of one."""
    return isinstance(a, np.memmap) or (isinstance(a, np.ndarray) and is_mapped(a.base))


def is_table(a: Any) -> bool:
    """Whether `a` has named columns, as a `DataFrame` of pandas or Polars does."""
    return hasattr(a, "columns") and hasattr(a, "head")


def column_names(a: Any) -> tuple[str, ...] | None:
    return tuple(map(str, a.columns)) if is_table(a) else None


def in_columns(a: Any, wanted: Sequence[str] | None, name: str) -> Any:
    """A table with just the `wanted` columns, in that order. Any other array stays as it is."""
    if (given := column_names(a)) is None or not wanted or given == tuple(wanted):
        return a
    missing = [column for column in wanted if column not in given]
    if missing and list(wanted) == list(map(str, range(len(wanted)))):
        return a  # The wanted names are only the positions that pandas gives to unnamed columns.
    if missing or len(set(given)) < len(given):
        fault = f"no column {missing}" if missing else "two columns of one name, in another order"
        raise ValueError(
            f"`{name}` must have the columns that were fitted, {reprlib.repr(list(wanted))}. "
            f"Received: a table with {fault}"
        )
    labels = dict(zip(given, a.columns, strict=True))
    return a[[labels[column] for column in wanted]]


def weights_in_columns(weights: Any, y: Any, wanted: Sequence[str] | None) -> Any:
    """The weights of the cells of `y`, in the order that `in_columns` gives its `wanted` columns.

    A table that has those names is read by them. Any other weights go with `y` as it was given.
    """
    given = column_names(y) or ()
    if not (wanted := wanted or given):
        return weights
    if set(wanted) <= set(column_names(weights) or ()):
        return in_columns(weights, wanted, "sample_weight")
    if given != tuple(wanted) and set(wanted) <= set(given) and np.shape(weights) == y.shape:
        return np.asarray(weights)[:, list(map(given.index, wanted))]
    return weights


def _no_numbers(a: Any, fault: object) -> ValueError:
    """The error for an array that is neither numbers nor text. It names a table's columns."""
    if is_table(a):
        columns = {name: np.asarray(a[name]) for name in a.columns}
        odd = {str(k): v[:1].tolist() for k, v in columns.items() if v.dtype.kind not in "biuf"}
        fault = f"these columns, shown by their first values, are not numbers: {odd}"
    return ValueError(
        "An array or table must hold only numbers, in examples of one shape, or only text. Encode "
        f"categories and dates as numbers. Received: one where {fault}"
    )


def to_numpy(a: Any) -> np.ndarray:
    """A dense array of numbers or of text. A missing value in a table becomes NaN."""
    _refuse_ragged(a)
    if isinstance(a, SparseRows) or is_sparse(a):
        return (a if isinstance(a, SparseRows) else SparseRows(a))[:]
    array = np.asarray(a)
    if array.dtype.kind in "mMc":
        raise _no_numbers(a, f"the type is {array.dtype}")
    if array.dtype != object or all(isinstance(item, str | bytes) for item in array.flat):
        return array
    try:
        # pandas gives objects for a table whose columns are nullable, or of several types.
        array = a.to_numpy(object, na_value=np.nan) if hasattr(a, "iloc") else array
        return array.astype("float64")
    except (TypeError, ValueError) as error:
        raise _no_numbers(a, error) from None


def lazily(a: Any) -> np.ndarray | SparseRows:
    """`to_numpy`, except that a sparse array is left sparse."""
    if isinstance(a, SparseRows):
        return a
    return SparseRows(a) if is_sparse(a) else to_numpy(a)


def for_keras(a: Any) -> Any:
    """`to_numpy`, in a form that Keras's `fit` takes."""
    if is_sparse(a):
        return a
    array = to_numpy(a)
    return tf.constant(array) if array.dtype.kind in "OSU" else array


def to_tensor(a: Any) -> tf.Tensor:
    """A dense tensor; in a graph too."""
    _refuse_ragged(a)
    if isinstance(a, tf.SparseTensor):
        return tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(a)), a.shape)
    return tf.convert_to_tensor(to_numpy(a) if is_sparse(a) or hasattr(a, "iloc") else a)


def each_input(function: Any, x: Any) -> Any:
    """`map_arrays` over a network's inputs, with `Absent` for each that is None."""
    return keras.tree.map_structure(lambda a: Absent() if a is None else a, map_arrays(function, x))


def widen(x: tf.Tensor) -> tf.Tensor:
    """`x` in at least float32."""
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


def inverse_softplus(x: tf.Tensor) -> tf.Tensor:
    """The inverse of softplus, accurate at any size, in ops that TFLite has."""
    # log(e^x - 1) = x + log(1 - e^-x), and 1 - e^-x = 2t / (1 + t) for t = tanh(x / 2), which
    # does not cancel for a small x. The floor keeps the logarithm finite in float32.
    t = tf.tanh((x := tf.maximum(x, 1e-30)) / 2)
    return x + tf.math.log(2 * t / (1 + t))


def example_bytes(spec: Any, leading: int = 1) -> int:
    """The size of a tensor without so many leading axes; unknown sizes count as 1."""
    return spec.dtype.size * math.prod(size or 1 for size in spec.shape[leading:])
