"""What one trace of a network tells about it, without running it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine.scope import Substitution
from bayesconv.layers import masks
from bayesconv.network import links, structure
from bayesconv.utils import arrays
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Pass, current_pass, setting
from bayesconv.weights.random_weight import RandomWeight, Table

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_NESTING = {*_CALLS, "While", "If", "Case", "StatelessWhile", "StatelessIf", "StatelessCase"}
_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "RngRead")


class IgnoredDrawError(ValueError):
    """A network runs without the weights that it is given."""


class Trace(NamedTuple):
    """The facts about a network on inputs of one shape.

    Attributes:
        outputs: The outputs' `TensorSpec`s, in their own structure.
        last_ops: The type of the op that makes each output, in that structure.
        channels_first: Whether each is known to have its channels first, in that structure.
        is_masked: Whether any has a mask.
        activation_bytes: The size of the largest activation of one example.
        varying_bytes: The same, among those that depend on the random weights or feed them.
        called: The place of each layer that was called, in the order of the calls.
        repeated: The weights of those of our layers that one pass calls more than once.
        is_random: Whether the outputs can vary under fixed weights, as with dropout that stays on.
        batch_size: None, unless the network needs to know it before it runs.
    """

    outputs: Tensors
    last_ops: Any
    channels_first: Any
    is_masked: bool
    activation_bytes: int
    varying_bytes: int
    called: list[str]
    repeated: frozenset[RandomWeight]
    is_random: bool
    batch_size: int | None

    @property
    def output_bytes(self) -> int:
        """The size of one example's outputs."""
        return sum(map(example_bytes, keras.tree.flatten(self.outputs)))


def spec_of(a: Any, leading: Sequence[int | None] = (None,)) -> tf.TensorSpec:
    """The spec of arrays like `a`, with `leading` in the place of their first axis."""
    return tf.TensorSpec([*leading, *a.shape[1:]], a.dtype)


def signature(x: Arrays) -> str:
    """Equal for inputs that differ only in their number of examples."""
    return repr(keras.tree.map_structure(lambda a: (tuple(a.shape[1:]), tf.as_dtype(a.dtype)), x))


def example_bytes(spec: Any) -> int:
    """The size of one example of a batch; unknown sizes count as 1."""
    return spec.dtype.size * math.prod(size or 1 for size in spec.shape[1:])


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


def inner_op_types(graph: tf.Graph) -> set[str]:
    """The types of the ops inside the graph's loops, branches and function calls."""
    if not {op.type for op in graph.get_operations()} & _NESTING:
        return set()
    return {node.op for each in graph.as_graph_def().library.function for node in each.node_def}


def _has_random_op(graph: tf.Graph) -> bool:
    types = {op.type for op in graph.get_operations()} | inner_op_types(graph)
    # A call back into Python may do anything.
    return any(name.startswith(_RANDOM) or name.endswith("PyFunc") for name in types)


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


def trace(net: Network, table: Table, x: Arrays, batch_size: int | None) -> Trace:
    """Traces one draw of a copy that has its `Overrides`, on inputs like `x`."""
    runs: list[tuple[Pass, Substitution, Tensors]] = []
    found: list[tf.Tensor | None] = []

    def once(x: Tensors, weights: list[tf.Tensor]) -> None:
        values = dict(zip(table.values(), weights, strict=True))
        current = Pass(values, needs_gradients=False, calls=[])
        scope = Substitution(current=current, seed=tf.zeros(2, tf.int64))
        with setting(current_pass, current), scope:
            runs.append((current, scope, net(arrays.for_network(x), training=False)))
        found.extend(keras.tree.flatten(masks.read(runs[-1][2])))

    def run(x: Tensors, weights: list[tf.Tensor]) -> None:
        once(x, weights)
        # A `tf.function` that ignores the second draw shows itself by not reading it.
        if any(op.type in _CALLS for op in tf.compat.v1.get_default_graph().get_operations()):
            once(x, weights)

    inputs = keras.tree.map_structure(lambda a: spec_of(a, [batch_size]), x)
    specs = [tf.TensorSpec(w.spec.shape, w.spec.dtype) for w in table.values()]
    function = tf.function(run, autograph=False).get_concrete_function(inputs, specs)
    (current, scope, outputs), graph = runs[0], function.graph
    _refuse_old_traces(table, function.variables, current.used - runs[-1][0].used)
    first = len(keras.tree.flatten(x))
    varying = reached(graph, graph.inputs[first : first + len(specs)])
    calls = current.calls or []
    places, called = structure.walk(net), [call.layer for call in calls]
    return Trace(
        keras.tree.map_structure(spec_of, outputs),
        keras.tree.map_structure(links.last_op, outputs),
        keras.tree.map_structure(lambda y: links.is_channels_first(y, calls), outputs),
        any(mask is not None for mask in found),
        _largest((t for op in graph.get_operations() for t in op.outputs), batch_size),
        _largest((t for op in varying for t in (*op.inputs, *op.outputs)), batch_size),
        [places[layer] for layer in called],
        _repeated(places, called),
        scope.draws_seeds or _has_random_op(graph),
        batch_size,
    )


def _refuse_old_traces(table: Table, captured: Iterable[tf.Variable], unread: set[Any]) -> None:
    """Refuses a network in which a `tf.function` runs without the draw that it is given."""
    stored = set(map(id, captured))

    def is_captured(weight: RandomWeight) -> bool:
        variable = weight.variables["mean"] if weight.target is None else weight.target
        return id(variable.value) in stored

    ignored = [key for key, weight in table.items() if weight in unread or is_captured(weight)]
    if ignored:
        raise IgnoredDrawError(
            "`network` must not use a random weight inside a `tf.function` of its own, whose trace "
            "would ignore later draws: remove the decorator, or make the function a method of a "
            f"layer. Received: a network that does so with {ignored}"
        )
