"""Reads the features inside a network. A *tap* names the inputs or the outputs of one layer."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import passes, tracing
from bayesconv.engine.program import Program
from bayesconv.layers.base import RandomLayer
from bayesconv.likelihoods import targets
from bayesconv.network import structure, table
from bayesconv.network.links import source_of
from bayesconv.utils import checks
from bayesconv.utils.cache import TRACING
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Call, Pass

_DEPTHS = 4
# Outputs with fewer channels than this are a model's answers, and not features.
_LEAST_WIDTH = 16
# Of more channels than this, evenly spaced ones are read.
_MAX_CHANNELS = 2048


class Tap(NamedTuple):
    """The place of a layer, and `"inputs"` or `"outputs"`. Of several calls, the last counts."""

    place: str
    side: str


class Reader:
    """Runs a network at the means of its weights, and gives the tensors at some taps."""

    def __init__(self, program: Program) -> None:
        self.program, self._places = program, structure.walk(program.net)
        self._stock = program.undrawn(program.own)
        formats = {getattr(layer, "data_format", None) for layer in self._places}
        self.is_channels_first = "channels_first" in formats

    def numbers(self) -> list[tf.Tensor]:
        """All the values that a run reads."""
        means = table.first_means(self.program.own)
        return [*map(tf.convert_to_tensor, self._stock), *means.values()]

    def _calls(self, x: Tensors, numbers: list[tf.Tensor]) -> list[Call]:
        calls: list[Call] = []
        count, own = len(self._stock), self.program.own.values()
        current = Pass(
            dict(zip(own, numbers[count:], strict=True)), needs_gradients=False, calls=calls
        )
        values = zip(self._stock, numbers[:count], strict=True)
        passes.one_draw(self.program.net, x, current, values, tf.zeros(2, tf.int64))
        return calls

    def __call__(
        self, x: Tensors, numbers: list[tf.Tensor], taps: Sequence[Tap]
    ) -> list[tf.Tensor]:
        """For each tap, `[n] + positions + [channels]` in float32."""
        last = {self._places[call.layer]: call for call in self._calls(x, numbers)}
        found = []
        for place, side in taps:
            values = tf.cast(_tensor(last[place], side), tf.float32)
            values = targets.move(values, 1, -1) if self.is_channels_first else values
            step = -(-values.shape[-1] // _MAX_CHANNELS)
            found.append(values[..., ::step] if step > 1 else values)
        return found

    def choose(self, x: Arrays, names: Sequence[str] | None) -> list[Tap]:
        """The outputs of the layers of these names. By default, taps at evenly spaced depths."""
        size = self.program.trace(x).batch_size or 3
        found: list[Tap] = []

        def look(x: Tensors) -> None:
            calls = self._calls(x, self.numbers())
            last = {call.layer: call for call in calls}.values()
            calls = [call for call in calls if any(call is each for each in last)]
            chosen = _by_depth(calls, size) if names is None else _by_name(calls, size, names)
            found.extend(Tap(self._places[call.layer], side) for call, side in chosen)

        with TRACING:
            specs = keras.tree.map_structure(lambda a: tracing.spec_of(a, [size]), x)
            tf.function(look, autograph=False).get_concrete_function(specs)
        return found


def _tensor(call: Call, side: str) -> tf.Tensor:
    return keras.tree.flatten(getattr(call, side))[0]


def _has_features(call: Call, side: str, examples: int) -> bool:
    """Whether it is a floating tensor with examples and channels, and from outside any loop."""
    values = _tensor(call, side)
    return (
        getattr(values, "graph", None) is tf.compat.v1.get_default_graph()
        and isinstance(values, tf.Tensor)
        and values.dtype.is_floating
        and (values.shape.rank or 0) > 1
        and values.shape.is_fully_defined()
        and values.shape[0] == examples
    )


def _mixes_channels(layer: Network) -> bool:
    """Whether it holds a kernel, in itself or in the cell of a recurrent layer."""
    if isinstance(layer, RandomLayer):
        return any(len(weight.spec.shape) > 1 for weight in layer.random_weights.values())
    is_whole = isinstance(layer, keras.layers.RNN | keras.layers.TimeDistributed)
    own = layer.weights if is_whole else structure.direct_variables(layer).values()
    return any(variable.ndim > 1 for variable in own)


def _by_name(calls: list[Call], examples: int, names: Sequence[str]) -> list[tuple[Call, str]]:
    usable = {c.layer.name: c for c in calls if _has_features(c, "outputs", examples)}
    if not names or (unknown := [name for name in names if name not in usable]):
        rule = "name layers that the model calls, and whose outputs are floating features"
        raise checks.refuse("layers", rule, unknown if names else names)
    return [(usable[name], "outputs") for name in names]


def _by_depth(calls: list[Call], examples: int) -> list[tuple[Call, str]]:
    """What the kernels read has passed its normalisation, activation and pooling."""
    flattened = {
        source_of(call.outputs): call
        for call in calls
        if isinstance(call.layer, keras.layers.Flatten) and _has_features(call, "inputs", examples)
    }
    kernels, found = [call for call in calls if _mixes_channels(call.layer)], {}
    # The first one reads the data itself.
    for call in kernels[1:] or kernels:
        if _has_features(call, "inputs", examples):
            values = _tensor(call, "inputs")
            source = source_of(values)
            found[source] = (
                flattened.get(source, call) if values.shape.rank == 2 else call,
                "inputs",
            )
    taps = list(found.values())
    # A model without a head ends in its best features, which are wide. Its own call is the first.
    whole = (calls[0], "outputs")
    if _has_features(*whole, examples) and (
        not taps or _tensor(*whole).shape[-1] >= max(_tensor(*taps[-1]).shape[-1], _LEAST_WIDTH)
    ):
        taps.append(whole)
    if not taps:
        raise checks.refuse(
            "model", "compute floating features of each example", calls[0].layer.name
        )
    depths = np.ceil(np.arange(1, _DEPTHS + 1) * len(taps) / _DEPTHS).astype(int)
    return [taps[depth - 1] for depth in np.unique(depths)]
