"""What one trace of a network tells about it, without running it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine.recording import Recording
from bayesconv.interop.internals import has_custom_gradient
from bayesconv.likelihoods.outputs import Heads
from bayesconv.network import links, structure
from bayesconv.utils.arrays import example_bytes
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.random_weight import RandomWeight

_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "RngRead")


class Trace(NamedTuple):
    """The facts about a network on inputs of one shape.

    Attributes:
        heads: Those about its outputs.
        is_masked: Whether any output has a mask.
        output_bytes: The size of one example's outputs.
        activation_bytes: The size of the largest activation of one example.
        varying_bytes: The same, among those that depend on the random weights or feed them.
        called: The place of each layer that was called, in the order of the calls.
        repeated: The weights of those of our layers that one pass calls more than once.
        is_random: Whether the outputs can vary under fixed weights, as with dropout that stays on.
        recomputes: Whether a gradient would run a random layer again, without its draw.
        has_own_gradients: Whether some op's gradient is Python code that belongs to this trace.
        chain: Where an output is computed from another, their indices in that order; else empty.
        batch_size: None, unless the network needs to know it before it runs.
        identity: Equal for traces that compute the same; None if one calls back into Python.
    """

    heads: Heads
    is_masked: bool
    output_bytes: int
    activation_bytes: int
    varying_bytes: int
    called: list[str]
    repeated: frozenset[RandomWeight]
    is_random: bool
    recomputes: bool
    has_own_gradients: bool
    chain: list[int]
    batch_size: int | None
    identity: Hashable

    @property
    def outputs(self) -> Tensors:
        """The outputs' `TensorSpec`s, in their own structure."""
        return self.heads.specs


def specs_of(x: Any, leading: Sequence[int | None] = (None,)) -> Tensors:
    """The specs of arrays like those in `x`, with `leading` in the place of their first axis."""
    return keras.tree.map_structure(lambda a: tf.TensorSpec([*leading, *a.shape[1:]], a.dtype), x)


def signature(x: Arrays) -> str:
    """Equal for inputs that differ only in their number of examples."""
    return repr(keras.tree.map_structure(lambda a: (tuple(a.shape[1:]), tf.as_dtype(a.dtype)), x))


def reached(graph: tf.Graph, sources: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that make `sources`, and all that depend on them."""
    found = {tensor.op for tensor in sources}
    for op in graph.get_operations():
        if any(t.op in found for t in op.inputs) or any(c in found for c in op.control_inputs):
            found.add(op)
    return found


def _largest(tensors: Iterable[tf.Tensor], batch_size: int | None) -> int:
    """The bytes per example of the largest activation among `tensors`."""
    floating = (t for t in tensors if t.dtype.is_floating and t.shape.rank)
    return max((example_bytes(t) for t in floating if t.shape[0] == batch_size), default=4)


def _repeated(places: dict[Network, str], called: list[Network]) -> frozenset[RandomWeight]:
    # Along a time axis, these call the layers in them many times, but are traced as one call.
    loops = (
        layer
        for layer in places
        if isinstance(layer, keras.layers.TimeDistributed | keras.layers.RNN)
    )
    again = {inner for layer in loops for inner in structure.walk(layer)}
    seen: set[Network] = set()
    for layer in called:
        (again if layer in seen else seen).add(layer)
    return frozenset(w for layer in again for w in getattr(layer, "random_weights", {}).values())


def _chain(graph: tf.Graph, outputs: list[tf.Tensor]) -> list[int]:
    later = [reached(graph, [y]) for y in outputs] if len(outputs) > 1 else [set()]
    depths = [sum(y.op in each for each in later) for y in outputs]
    return sorted(range(len(outputs)), key=depths.__getitem__) if max(depths) > 1 else []


def facts(recording: Recording, places: dict[Network, str], batch_size: int | None) -> Trace:
    """What a recording shows of the network whose layers have these places."""
    graph, outputs, current = recording.graph, recording.result.outputs, recording.current
    types, calls = {node.op for node in recording.nodes}, current.calls or []
    called = [call.layer for call in calls]
    # A call back into Python may do anything.
    calls_python = any(name.endswith("PyFunc") for name in types)
    varying = reached(graph, recording.values.weights)
    (made,) = current.outputs or []
    heads = Heads(
        specs_of(outputs),
        keras.tree.map_structure(links.last_op, outputs),
        keras.tree.map_structure(lambda y: links.is_channels_first(y, calls), made),
    )
    return Trace(
        heads,
        any(mask is not None for mask in keras.tree.flatten(recording.result.masks)),
        max(sum(example_bytes(y, 0) for y in keras.tree.flatten(outputs)) // (batch_size or 1), 1),
        _largest((t for op in graph.get_operations() for t in op.outputs), batch_size),
        _largest((t for op in varying for t in (*op.inputs, *op.outputs)), batch_size),
        [places[layer] for layer in called],
        _repeated(places, called),
        current.draws_seeds or calls_python or any(name.startswith(_RANDOM) for name in types),
        current.recomputes,
        any(map(has_custom_gradient, recording.nodes)),
        _chain(graph, keras.tree.flatten(outputs)),
        batch_size,
        None if calls_python else recording.identity,
    )
