"""The form of the data that a predictor learned from, which later data is matched to."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bayesconv.utils import arrays, data, unequal
from bayesconv.utils.frame import Frame


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of inputs or targets.

    Attributes:
        shape: That of one example. A size that the network leaves open may be None.
        dtype: The name of its type, such as `"uint8"` or `"string"`.
        columns: The names of a table's columns, in order; None for any other array.
    """

    shape: tuple[int | None, ...]
    dtype: str
    columns: tuple[str, ...] | None = None

    @classmethod
    def of(cls, values: Any) -> Self:
        """Describes an array, a table or a `tf.TensorSpec` of examples."""
        if not isinstance(values, tf.TensorSpec):
            first = values.head(1) if arrays.is_table(values) else arrays.lazily(values)[:1]
            first = arrays.to_numpy(first)
            spec = tf.TensorSpec(first.shape, first.dtype)
            return dataclasses.replace(cls.of(spec), columns=arrays.column_names(values))
        return cls(tuple(values.shape[1:]), values.dtype.name)


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a predictor's data looked like. It is kept in files, students and exports.

    A table that is given later is read by the names of its columns, whatever their order.

    Attributes:
        inputs: The `shape` of an example, the `dtype` and any `columns`; for several inputs, a dict
            or list of those. None if they are unknown.
        targets: The same for the targets.
        classes: The names of the classes, if they have any; for several outputs, a dict or list.
        frame: Where the examples' sizes differed, how each is brought to the size of `inputs`.
    """

    inputs: Any = None
    targets: Any = None
    classes: Any = None
    frame: Frame | None = None

    @classmethod
    def of(cls, x: Any, y: Any = None) -> Self:
        """Describes arrays, tables or specs. A stream is left undescribed."""
        if data.is_stream(x):
            return cls()
        return cls(*(None if a is None else arrays.map_arrays(Field.of, a) for a in (x, y)))

    def or_of(self, x: Any, y: Any = None) -> "Schema":
        """This schema if it has seen any inputs; else the schema of `x` and `y`."""
        return self if self.inputs is not None else self.of(x, y)

    def arranged_set(self, given: Any) -> Any:
        """`arranged`, for `(x, y)`, `(x, y, sample_weight)`, a stream or None."""
        return (
            self._batch(tuple(given))
            if isinstance(given, tuple | list)
            else self.arranged(given)[0]
        )

    def arranged(self, x: Any, y: Any = None) -> tuple[Any, Any]:
        """The inputs and the targets, with the columns of each table in the recorded order."""
        has_columns = any(f and f.columns for f in keras.tree.flatten([self.inputs, self.targets]))
        if not has_columns:
            return x, y
        if isinstance(x, Iterator | keras.utils.PyDataset):
            return map(self._batch, data.raw_batches(x)), y
        return _arranged(x, self.inputs, "x"), _arranged(y, self.targets, "y")

    def weighted(self, x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        """`arranged`, with weights, of which any for each cell of a table move with its columns."""
        x, arranged = self.arranged(x, y)

        def moved(own: Any, given: Any, table: Any) -> Any:
            return arrays.weights_in_columns(own, given, arrays.column_names(table))

        are_lists = isinstance(weights, list | tuple) and isinstance(y, list | tuple)
        if isinstance(weights, Mapping) and isinstance(y, Mapping):
            weights = {key: moved(w, y.get(key), arranged.get(key)) for key, w in weights.items()}
        elif are_lists and any(map(arrays.is_table, y)):
            weights = type(weights)([*map(moved, weights, y, arranged), *weights[len(y) :]])
        return x, arranged, moved(weights, y, arranged)

    def as_stream(self, inputs: int | None, x: Any, y: Any = None, weights: Any = None) -> Any:
        """A list of examples as batches, for a network of so many inputs; None for other data."""
        frame, inputs = self.frame, 1 if self.frame else inputs
        if (each := unequal.listed(x) if inputs in (1, None) else None) is None:
            return None
        # A list of one array may hold an example, or the batch for a network's only input.
        shape: Any = getattr(self.inputs, "shape", ())
        is_example = each[0].ndim == len(shape) and (shape[-1] != 1 or each[0].shape[-1] == 1)
        if not (is_example or unequal.may_be_examples(x, inputs)):
            return None
        return unequal.batches(each, y, weights, is_padded=bool(frame and not frame.has_masks))

    def labelled(self, inputs: int | None, x: Any, y: Any, weights: Any) -> Iterator[data.Batch]:
        """`data.labelled`, of tables as they are `arranged`, and of lists of examples too."""
        if stream := self.as_stream(inputs, x, y, weights):
            return data.labelled(stream)
        return data.labelled(*self.weighted(x, y, weights))

    def framed(self, inputs: int | None, x: Any, y: Any = None) -> Iterator[data.Batch]:
        """`labelled`, with the inputs in any frame, as the network itself takes them."""
        for batch in self.labelled(inputs, x, y, None):
            yield batch._replace(x=self.frame(batch.x).numpy()) if self.frame else batch

    def _batch(self, batch: Any) -> tuple[Any, ...]:
        parts = batch if isinstance(batch, tuple) else (batch,)
        x, y, weights, *_ = *parts, None, None
        return (*self.weighted(x, y, weights)[: len(parts)], *parts[3:])

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        frame = config.get("frame") and Frame.from_config(**config["frame"])
        inputs, targets = _from_saved(config["inputs"]), _from_saved(config["targets"])
        return cls(inputs, targets, config["classes"], frame)


def _from_saved(saved: Any) -> Any:
    if isinstance(saved, Mapping) and isinstance(saved.get("dtype"), str):
        columns = saved["columns"]
        return Field(tuple(saved["shape"]), saved["dtype"], columns and tuple(columns))
    if isinstance(saved, Mapping):
        return {name: _from_saved(each) for name, each in saved.items()}
    return list(map(_from_saved, saved)) if isinstance(saved, Sequence) else None


def _arranged(values: Any, fields: Any, name: str) -> Any:
    """Several arrays may come as a dict or as a list, so a table's field is found by its names."""
    recorded = [field.columns for field in keras.tree.flatten(fields) if field and field.columns]

    def arrange(array: Any) -> Any:
        if (given := arrays.column_names(array)) is None or given in recorded:
            return array
        nearest = max(recorded, key=lambda columns: len(set(columns) & set(given)))
        if len(recorded) < len(keras.tree.flatten(fields)) and not set(nearest) & set(given):
            return array  # It stands for an input that was no table.
        return arrays.in_columns(array, nearest, name)

    is_matched = recorded and values is not None and not data.is_stream(values)
    return arrays.map_arrays(arrange, values) if is_matched else values
