"""What one trace of a network tells about it, without running it."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.runtime import structure
from bayesconv.runtime.structure import Layer
from bayesconv.weights import current_pass as context
from bayesconv.weights.current_pass import Pass

_PASS_THROUGH = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose")


class Facts(NamedTuple):
    """
    Attributes:
        outputs: The outputs' `TensorSpec`s, in their own structure.
        last_ops: The type of the op that makes each output, in that structure.
        activation_bytes: The size of the largest activation of one example.
        varying_bytes: The same, among those that depend on our layers' weights or feed them.
        repeated: Our layers that one pass calls more than once.
    """

    outputs: Any
    last_ops: Any
    activation_bytes: int
    varying_bytes: int
    repeated: frozenset[Layer]


def spec_of(a: Any) -> tf.TensorSpec:
    """The spec of batches like `a`, of any size."""
    return tf.TensorSpec([None, *a.shape[1:]], a.dtype)


def signature(x: Any) -> str:
    """Equal for inputs that one trace can serve."""
    return repr(keras.tree.map_structure(lambda a: (tuple(a.shape[1:]), str(a.dtype)), x))


def example_bytes(spec: Any) -> int:
    """The size of one example of a batch; unknown sizes count as 1."""
    size = spec.dtype.size
    for dim in spec.shape[1:]:
        size *= dim or 1
    return size


def _largest(tensors: list[tf.Tensor]) -> int:
    """The bytes per example of the largest activation among `tensors`."""
    batched = (t for t in tensors if t.dtype.is_floating and t.shape.rank and t.shape[0] is None)
    return max(map(example_bytes, batched), default=4)


def _last_op(tensor: tf.Tensor) -> str:
    while tensor.op.type in _PASS_THROUGH:
        tensor = tensor.op.inputs[0]
    return tensor.op.type


def inspect(net: Layer, x: Any) -> Facts:
    """The facts about `net` on inputs like `x`. Builds it if need be."""

    def make() -> Facts:
        structure.ensure_built(net, x)
        layers = structure.random_layers(net)
        calls: dict[Any, list[tf.Tensor]] = {}
        seen = []

        def run(x: Any, weights: Any) -> Any:
            current = Pass(structure.by_layer(layers, weights), None, inputs=calls)
            with context.setting(context.current_pass, current):
                seen.append(net(x, training=False))
            return seen[-1]

        weights = structure.random_weights(layers)
        specs = {key: tf.TensorSpec(w.spec.shape, w.spec.dtype) for key, w in weights.items()}
        function = tf.function(run, autograph=False)
        graph = function.get_concrete_function(keras.tree.map_structure(spec_of, x), specs).graph
        tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
        first = len(keras.tree.flatten(x))
        varying = {tensor.op for tensor in graph.inputs[first : first + len(specs)]}
        for op in graph.get_operations():
            if any(tensor.op in varying for tensor in op.inputs):
                varying.add(op)
        # Over a time axis of unknown length, `TimeDistributed` is traced as a single call.
        wrapped = {
            inner
            for layer in structure.walk(net).values()
            if isinstance(layer, keras.layers.TimeDistributed)
            for inner in structure.walk(layer).values()
        }
        return Facts(
            keras.tree.map_structure(spec_of, seen[-1]),
            keras.tree.map_structure(_last_op, seen[-1]),
            _largest(tensors),
            _largest([t for op in varying for t in (*op.inputs, *op.outputs)]),
            frozenset(layer for layer, xs in calls.items() if len(xs) > 1 or layer in wrapped),
        )

    with tf.init_scope():
        return structure.cached(net, ("facts", signature(x)), make)
