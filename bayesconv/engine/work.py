"""Estimates what a pass costs, for choices that must not depend on the clock."""

import math

import keras

from bayesconv.engine.program import Program
from bayesconv.network import structure
from bayesconv.utils.types import Arrays, Network, Tensors


def multiply_adds(program: Program, x: Arrays, frozen: float = 1.0) -> float:
    """Per example: each layer's weights times its positions. A frozen weight counts `frozen`."""

    def of_call(layer: Network, inputs: Tensors, outputs: Tensors) -> float:
        is_recurrent = isinstance(layer, keras.layers.RNN)
        is_whole = is_recurrent or not structure.children(layer)
        held = layer.weights if is_whole else structure.direct_variables(layer).values()
        if not held or isinstance(layer, keras.layers.Embedding):
            return 0
        positions = keras.tree.flatten(inputs if is_recurrent else outputs)[0].shape[1:-1]
        size = sum(math.prod(each.shape) * (1 if each.trainable else frozen) for each in held)
        return size * math.prod(each or 1 for each in positions)

    def count(x: Tensors) -> float:
        calls = program.calls(x, needs_gradients=False)[1]
        return sum(of_call(call.layer, call.inputs, call.outputs) for call in calls)

    return max(program.inspect(count, x, 2), 1)
