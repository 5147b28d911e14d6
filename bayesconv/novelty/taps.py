"""Reads the features inside a network. A *tap* names the inputs or the outputs of one layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.layers import masks
from bayesconv.layers.base import RandomLayer
from bayesconv.likelihoods import targets
from bayesconv.network import structure
from bayesconv.network.links import source_of
from bayesconv.utils import checks
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Call, current_pass

# Bounds the cost, since each depth has a covariance to fit, to store and to multiply by.
_DEPTHS = 4
# Outputs with fewer channels than this are a model's answers, and not features.
_LEAST_WIDTH = 16
# Bounds a covariance to 32 MiB: of more channels, evenly spaced ones are read. Files depend on it.
_MAX_CHANNELS = 2048


class Tap(NamedTuple):
    """Where features are read. The defaults are what the files before format 6 mean.

    Attributes:
        place: The layer's place in the network.
        side: `"inputs"` or `"outputs"`.
        call: Which of the layer's calls.
        is_masked: Whether some positions are padding. One more channel then says which are not.
    """

    place: str
    side: str
    call: int = -1
    is_masked: bool = False

    def split(self, values: Any) -> tuple[Any, Any]:
        """What `reading` gives, as the features and any `[n] + positions + [1]` of their mask."""
        return (values[..., :-1], values[..., -1:]) if self.is_masked else (values, None)


def _mask(calls: list[Call], values: tf.Tensor) -> tf.Tensor | None:
    """The mask of `values`; or since a convolution drops masks, any mask of the same positions."""
    outputs = (each for call in calls for each in keras.tree.flatten(call.outputs))
    like = (
        each
        for each in (values, *outputs)
        if isinstance(each, tf.Tensor) and (tf.executing_eagerly() or each.graph is values.graph)
        if each.shape.rank > 2 and each.shape[1:-1] == values.shape[1:-1]
    )
    candidates = (mask for mask in map(masks.read, like) if mask is not None)
    return next((mask for mask in candidates if mask.shape.rank == values.shape.rank - 1), None)


def is_channels_first(net: Network) -> bool:
    return any(getattr(x, "data_format", None) == "channels_first" for x in structure.walk(net))


def read(net: Network, taps: Sequence[Tap], calls: list[Call]) -> list[tf.Tensor]:
    """Each tap of a pass that made these calls, `[n] + positions + [channels]`."""
    places, moves, features = structure.walk(net), is_channels_first(net), []
    for tap in taps:
        own = [call for call in calls if places.get(call.layer) == tap.place]
        values = tf.cast(tensor := _tensor(own[tap.call], tap.side), tf.float32)
        values = targets.move(values, 1, -1) if moves else values
        step = -(-values.shape[-1] // _MAX_CHANNELS)
        values = values[..., ::step] if step > 1 else values
        if tap.is_masked:
            mask = tf.cast(_mask(calls, tensor), tf.float32)
            values = tf.concat([values, mask[..., None]], -1)
        features.append(values)
    return features


def reading(net: Network, taps: Sequence[Tap]) -> Callable[..., list[tf.Tensor]]:
    """A call of a program's network that gives its taps."""

    def call(x: Tensors, training: bool) -> list[tf.Tensor]:
        net(x, training=training)
        current: Any = current_pass.get()
        return read(net, taps, current.calls)

    return call


def choose(program: Program, x: Arrays, names: Sequence[str] | None) -> list[Tap]:
    """The outputs of the layers of these names. By default, taps at evenly spaced depths.

    A layer that is shared, as by the towers of two inputs, is read in each of its calls.
    """
    names = [names] if isinstance(names, str) else names
    size, places = program.trace(x).batch_size or 3, structure.walk(program.net)

    def look(x: Tensors) -> list[Tap]:
        _, calls = program.calls(x, needs_gradients=False)
        of_layer = {call.layer: [c for c in calls if c.layer is call.layer] for call in calls}
        last = [call for call in calls if call is of_layer[call.layer][-1]]
        chosen = _by_depth(last, size) if names is None else _by_name(last, size, names)
        return [
            Tap(places[call.layer], side, index, _mask(calls, _tensor(call, side)) is not None)
            for final, side in chosen
            for index, call in enumerate(of_layer[final.layer])
            if _has_features(call, side, size)
        ]

    return program.inspect(look, x, size)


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
    """Taps the inputs of layers with kernels, which have been normalised, activated and pooled."""
    flattened = {
        source_of(call.outputs).op: call
        for call in calls
        if isinstance(call.layer, keras.layers.Flatten) and _has_features(call, "inputs", examples)
    }
    kernels, readers = [call for call in calls if _mixes_channels(call.layer)], {}
    # The first one reads the data itself.
    for call in kernels[1:] or kernels:
        if _has_features(call, "inputs", examples):
            values = _tensor(call, "inputs")
            source = source_of(values).op
            readers[source] = flattened.get(source, call) if values.shape.rank == 2 else call
    taps = [(call, "inputs") for call in readers.values()]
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
