"""What one trace of a network tells about it, without running it."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine.computation import reached
from bayesconv.engine.recomputation import is_inside_custom_gradient
from bayesconv.engine.recording import Recording
from bayesconv.interop.internals import has_custom_gradient
from bayesconv.likelihoods.outputs import Heads
from bayesconv.network import links, structure
from bayesconv.utils.arrays import example_bytes
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.random_weight import RandomWeight

_RANDOM = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "RngRead")


class Trace:
    """What a recording shows of a network. An example's outputs follow `leading` axes."""

    def __init__(self, recording: Recording, net: Network, leading: int) -> None:
        graph, y, current = recording.graph, recording.result.outputs, recording.current
        places, calls, leaves = structure.walk(net), current.calls or [], keras.tree.flatten(y)
        types, (made,) = {node.op for node in recording.nodes}, current.outputs or []
        # None, unless the network's code needs a static batch size.
        self.batch_size = size = keras.tree.flatten(recording.x)[0].shape[0]

        self.outputs = specs_of(y, cut=leading)
        layouts = keras.tree.map_structure(lambda a: links.is_channels_first(a, calls), made)
        self.heads = Heads(self.outputs, keras.tree.map_structure(links.last_op, y), layouts)
        self.is_masked = any(m is not None for m in keras.tree.flatten(recording.result.masks))
        # Where an output is computed from another, their indices in that order; else empty.
        self.chain = _chain(graph, leaves)

        # Of one example: the outputs, the largest activation, and the largest that a draw touches.
        self.output_bytes = max(sum(example_bytes(a, 0) for a in leaves) // (size or 1), 1)
        self.activation_bytes = _largest(graph.get_operations(), size)
        self.varying_bytes = _largest(reached(graph, recording.values.weights), size)

        # The place of each layer that was called, in order; and the weights that were used twice.
        self.called = [places[call.layer] for call in calls]
        self.repeated = _repeated(places, [call.layer for call in calls])
        # A call back into Python may do anything, so no other trace is known to compute the same.
        calls_python = any(name.endswith("PyFunc") for name in types)
        self.identity = None if calls_python else recording.identity
        # Whether the outputs can vary under fixed weights, as with dropout that stays on.
        has_random_op = any(name.startswith(_RANDOM) for name in types)
        self.is_random = current.draws_seeds or calls_python or has_random_op
        # Whether some gradient is Python code; and whether one would run a random layer again.
        self.has_own_gradients = any(map(has_custom_gradient, recording.nodes))
        reads = current.reads if self.has_own_gradients else None
        self.recomputes = any(map(is_inside_custom_gradient, reads or []))


def specs_of(x: Any, leading: Sequence[int | None] = (None,), cut: int = 1) -> Tensors:
    """The specs of arrays like those in `x`, with `leading` in the place of `cut` first axes."""
    return keras.tree.map_structure(lambda a: tf.TensorSpec([*leading, *a.shape[cut:]], a.dtype), x)


def signature(x: Arrays) -> str:
    """Equal for inputs that differ only in their number of examples."""
    return repr(keras.tree.map_structure(lambda a: (tuple(a.shape[1:]), tf.as_dtype(a.dtype)), x))


def _largest(ops: Iterable[tf.Operation], batch_size: int | None) -> int:
    """The bytes per example of the largest activation that `ops` read or make, or of a float."""
    tensors = (tensor for op in ops for tensor in (*op.inputs, *op.outputs))
    floating = (t for t in tensors if t.dtype.is_floating and t.shape.rank)
    return max((example_bytes(t) for t in floating if t.shape[0] == batch_size), default=4)


def _repeated(places: dict[Network, str], called: list[Network]) -> frozenset[RandomWeight]:
    # Along a time axis, these wrappers call their layers many times, but are traced as one call.
    loops = (x for x in places if isinstance(x, keras.layers.TimeDistributed | keras.layers.RNN))
    again = {inner for layer in loops for inner in structure.walk(layer)}
    seen: set[Network] = set()
    for layer in called:
        (again if layer in seen else seen).add(layer)
    return frozenset(w for layer in again for w in getattr(layer, "random_weights", {}).values())


def _chain(graph: tf.Graph, outputs: list[tf.Tensor]) -> list[int]:
    later = [reached(graph, [y]) for y in outputs] if len(outputs) > 1 else [set()]
    depths = [sum(y.op in each for each in later) for y in outputs]
    return sorted(range(len(outputs)), key=depths.__getitem__) if max(depths) > 1 else []
