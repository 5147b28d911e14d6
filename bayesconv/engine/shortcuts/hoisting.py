"""Finds the trunk of any network from its trace: the ops that no draw reaches.

That needs no knowledge of the layers. An op without state, whose inputs are the same for every
draw, has the same outputs for every draw.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine import computation
from bayesconv.utils.types import Tensors

# These ops count as stateful, but only read.
_READS = ("ReadVariableOp", "ResourceGather", "LookupTableFindV2")

PerDraw = Callable[[Any], Tensors]


def hoist(
    function: Callable[[Any, Any], Tensors], shared: Any, per_draw: Any
) -> Callable[[Any], PerDraw] | None:
    """`f` with `f(shared)(per_draw) == function(shared, per_draw)`, or None if an op has state.

    The first call does all the work that `per_draw` has no part in. The arguments given here are
    structures of specs.
    """
    specs, structure = keras.tree.flatten([shared, per_draw]), []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = function(*keras.tree.pack_sequence_as([shared, per_draw], list(tensors)))
        structure.append(keras.tree.map_structure(lambda _: 0, outputs))
        return keras.tree.flatten(outputs)

    whole = tf.compat.v1.wrap_function(flat, specs)
    operations = whole.graph.get_operations()
    if any(op.op_def.is_stateful and op.type not in _READS for op in operations):
        return None
    count = len(keras.tree.flatten(shared))
    common, own = whole.inputs[:count], whole.inputs[count : len(specs)]
    varying = computation.reached(whole.graph, own)
    fixed = computation.reached(whole.graph, common) - varying
    read = [t for op in operations if op in varying for t in op.inputs] + whole.outputs
    # `prune` cannot cut some outputs of an op and keep others.
    border = [t for op in dict.fromkeys(t.op for t in read if t.op in fixed) for t in op.outputs]
    trunk, rest = whole.prune(common, border), whole.prune(border + own, whole.outputs)
    # The first cut keeps the ops above the border, with nothing to feed them.
    rest = rest.prune(rest.inputs[: len(border + own)], rest.outputs)

    def start(shared: Any) -> PerDraw:
        features = trunk(*keras.tree.flatten(shared)) if border else []

        def finish(per_draw: Any) -> Tensors:
            outputs = rest(*features, *keras.tree.flatten(per_draw))
            return keras.tree.pack_sequence_as(structure[0], outputs)

        return finish

    return start
