"""A user's training data as arrays that the network and its likelihoods take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.inference.streaming.held import Held
from bayesconv.inference.streaming.survey import Survey
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.network import structure
from bayesconv.utils import checks, data
from bayesconv.utils.data import Batch
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, Network

# One for each of ten members to leave out.
LEAST_EXAMPLES = 10


class Examples(NamedTuple):
    """All that `fit` was given.

    Attributes:
        batch: The training examples, and then any for validation. Of a stream it has a sample.
        training: How many of those are for training.
        schema: Their form, as the user gave them.
        groups: The user's; or for patches, those of their examples.
        batch_size: That of the user's dataset, if `x` was one.
        of_training: The survey of the stream of training examples, if that goes beyond `batch`.
        of_validation: The same for the validation data.
        validation_keys: The sorted keys of the validation examples, which such a stream of training
            examples must not train on.
    """

    batch: Batch
    training: int
    schema: Schema
    groups: Any = None
    batch_size: int | None = None
    of_training: Survey | None = None
    of_validation: Survey | None = None
    validation_keys: np.ndarray = np.empty(0, "uint64")

    @property
    def has_validation(self) -> bool:
        return self.training < data.count(self.batch.x)

    @property
    def of_held_out(self) -> Survey | None:
        return self.of_validation if self.has_validation else self.of_training

    def held(self, prediction: Any = None) -> Held:
        """The held-out examples of `batch`."""
        y, weights = data.take(self.batch[1:], slice(self.training * self.has_validation, None))
        found = self.of_held_out
        places = (
            found.places(found.keys) if found and len(found.others) else np.arange(data.count(y))
        )
        return Held(places, y, weights, prediction)


def _are_equal(first: Any, second: Any) -> bool:
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")


def check_order(x: Data, groups: Any, ordered: bool, validation: Any) -> None:
    """Refuses ways of leaving examples out that contradict one another, or that `x` cannot keep."""
    if groups is not None and (ordered or validation is not None):
        raise checks.refuse("groups", "be None beside `ordered` or `validation_data`", type(groups))
    if groups is not None and data.is_stream(x):
        rule = "come with arrays, since a dataset may yield its rows in any order"
        raise checks.refuse("groups", rule, f"groups beside a {type(x).__name__}")
    if ordered and isinstance(x, tf.data.Dataset) and validation is None:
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
        rule = "be one array `[n, ...]`, or a list of examples, unless a network is given"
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


def numbered(outputs: Outputs, batch: Batch) -> tuple[Outputs, Batch]:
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
