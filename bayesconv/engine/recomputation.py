"""Finds a random weight that is read inside a custom gradient, as under `keras.remat`.

Such a gradient passes nothing to a draw, and runs the layer again once the draw is gone.
"""

import tensorflow as tf

from bayesconv.engine.computation import reached
from bayesconv.interop.internals import has_custom_gradient

RECOMPUTED = (
    "A random weight must not be used inside `keras.remat`, `tf.recompute_grad` or "
    "`tf.custom_gradient`, where gradients would be wrong: call its layer directly. "
    "Received: a network that does so"
)


def is_inside_custom_gradient(read: tf.Tensor) -> bool:
    """Whether `read` reaches the results of such a function, though none of its arguments.

    The function leaves one op in the graph. Its inputs are the results and then the arguments, and
    only the outputs for the results are used.
    """
    later = reached(read.graph, [read])
    for op in (op for op in later if has_custom_gradient(op.node_def)):
        results = 1 + max((out.value_index for out in op.outputs if out.consumers()), default=-1)
        if not any(argument.op in later for argument in op.inputs[results:]):
            return True
    return False
