"""Runs a network under given weights."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from bayesconv.layers.base import RandomLayer, fold, unfold
from bayesconv.ops.axes import Size
from bayesconv.runtime import structure
from bayesconv.weights import current_pass as context
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.spec import Params


def run(net: Callable[..., Any], x: Any, current: Pass, training: bool = False) -> Any:
    """`net(x)` within the pass `current`."""
    with context.setting(context.current_pass, current):
        return net(x, training=training)


def run_shared(net: Callable[..., Any], x: Any, current: Pass, training: bool = False) -> Any:
    """`run`, with every array of `x` repeated for each of the pass's draws, draw-major."""

    def tile(a: Any) -> tf.Tensor:
        a = tf.convert_to_tensor(a)
        tiled = tf.tile(a, [current.draws] + [1] * (a.shape.rank - 1))
        current.untiled[tiled.ref()] = a
        return tiled

    x = x if current.draws is None else keras.tree.map_structure(tile, x)
    return run(net, x, current, training)


def run_folded(
    net: Callable[..., Any],
    layers: Mapping[str, RandomLayer],
    x: Any,
    weights: Params,
    draws: Size,
    *,
    per_draw: bool = False,
    training: bool = False,
) -> Any:
    """`[draws, n, ...]` under weights of shape `[draws] + shape`, all draws in one pass."""
    current = Pass(structure.by_layer(layers, weights), draws)
    if per_draw:
        y = run(net, keras.tree.map_structure(fold, x), current, training)
    else:
        y = run_shared(net, x, current, training)
    return keras.tree.map_structure(lambda output: unfold(output, draws), y)


def linearized(function: Callable[[Params], Any], centre: Params, weights: Params) -> Any:
    """The first-order expansion of `function` about `centre`, at `weights`."""
    # A gradient is linear in its seed, so differentiating it by the seed gives the Jacobian's
    # product with a vector. Unlike forward mode, this works in every graph.
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(centre)
            y = function(centre)
        outputs = keras.tree.flatten(y)
        seeds = [tf.zeros_like(output) for output in outputs]
        outer.watch(seeds)
        gradients = inner.gradient(outputs, centre, seeds)
        change = tf.add_n(
            [
                tf.reduce_sum(tf.convert_to_tensor(gradient) * (weights[key] - centre[key]))
                for key, gradient in gradients.items()
                if gradient is not None
            ]
        )
    steps = outer.gradient(change, seeds, unconnected_gradients="zero")
    return keras.tree.pack_sequence_as(y, [a + b for a, b in zip(outputs, steps, strict=True)])
