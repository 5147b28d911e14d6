"""A user's training data as arrays that the network and its likelihoods take."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.utils import checks, data
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, Network

# A stream that does not tell its length is taken to be endless after so many batches, or bytes.
_MOST_BATCHES, _MOST_BYTES = 100_000, 2**32
# One for each of ten members to leave out.
LEAST_EXAMPLES = 10


class Examples(NamedTuple):
    """All that `fit` was given.

    Attributes:
        batch: The training examples, and then any for validation.
        training: How many are for training.
        schema: Their form, as the user gave them.
    """

    batch: data.Batch
    training: int
    schema: Schema


def _ended(batches: Iterator[data.Batch], deadline: float) -> Iterator[data.Batch]:
    """The batches of a stream of unknown length, which is refused unless it ends."""
    used = 0
    for count, batch in enumerate(batches):
        used += sum(getattr(a, "nbytes", 0) for a in keras.tree.flatten(batch))
        if count >= _MOST_BATCHES or used > _MOST_BYTES or time.monotonic() > deadline:
            raise ValueError(
                f"`x` must end within {_MOST_BATCHES:,} batches, {_MOST_BYTES >> 30} GiB and any "
                "`budget`, since all of it is read first. Cut it by `itertools.islice` or `take`, "
                f"or pass arrays. Received: a stream that went on after {count:,} batches"
            )
        yield batch


def _gathered(x: Data, y: Arrays | None, weights: Arrays | None, deadline: float) -> data.Batch:
    """All the examples, in their own types. A dataset is read once."""
    is_open = data.is_used_up(x) or (isinstance(x, tf.data.Dataset) and x.cardinality() < 0)
    stream = data.labelled(map(data.as_tuple, x) if data.is_used_up(x) else x, y, weights)
    batches = [
        data.Batch(batch.x, *(a if a is None else data.to_numpy(a) for a in batch[1:]))
        for batch in (_ended(stream, deadline) if is_open else stream)
    ]
    if batches[0].y is None:
        raise checks.refuse("y", "hold the targets, unless a dataset yields them", None)
    return _joined(batches, "x")


def _joined(batches: list[data.Batch], name: str) -> data.Batch:
    shapes = {tuple(np.shape(a)[1:] for a in keras.tree.flatten(batch)) for batch in batches}
    if len(shapes) > 1:
        rule = "give examples of one shape: pad them, and give the padding zero weight"
        raise checks.refuse(name, rule, sorted(shapes)[:2])
    whole = data.concatenate(batches)
    data.count(whole, "x`, `y` and any `sample_weight")
    return whole


def _with_validation(batch: data.Batch, held: data.Batch) -> data.Batch:
    def weighted(own: data.Batch, other: data.Batch) -> data.Batch:
        if own.sample_weight is not None or other.sample_weight is None:
            return own
        count = data.count(own.x)
        ones = keras.tree.map_structure(
            lambda w: np.ones((count, *w.shape[1:])), other.sample_weight
        )
        return own._replace(sample_weight=ones)

    data.count(held, "validation_data")
    return _joined([weighted(batch, held), weighted(held, batch)], "validation_data")


def read(
    x: Data, y: Arrays | None, weights: Arrays | None, validation: Any, deadline: float
) -> Examples:
    """Takes the arguments of `fit` into memory."""
    schema = Schema.of(x, y)
    if data.is_used_up(x) or isinstance(x, keras.utils.PyDataset):
        # Its batches may be tables.
        first = list(itertools.islice(rest := data.raw_batches(x), 1))
        schema = Schema.of(*data.as_tuple(first[0])[:2]) if _is_labelled(first) else schema
        x = itertools.chain(first, rest) if data.is_used_up(x) else x
    batch = _gathered(*schema.arranged(x, y), weights, deadline)
    schema, training = schema.or_of(*batch[:2]), data.count(batch.x)
    if validation is not None:
        is_arrays = isinstance(validation, tuple | list) and len(validation) in (2, 3)
        if not (is_arrays or data.is_stream(validation)):
            rule = "be `(x, y)`, `(x, y, sample_weight)` or a dataset of those"
            raise checks.refuse("validation_data", rule, type(validation))
        given = schema.arranged_set(validation)
        parts: Any = (*given, None)[:3] if is_arrays else (given, None, None)
        batch = _with_validation(batch, _gathered(parts[0], parts[1], parts[2], deadline))
    return Examples(batch, training, schema)


def _is_labelled(first: list[Any]) -> bool:
    return bool(first) and isinstance(data.as_tuple(first[0]), tuple)


def _are_equal(first: Any, second: Any) -> bool:
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")


def check_order(x: Data, groups: Any, ordered: bool, validation: Any) -> None:
    """Refuses ways of leaving examples out that contradict one another, or that `x` cannot keep."""
    if groups is not None and (ordered or validation is not None):
        raise checks.refuse("groups", "be None beside `ordered` or `validation_data`", type(groups))
    if groups is not None and data.is_stream(x):
        rule = "come with arrays, since a dataset may yield its rows in any order"
        raise checks.refuse("groups", rule, f"groups beside a {type(x).__name__}")
    if ordered and isinstance(x, tf.data.Dataset):
        first, again = (keras.tree.flatten(next(data.labelled(x))) for _ in range(2))
        if not all(map(_are_equal, first, again)):
            rule = "keep its order from pass to pass, for examples that are `ordered`"
            raise checks.refuse("x", rule, "a dataset that shuffles")


def require_enough(has_target: np.ndarray, name: str) -> None:
    if has_target.sum() < LEAST_EXAMPLES:
        rule = f"hold at least {LEAST_EXAMPLES} examples with targets whose weight is not zero"
        raise checks.refuse(name, rule, f"{has_target.sum()} examples")


def single_array(x: Arrays) -> np.ndarray:
    """The inputs of a job without a network, which must be one array of numbers."""
    if not isinstance(x, np.ndarray):
        rule = (
            "be one array `[n, ...]` unless a network is given. Stack a list of examples by "
            "`np.stack`, or by `bayesconv.datasets.stack` where their sizes differ"
        )
        raise checks.refuse("x", rule, f"{len(keras.tree.flatten(x))} arrays")
    if x.dtype.kind not in "biuf":
        raise checks.refuse("x", "hold numbers: encode its text", f"text, such as {x.flat[0]!r}")
    return x


def as_declared(x: Arrays, network: Network) -> Arrays:
    """`x` in the structure of a graph model's inputs, with any last axis of 1 that they have."""
    specs = structure.input_specs(network) if structure.is_graph(network) else None
    if specs is None:
        return x
    names = [tensor.name for tensor in network.inputs]
    leaves = keras.tree.flatten(x := structure.by_position(network, x))
    is_misnamed = isinstance(x, Mapping) and len(names) > 1
    if len(leaves) != len(names) or (is_misnamed and set(x) != set(map(str, specs))):
        wanted = list(specs) if isinstance(specs, Mapping) else names
        given = list(x) if isinstance(x, Mapping) else f"{len(leaves)} arrays"
        raise checks.refuse("x", f"hold an array for each of the inputs {wanted}", given)
    x = structure.with_channel(network, keras.tree.pack_sequence_as(specs, leaves))
    if error := structure.misfit(network, x):
        raise error
    for spec, values in zip(*map(keras.tree.flatten, (specs, x)), strict=True):
        if values.dtype.kind in "OSU" and spec.dtype != tf.string:
            rule = f"hold numbers for an input of the type {spec.dtype.name}: encode its text"
            raise checks.refuse("x", rule, f"text, such as {values.flat[0]!r}")
    return x


def numbered(outputs: Outputs, batch: data.Batch) -> tuple[Outputs, data.Batch]:
    """Likelihoods that know the names of any text labels, and a batch with their numbers.

    The targets and the sample weights come in the structure of the likelihoods.
    """
    targets, weights = outputs.targets(batch.y, batch.sample_weight)
    each = [one.for_labels(y) for one, y in zip(outputs.likelihoods, targets, strict=True)]
    targets = [one.numbered(y) for one, y in zip(each, targets, strict=True)]
    if batch.sample_weight is not None:
        ones = np.ones(len(targets[0]), "float32")
        batch = batch._replace(
            sample_weight=outputs.pack([ones if w is None else w for w in weights])
        )
    return Outputs(outputs.net, outputs.pack(each)), batch._replace(y=outputs.pack(targets))
