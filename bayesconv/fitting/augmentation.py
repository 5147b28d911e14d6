"""Sources whose examples are changed at random: by our policies, or by the user's own function."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.fitting import policies
from bayesconv.fitting.policies import POLICIES, Changes
from bayesconv.fitting.source import ArraySource
from bayesconv.inference.input_views import takes_tokens
from bayesconv.inference.training_set import TrainingSet
from bayesconv.interop.copying import Copier
from bayesconv.predictors.sizes import Shapes
from bayesconv.predictors.views import viewed
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.data import Batch
from bayesconv.utils.types import Tensors
from bayesconv.weights.noise import hash_name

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


class _Changed(ArraySource):
    """Its `steps` are whole batches, changed before they enter the graph."""

    def _changed(self, rows: np.ndarray, random: np.random.Generator) -> Batch:
        """The examples `[members, batch]` of one step, with their first two axes as one."""
        raise NotImplementedError

    def steps(self, run: str, start: int, stop: int) -> Tensors:
        batches = []
        for step, rows in enumerate(super().steps(run, start, stop).numpy(), start):
            batch = self._changed(rows, np.random.default_rng([self._seed, hash_name(run), step]))
            if (split := self._examples.program.split) and self._examples.skips_trunk:
                batch = batch._replace(x=split.trunk(batch.x, training=False))
            batches.append([part for part in batch if part is not None])

        def stacked(*each: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.stack(each), [len(each), *rows.shape, *each[0].shape[1:]])

        return keras.tree.map_structure(stacked, *batches)

    def batch(self, step: Tensors) -> Batch:
        return Batch(*step)

    def _given(self, rows: np.ndarray) -> Batch:
        return Batch(data.take(self._examples.x, rows), *self._examples.targets(rows))


class ByPolicies(_Changed):
    """Each member's examples change under a policy of its own. All begin with none.

    Attributes:
        candidates: The numbers of the policies that suit the data.
        policies: The number of each member's policy.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shapes = _shapes(self._examples)
        self.candidates = policies.candidates(len(self._shapes.sizes))
        self.policies = [0] * len(self._rows)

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

    def _changed(self, rows: np.ndarray, random: np.random.Generator) -> Batch:
        own = [POLICIES[number] for number in np.repeat(self.policies, rows.shape[1])]
        shapes, outputs = self._shapes, self._examples.outputs
        changes, (x, y, weights) = (
            Changes.drawn(own, shapes.sizes, random),
            self._given(rows.ravel()),
        )

        def moved(values: Any, name: str) -> Any:
            each = zip(outputs.flat(values, name), _placed_outputs(self._examples), strict=True)
            return values if values is None else outputs.pack([mask(*pair) for pair in each])

        def mask(values: tf.Tensor, is_placed: bool) -> tf.Tensor:
            # A weight may be one for the whole example, and labels lack the axis of channels.
            first = shapes.first if values.shape.rank > len(shapes.sizes) + 1 else 1
            has_positions = values.shape[first : first + len(shapes.sizes)] == shapes.sizes
            return changes.of_masks(values, first) if is_placed and has_positions else values

        x = shapes.map(lambda a: changes.of_inputs(a, shapes.first), data.to_tensors(x))
        return Batch(x, moved(y, "the targets `y`"), moved(weights, "sample_weight"))


class ByUser(_Changed):
    """Calls a layer or a function on each member's batch alone, so that no fold mixes in."""

    def __init__(self, augment: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        is_layer = isinstance(augment, keras.Layer)
        if is_layer and any(_placed_outputs(self._examples)):
            rule = "be a function of `(x, y)` that moves the masks too, as a layer of `x` would not"
            raise checks.refuse("augment", rule, type(augment).__name__)
        weights = keras.tree.flatten(self._examples.targets(None)[1])
        if not is_layer and any(each is not None and each.shape.rank > 1 for each in weights):
            rule = (
                "hold one weight for each example beside a function `augment`: use `ignore_label`"
            )
            raise checks.refuse("sample_weight", rule, "weights for each target")
        layer = Copier()(augment) if is_layer else None
        self._function = (lambda x, y: (layer(x, training=True), y)) if layer else augment

    def _changed(self, rows: np.ndarray, random: np.random.Generator) -> Batch:
        batches = []
        for x, y, weights in map(self._given, rows):
            pair = self._function(x, data.to_numpy(y))
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise checks.refuse("augment", "return the pair `(x, y)`", type(pair))
            changed = data.to_tensors(pair[0]), arrays.map_arrays(arrays.to_tensor, pair[1])
            if (count := data.count(changed, "augment")) != rows.shape[1]:
                raise checks.refuse("augment", f"keep a batch's {rows.shape[1]} examples", count)
            batches.append(Batch(*changed, weights))
        return data.concatenate(batches)


def source(augment: Augment, examples: TrainingSet, *arguments: Any) -> ArraySource:
    """The source for `fit`'s argument. The others are those of `ArraySource`."""
    if callable(augment):
        return ByUser(augment, examples, *arguments)
    is_tried = augment == "auto" and ByPolicies.suits(examples)
    return (ByPolicies if is_tried else ArraySource)(examples, *arguments)
