"""Finds a random weight that is read inside a custom gradient, as under `keras.remat`.

Such a gradient passes nothing to a draw, and runs the layer again once the draw is gone.
"""

import tensorflow as tf

from bayesconv.engine.computation import reached
from bayesconv.interop.internals import custom_gradient_arguments, has_custom_gradient

RECOMPUTED = (
    "A random weight must not be used inside `keras.remat`, `tf.recompute_grad` or "
    "`tf.custom_gradient`, where gradients would be wrong: call its layer directly. "
    "Received: a network that does so"
)


def is_inside_custom_gradient(read: tf.Tensor) -> bool:
    """Whether `read` reaches the results of a `tf.custom_gradient`, but none of its arguments."""
    later = reached(read.graph, [read])
    functions = (op for op in later if op.type == "IdentityN" and has_custom_gradient(op.node_def))
    return any(all(a.op not in later for a in custom_gradient_arguments(op)) for op in functions)
