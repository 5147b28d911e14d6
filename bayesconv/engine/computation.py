"""Describes what a stock model computes from its variables, so that two can be compared.

Configs cannot tell: they hold no operation of `keras.ops`, and none of a subclass's own code.
"""

from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine.program import Program
from bayesconv.engine.scope import Substitution
from bayesconv.network import structure, table
from bayesconv.utils.types import Network

# Attributes of an op that differ between two traces of the same code.
_INCIDENTAL = ("seed", "seed2", "token", "shared_name")


def describe(model: Network) -> dict[str, Any]:
    """Equal for models that are one function of their variables. The keys can be shown to users."""
    variables = table.stock_variables(model)
    found: dict[str, Any] = {
        f"the variable '{key}'": (tuple(v.shape), v.dtype) for key, v in variables.items()
    }
    for layer, place in structure.walk(model).items():
        found[f"the layer at the place '{place}'"] = type(layer)
        if hasattr(layer, "get_vocabulary"):
            found[f"the vocabulary at the place '{place}'"] = list(layer.get_vocabulary())
    if (specs := structure.input_specs(model)) is not None:
        found["its operations, constants or settings"] = _operations(model, specs)
    return found


def _operations(model: Network, specs: Any) -> Any:
    program = Program.of(model)
    variables = list(table.stock_variables(program.net).values())

    def call(x: Any, values: list[tf.Tensor]) -> Any:
        with Substitution(zip(variables, values, strict=True), seed=tf.zeros(2, tf.int64)):
            return keras.tree.flatten(program.net(x, training=False))

    values = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
    traced = tf.function(call, autograph=False).get_concrete_function(specs, values)
    graph = traced.graph.as_graph_def()
    functions = {function.signature.name: function for function in graph.library.function}

    def nameless(nodes: Any, arguments: Any = ()) -> list[Any]:
        numbers = {item.name: number for number, item in enumerate([*arguments, *nodes])}

        def source(name: str) -> tuple[int, str]:
            node, _, output = name.lstrip("^").partition(":")
            return numbers[node], output

        return [(node.op, list(map(source, node.input)), settings(node)) for node in nodes]

    def settings(node: Any) -> dict[str, Any]:
        kept = (n for n in node.attr if n not in _INCIDENTAL and not n.startswith("_"))
        return {name: setting(node.attr[name]) for name in kept}

    def setting(value: Any) -> Any:
        if not value.HasField("func"):
            return value
        function = functions[value.func.name]
        return nameless(function.node_def, function.signature.input_arg)

    return nameless(graph.node)
