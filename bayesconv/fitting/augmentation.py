"""Sources of whole batches: a stream's, or changed by our policies or by the user's function."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.fitting import policies
from bayesconv.fitting.feed import Feed
from bayesconv.fitting.policies import POLICIES, Changes
from bayesconv.fitting.source import UNCHANGED, ArraySource
from bayesconv.inference.input_views import takes_tokens
from bayesconv.inference.training_set import TrainingSet
from bayesconv.interop.copying import Copier
from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views import viewed
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.arrays import widen
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Tensors
from bayesconv.weights.noise import hash_name

# A stream's steps are stacked up to so many bytes. Beyond that the copy costs more than a call.
_STACKED_BYTES = 2**20

# `"auto"`, None, a Keras layer, or a function from `(x, y)` to another such pair.
Augment = str | Callable[..., Any] | None


def check(augment: Augment) -> None:
    if not (
        augment is None or callable(augment) or (isinstance(augment, str) and augment == "auto")
    ):
        raise checks.refuse("augment", "be 'auto', None, a Keras layer or a function", augment)


def _shapes(examples: TrainingSet) -> Shapes:
    return Shapes(examples.x, viewed.channel_axis(examples.program.net))


def _placed_outputs(examples: TrainingSet) -> list[bool]:
    """For each likelihood, whether its output has positions."""
    specs = examples.outputs.flat(examples.trace.outputs)
    return [viewed.has_positions(_shapes(examples), spec) for spec in specs]


class WholeBatches(ArraySource):
    """Its `steps` are whole batches, made before they enter the graph.

    With a `feed`, training takes that stream's batches. The `steps` of the examples in memory still
    serve where the same ones are needed again and again.
    """

    def __init__(self, feed: Feed | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._feed, self._members = feed, len(self._rows)

    def _changed(self, batch: Batch, random: np.random.Generator) -> Batch:
        """The examples of one step, of which the members' come one after another."""
        return batch

    def _with_features(self, batch: Batch) -> Batch:
        return batch._replace(x=self._examples.features(batch.x))

    def _ready(self, run: str, start: int, batches: Iterable[Batch]) -> Iterator[Batch]:
        for step, batch in enumerate(batches, start):
            random = np.random.default_rng([self._seed, hash_name(run), step])
            yield self._with_features(batch if run == UNCHANGED else self._changed(batch, random))

    def _stacked(self, batches: Iterable[Batch]) -> Tensors:
        def stacked(*each: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.stack(each), [len(each), self._members, -1, *each[0].shape[1:]])

        given = ([part for part in batch if part is not None] for batch in batches)
        return keras.tree.map_structure(stacked, *given)

    def steps(self, run: str, start: int, stop: int) -> Tensors:
        held, rows = self._examples, super().steps(run, start, stop).numpy()

        def inputs(own: np.ndarray) -> Tensors:
            return data.to_tensors(data.take(held.x, own)) if held.skips_trunk else held.inputs(own)

        batches = (Batch(inputs(own), *held.targets(own)) for own in rows.reshape(len(rows), -1))
        return self._stacked(self._ready(run, start, batches))

    def _fed(self, feed: Feed, run: str, start: int, stop: int) -> Iterator[Batch]:
        return self._ready(run, start, feed.batches(run, start, stop, lambda batch: batch))

    def blocks(self, run: str, start: int, stop: int) -> Iterator[Tensors]:
        if self._feed is None:
            yield self.steps(run, start, stop)
            return
        batches = self._fed(self._feed, run, start, stop)
        for _, alike in itertools.groupby(batches, data.count):
            for first in alike:
                size = sum(map(arrays.example_bytes, keras.tree.flatten(first.x))) * data.count(
                    first
                )
                some = [first, *itertools.islice(alike, _STACKED_BYTES // size)]  # noqa: B031
                start += len(some)
                yield self._stacked(some)
        self.end = start if start < stop else None

    def batch(self, step: Tensors) -> Batch:
        return Batch(*step)


class AsFed(WholeBatches):
    """A stream's batches with no change, so that a frozen trunk runs once for all the members."""

    def _fed(self, feed: Feed, run: str, start: int, stop: int) -> Iterator[Batch]:
        return feed.batches(run, start, stop, self._with_features)


class ByPolicies(WholeBatches):
    """Each member's examples change under a policy of its own. All begin with none.

    Attributes:
        candidates: The numbers of the policies that suit the data.
        policies: The number of each member's policy.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shapes = _shapes(self._examples)
        self.candidates = policies.candidates(len(self._shapes.sizes))
        self.policies = [0] * self._members

    @staticmethod
    def suits(examples: TrainingSet) -> bool:
        """Whether the inputs are quantities at positions, which any masks share.

        Frozen first layers are worked out once for each example, which a change would undo.
        """
        shapes, specs = _shapes(examples), examples.outputs.flat(examples.trace.outputs)
        pairs = zip(specs, _placed_outputs(examples), strict=True)
        fits = all(
            spec.shape[shapes.axes] == shapes.sizes for spec, is_placed in pairs if is_placed
        )
        is_plain = not (takes_tokens(examples.program.net) or examples.skips_trunk)
        return fits and is_plain and max(shapes.sizes, default=1) > 1

    def _changed(self, batch: Batch, random: np.random.Generator) -> Batch:
        (x, y, weights), shapes, outputs = batch, self._shapes, self._examples.outputs
        if not any(self.policies):
            return batch._replace(x=shapes.map(widen, x))
        own = [POLICIES[n] for n in np.repeat(self.policies, data.count(x) // self._members)]
        changes = Changes.drawn(own, shapes.sizes, random)

        def moved(values: Any, name: str) -> Any:
            each = zip(outputs.flat(values, name), _placed_outputs(self._examples), strict=True)
            return values if values is None else outputs.pack([mask(*pair) for pair in each])

        def mask(values: tf.Tensor, is_placed: bool) -> tf.Tensor:
            # A weight may be one for the whole example, and labels lack the axis of channels.
            first = shapes.first if values.shape.rank > len(shapes.sizes) + 1 else 1
            has_positions = values.shape[first : first + len(shapes.sizes)] == shapes.sizes
            return changes.of_masks(values, first) if is_placed and has_positions else values

        x = shapes.map(lambda a: changes.of_inputs(a, shapes.first), x)
        return Batch(x, moved(y, "the targets `y`"), moved(weights, "sample_weight"))


class ByUser(WholeBatches):
    """Calls a layer or a function on each member's batch alone, so that no fold mixes in.

    A function cannot move the weights that mark a frame's padding. So where those are the only
    weights, which `is_padded` says, the padding takes the target of its example's first corner.
    """

    def __init__(self, augment: Any, is_padded: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_padded = is_padded
        is_layer = isinstance(augment, keras.Layer)
        if is_layer and any(_placed_outputs(self._examples)):
            rule = "be a function of `(x, y)` that moves the masks too, as a layer of `x` would not"
            raise checks.refuse("augment", rule, type(augment).__name__)
        weights = [] if is_padded else keras.tree.flatten(self._examples.targets(None)[1])
        if not is_layer and any(each is not None and each.shape.rank > 1 for each in weights):
            rule = (
                "hold one weight for each example beside a function `augment`: use `ignore_label`"
            )
            raise checks.refuse("sample_weight", rule, "weights for each target")
        layer = Copier()(augment) if is_layer else None
        self._function = (lambda x, y: (layer(x, training=True), y)) if layer else augment

    def _changed(self, batch: Batch, random: np.random.Generator) -> Batch:
        if self._is_padded:
            x, y, inside = batch
            corner = y[:, *[slice(1)] * (inside.shape.rank - 1)]
            batch = Batch(x, tf.where(inside[..., *[None] * (y.ndim - inside.ndim)] > 0, y, corner))
        batches, size = [], data.count(batch.x) // self._members
        for start in range(0, self._members * size, size):
            x, y, weights = data.take(batch, slice(start, start + size))
            pair = self._function(data.to_numpy(x), data.to_numpy(y))
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise checks.refuse("augment", "return the pair `(x, y)`", type(pair))
            changed = data.to_tensors(pair[0]), arrays.map_arrays(arrays.to_tensor, pair[1])
            if (count := data.count(changed, "augment")) != size:
                raise checks.refuse("augment", f"keep a batch's {size} examples", count)
            batches.append(Batch(*changed, weights))
        return data.concatenate(batches)


def source(
    augment: Augment, is_padded: bool, feed: Feed | None, examples: TrainingSet, *arguments: Any
) -> ArraySource:
    """The source for `fit`'s argument. The others are those of `ArraySource`."""
    if callable(augment):
        return ByUser(augment, is_padded, feed, examples, *arguments)
    if augment == "auto" and ByPolicies.suits(examples):
        return ByPolicies(feed, examples, *arguments)
    return AsFed(feed, examples, *arguments) if feed else ArraySource(examples, *arguments)
