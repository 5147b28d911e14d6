"""Tells whether two graphs compute the same, whatever their ops and functions are called."""

import hashlib
import marshal
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

# Attributes of an op that differ between two traces of the same code.
_INCIDENTAL = ("seed", "seed2", "token", "shared_name")


def digest(graph: tf.compat.v1.GraphDef) -> bytes:
    """A hash of the ops, their settings and constants, and how they are wired."""
    functions = {function.signature.name: function for function in graph.library.function}

    def nameless(nodes: Any, arguments: Any = ()) -> list[Any]:
        numbers = {item.name: number for number, item in enumerate([*arguments, *nodes])}

        def source(name: str) -> tuple[int, str]:
            node, _, output = name.lstrip("^").partition(":")
            return numbers[node], output

        return [(node.op, list(map(source, node.input)), settings(node.attr)) for node in nodes]

    def settings(attributes: Any) -> list[Any]:
        kept = (n for n in sorted(attributes) if n not in _INCIDENTAL and not n.startswith("_"))
        return [(name, setting(attributes[name])) for name in kept]

    def setting(value: Any) -> Any:
        called = [value.func] if value.HasField("func") else value.list.func
        bodies = (functions[each.name] for each in called)
        listings = [nameless(body.node_def, body.signature.input_arg) for body in bodies]
        return listings or value.SerializeToString(deterministic=True)

    # Later versions of the format would also record which equal values are one object.
    return hashlib.blake2b(marshal.dumps(nameless(graph.node), 2)).digest()


def reached(graph: tf.Graph, sources: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that make `sources`, and all that depend on them."""
    dependents = {tensor.op for tensor in sources}
    for op in graph.get_operations():
        if not dependents.isdisjoint([*(t.op for t in op.inputs), *op.control_inputs]):
            dependents.add(op)
    return dependents
