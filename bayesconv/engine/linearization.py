"""A network's first-order expansion in its weights."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from bayesconv.utils.types import Params, Tensors

# TensorFlow cannot differentiate these ops' gradients. For the bilinear one it silently gives 0.
_RESIZES = ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor")


def _resized(name: str, op: tf.Operation, seed: tf.Tensor) -> list[tf.Tensor | None]:
    """Resizing is linear, so the gradient of its gradient is the resizing itself."""
    options = {option: op.get_attr(option) for option in ("align_corners", "half_pixel_centers")}
    resized = getattr(tf.raw_ops, name)(images=seed, size=tf.shape(op.inputs[0])[1:3], **options)
    return [tf.cast(resized, op.inputs[0].dtype), None]


@functools.cache
def _own_gradients() -> dict[str, str]:
    for name in _RESIZES:
        tf.RegisterGradient(f"Bayesconv{name}Grad")(functools.partial(_resized, name))
    return {f"{name}Grad": f"Bayesconv{name}Grad" for name in _RESIZES}


def linearized(function: Callable[[Params], Tensors], centre: Params, weights: Params) -> Tensors:
    """The first-order expansion of `function` about `centre`, at `weights`; in a graph.

    A tape would follow neither the overrides nor the ops of a recording.
    """
    centre = {key: tf.identity(value) for key, value in centre.items()}
    outputs, graph = keras.tree.flatten(y := function(centre)), tf.compat.v1.get_default_graph()
    # The expansion is f + J d, with d = weights - centre. Backpropagating a seed v gives J' v,
    # and the gradient of (J' v) . d by v is J d. Unlike forward mode, this works in every graph.
    seeds = [tf.zeros_like(output) for output in outputs]
    with graph.gradient_override_map(_own_gradients()):
        gradients = dict(zip(centre, tf.gradients(outputs, [*centre.values()], seeds), strict=True))
    inner = {node.op for each in graph.as_graph_def().library.function for node in each.node_def}
    if hidden := inner & set(_own_gradients()):
        raise ValueError(
            "A network that is linearised must not resize images inside a loop, a branch or a "
            f"`tf.function`: TensorFlow would get that wrong. Received: one with {sorted(hidden)}"
        )
    used = {key: tf.convert_to_tensor(g) for key, g in gradients.items() if g is not None}
    change = tf.add_n([tf.reduce_sum(g * (weights[key] - centre[key])) for key, g in used.items()])
    steps = tf.gradients(change, seeds, unconnected_gradients="zero")
    return keras.tree.pack_sequence_as(y, [a + b for a, b in zip(outputs, steps, strict=True)])
