"""Reads the data of `fit`: arrays, tables, lists of examples, memory maps and datasets."""

import dataclasses
import itertools
import math
from typing import Any

import keras
import numpy as np

from bayesconv.inference import copies, framing
from bayesconv.inference.examples import Examples
from bayesconv.inference.framing import Framing
from bayesconv.inference.streaming import reading, survey
from bayesconv.inference.streaming.crops import Crops
from bayesconv.inference.streaming.reading import Reading
from bayesconv.inference.streaming.stream import Dataset, Shuffled, Stream, fingerprints
from bayesconv.inference.streaming.survey import Survey
from bayesconv.utils import arrays, checks, data, unequal
from bayesconv.utils.data import Batch
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, Network

# An array's examples are trained on whole up to so many positions of a mask, as 128³ has.
_MOST_POSITIONS = 2**21


def _shapes(batches: list[Batch]) -> list[Any]:
    """The different shapes that the examples and their targets have."""
    return sorted({tuple(np.shape(a)[1:] for a in keras.tree.flatten(b[:2])) for b in batches})


def _of_arrays(x: Any, y: Any, weights: Any, name: str, how: Reading) -> Batch:
    """As NumPy arrays; or as lists, if `x` is a list of examples or has masks too large for it."""
    if y is None:
        raise checks.refuse("y", "hold the targets, unless a dataset yields them", None)
    each = how.needs.examples_in(x, y)
    if each is None and isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and y.ndim > 1:
        rank = framing.mask_rank(list(x[:1]), list(y[:1])) if len(x) == len(y) else 0
        most = framing.PATCH if arrays.is_mapped(x) else _MOST_POSITIONS
        if rank and (how.needs.patch is not None or math.prod(y.shape[1 : 1 + rank]) > most):
            each, y = list(x), list(y)
    if each is not None:
        unequal.check(each, name)
        given = [(y, "y"), (weights, "sample_weight")]
        return _Listed(each, *(unequal.by_example(a, len(each), own) for a, own in given))
    parts = [None if a is None else data.to_numpy(a) for a in (y, weights)]
    is_mapped = arrays.is_mapped(x)
    batch = Batch(np.asarray(x) if is_mapped else data.concatenate(list(data.blocks(x))), *parts)
    data.count(batch, "x`, `y` and any `sample_weight" if name == "x" else name)
    return batch


class _Listed(Batch):
    """Its `x` is a list of examples, and so are its masks."""


class _Reader:
    """Reads the training data, and then any validation data in the same form."""

    def __init__(self, how: Reading, has_validation: bool) -> None:
        self._how, self._has_validation = how, has_validation
        self.framing: Framing | None = None
        self.batch_size: int | None = None

    def opened(self, given: Batch, name: str, schema: Schema) -> Batch | Stream:
        """A stream that can be left where it is; else all the examples."""
        (x, y, weights), how = given, self._how
        if not data.is_stream(x):
            batch = _of_arrays(*schema.weighted(x, y, weights), name, how)
            is_held = name != "x" or not self._has_validation
            return Shuffled(batch, name, is_held) if self._stays_on_disk(batch) else batch
        data.refuse_beside_stream(y, weights)
        stream = Dataset(x, name, schema)
        if not stream.is_used_up or (name == "x" and self._has_validation and how.has_end):
            return stream
        if not (batches := list(reading.all_batches(stream, how.deadline))):
            raise checks.refuse(name, "hold at least one example", "an empty iterator")
        is_equal = len(_shapes(batches)) == 1
        batch = data.joined(batches) if is_equal else _Listed(*reading.as_examples(batches))
        if how.has_classes and not self._has_validation:
            reading.refuse_mixed_labels(batch.y)
        return batch

    def _stays_on_disk(self, batch: Batch) -> bool:
        """Whether a memory map is a stream. Else it is indexed like any array, and never copied."""
        if not arrays.is_mapped(batch.x) or self._how.groups is not None:
            return False
        if self._has_validation:
            return bool(batch.x.nbytes > survey.SAMPLE_BYTES / 2)
        is_large = data.nbytes(batch.y) > survey.HELD_NUMBERS and data.numbers(batch.y) > 1
        return is_large and not self._how.ordered

    def choose_frame(self, parts: list[Any]) -> None:
        """One for all the lists of examples, unless they are just arrays that were not stacked."""
        if not isinstance(parts[0], _Listed):
            return
        lists = [part for part in parts if isinstance(part, _Listed)]
        x = [example for part in lists for example in part.x]
        y = [mask for part in lists if isinstance(part.y, list) for mask in part.y]
        needs = self._how.needs
        is_table = x[0].ndim == 1 and len(needs.shape or x[0].shape) == 1
        if len({example.shape for example in x}) > 1 or (framing.mask_rank(x, y) and not is_table):
            self.framing = Framing(framing.chosen(x, y, needs), needs.mask_value)

    def finished(self, part: Batch | Stream, name: str) -> tuple[Batch, Survey | None]:
        """The examples in memory, and the survey of any stream that goes beyond them."""
        how, has_validation = self._how, self._has_validation
        if isinstance(part, Stream):
            part.framing = self.framing
            found = reading.surveyed(part, how, has_validation)
            self.framing = part.framing
            if name == "x" and isinstance(part, Dataset):
                self.batch_size = found.batch_size
            return found.sample, found if reading.goes_on(found, how, has_validation) else None
        if self.framing is None and not isinstance(part, _Listed):
            x = data.as_arrays(part.x) if arrays.is_mapped(part.x) else part.x
            return part._replace(x=x), None
        x, y, weights = part
        if self.framing is None:
            arrays.refuse_unequal(x)
            rest = (unequal.rows_of(a, slice(0, len(x))) for a in (y, weights))
            return Batch(data.as_arrays(np.stack(x), name), *rest), None
        frame = self.framing.frame
        x, y = list(x), list(y) if frame.has_masks else y
        if not frame.is_patch:
            return self.framing(x, y, weights), None
        groups = (
            np.arange(len(x)) if how.groups is None else copies.group_numbers(how.groups, len(x))
        )
        if len(x) < 2 and not has_validation:
            raise checks.refuse("x", "hold two examples or more, to hold one out", "one example")
        weights = weights if weights is None else list(weights)
        crops = Crops(Batch(x, y, weights), groups, frame, how.has_classes, name)
        found = crops.surveyed(1 / 2 if has_validation else 1)
        return found.sample, found if name == "x" else None


def _with_schema(x: Any, y: Any, how: Reading) -> tuple[Any, Schema]:
    """The schema, as far as it can be told before the data is read; and an `x` that is unread."""
    if data.is_used_up(x) or isinstance(x, keras.utils.PyDataset):
        # Its batches may be tables.
        first = list(itertools.islice(rest := data.raw_batches(x), 1))
        is_labelled = first and isinstance(data.as_tuple(first[0]), tuple)
        schema = Schema.of(*data.as_tuple(first[0])[:2]) if is_labelled else Schema()
        return itertools.chain(first, rest) if data.is_used_up(x) else x, schema
    is_list = how.needs.examples_in(x, y) is not None
    return x, Schema() if is_list else Schema.of(x, y)


def _in_type_of(a: np.ndarray, like: np.ndarray) -> np.ndarray:
    return a.astype(like.dtype, copy=False) if like.dtype.kind in "biuf" else a


def _validation_keys(made: Examples, of_training: Survey) -> np.ndarray:
    """There are none where inputs are so few that different examples share them."""
    if copies.are_common(data.take(made.batch.x, slice(made.training)), of_training.examples):
        return np.empty(0, "uint64")
    held = data.take(made.batch.x, slice(made.training, None))
    keys = fingerprints(keras.tree.map_structure(_in_type_of, held, of_training.sample.x))
    return np.union1d(keys, made.of_validation.seen.keys if made.of_validation else keys)


def read(
    x: Data,
    y: Arrays | None,
    weights: Arrays | None = None,
    validation: Any = None,
    how: Reading = Reading(),  # noqa: B008 (it cannot change)
) -> Examples:
    """Takes the arguments of `fit` into memory, or a sample of them where they are too many."""
    (x, schema), reader = _with_schema(x, y, how), _Reader(how, validation is not None)
    given = {"x": Batch(x, y, weights)}
    if validation is not None:
        is_arrays = isinstance(validation, tuple | list) and len(validation) in (2, 3)
        if not (is_arrays or data.is_stream(validation)):
            rule = "be `(x, y)`, `(x, y, sample_weight)` or a dataset of those"
            raise checks.refuse("validation_data", rule, type(validation))
        given["validation_data"] = Batch(*validation) if is_arrays else Batch(validation)
    parts = [reader.opened(each, name, schema) for name, each in given.items()]
    reader.choose_frame(parts)
    batches, surveys = map(list, zip(*map(reader.finished, parts, given), strict=True))
    if len(shapes := _shapes(batches)) > 1:
        raise checks.refuse("validation_data", "give examples of the shape that `x` has", shapes)
    frame = reader.framing.for_predictor if reader.framing else None
    if how.needs.patch is not None and not (frame and frame.is_patch):
        raise checks.refuse("patch", "come with masks, in arrays or lists", how.needs.patch)
    schema = (Schema() if reader.framing else schema).or_of(*batches[0][:2])
    are_patches = frame and frame.is_patch and validation is None
    made = Examples(
        data.joined(batches),
        data.count(batches[0].x),
        dataclasses.replace(schema, frame=frame),
        surveys[0].keys if are_patches else how.groups,
        reader.batch_size,
        *surveys,
    )
    if made.of_training and made.has_validation:
        keys, trained = _validation_keys(made, made.of_training), made.of_training.seen.keys
        if len(keys):
            copies.refuse_shared(np.r_[trained, keys], len(trained))
        made = made._replace(validation_keys=keys)
    return made


def with_class_names(likelihood: Any, x: Data, network: Network | None) -> Any:
    """The likelihood with the names of a folder's classes, where Keras's dataset has them."""
    names = getattr(x, "class_names", None) if data.is_stream(x) else None
    if not names or not getattr(likelihood, "has_classes", False) or likelihood.class_names:
        return likelihood
    widths = [each.shape[likelihood.axis] for each in getattr(network, "outputs", None) or []]
    is_named = widths in ([], [len(names)]) or (widths == [1] and len(names) == 2)
    return (
        type(likelihood).from_config(likelihood.get_config() | {"classes": names})
        if is_named
        else likelihood
    )
