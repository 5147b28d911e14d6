"""Runs a network under given weights.

`one_draw` defines the result. `folded` is the shortcut for networks that are known to allow it.
"""

from collections.abc import Callable, Iterable
from functools import partial

import keras
import tensorflow as tf

from bayesconv.engine.scope import Substitution
from bayesconv.interop.internals import with_row
from bayesconv.layers.base import fold, unfold
from bayesconv.ops.axes import Size
from bayesconv.ops.native import map_serially
from bayesconv.utils import arrays
from bayesconv.utils.context import setting
from bayesconv.utils.types import Network, Params, Tensors
from bayesconv.weights.current_pass import Pass, current_pass
from bayesconv.weights.random_weight import RandomWeight, Table

Callee = Callable[..., Tensors]


def by_weight(table: Table, weights: Params) -> dict[RandomWeight, tf.Tensor]:
    """A dict of weights by key, as a `Pass` wants it."""
    return {weight: weights[key] for key, weight in table.items()}


def stack(outputs: list[Tensors]) -> Tensors:
    """The outputs of several draws, on a new first axis."""
    return keras.tree.map_structure(lambda *each: tf.stack(each), *outputs)


def _call(net: Callee, x: Tensors, current: Pass, training: bool) -> Tensors:
    with setting(current_pass, current):
        outputs = net(arrays.for_network(x), training=training)
    if current.outputs is not None:
        current.outputs.append(outputs)
    return outputs


def one_draw(
    net: Callee,
    x: Tensors,
    current: Pass,
    values: Iterable[tuple[keras.Variable, tf.Tensor]] = (),
    seed: tf.Tensor | None = None,
    training: bool = False,
) -> Tensors:
    """`net(x)` under one draw, which changes no weight. `values` and `seed` are `Substitution`'s.

    What the call assigns to a variable in the pass's table is left in `current.written`.
    """
    with Substitution(values, current, seed) as scope:
        outputs = _call(net, x, current, training)
    current.written |= scope.written_weights()
    current.assigned = {key: value for key, (_, value) in scope.written_variables().items()}
    current.losses, current.draws_seeds = scope.losses, scope.seed_reads > 0
    return outputs


def folded(net: Callee, x: Tensors, current: Pass, per_draw: bool, training: bool) -> Tensors:
    """`[draws, n, ...]` from one call, with the draws folded into the batch axis, draw-major."""

    def tile(a: tf.Tensor) -> tf.Tensor:
        tiled = tf.tile(a, [current.draws] + [1] * (a.shape.rank - 1))
        current.untiled[tiled.ref()] = a
        return tiled

    if per_draw or current.draws is not None:
        x = keras.tree.map_structure(fold if per_draw else tile, x)
    draws = 1 if current.draws is None else current.draws
    return keras.tree.map_structure(lambda y: unfold(y, draws), _call(net, x, current, training))


def looped(function: Callable[[tf.Tensor], Tensors], draws: Size, specs: Tensors) -> Tensors:
    """`function(i)` for each draw `i`, stacked, in a loop that is traced once."""
    dtypes = [spec.dtype for spec in keras.tree.flatten(specs)]
    outputs = map_serially(lambda i: keras.tree.flatten(function(i)), tf.range(draws), dtypes)
    return keras.tree.pack_sequence_as(specs, outputs)


def filled(function: Callable[[tf.Tensor], Tensors], draws: int) -> Tensors:
    """`looped` for TFLite, whose loops hold neither lists nor tensors that grow.

    The first draw runs outside the loop, and tells the shapes.
    """

    def step(i: tf.Tensor, held: Tensors) -> tuple[tf.Tensor, Tensors]:
        return i + 1, keras.tree.map_structure(partial(with_row, i), function(i), held)

    first = keras.tree.map_structure(
        lambda y: tf.tile(y[None], [draws, *[1] * y.shape.rank]), function(tf.constant(0))
    )
    return tf.while_loop(lambda i, _: i < draws, step, (1, first), parallel_iterations=1)[1]


def unrolled(
    net: Network, inputs: list[Tensors], each: list[Pass], training: bool, stores: bool
) -> Tensors:
    """One call per draw. Each starts from the same state, which then moves by the draws' mean.

    The table's own statistics move only with `stores`. The mean of the calls' losses is left in
    `net.losses`.
    """
    outputs, scopes = [], []
    for x, current in zip(inputs, each, strict=True):
        with Substitution(current=current, keeps="floats" if len(each) > 1 else "none") as scope:
            outputs.append(_call(net, x, current, training))
        current.written |= scope.written_weights()
        scopes.append(scope)
    for weight in each[0].written if stores else ():
        weight.store(tf.stack([current.written[weight] for current in each]))
    for key, (variable, _) in scopes[0].written_variables().items():
        variable.assign(tf.add_n([scope.written[key][1] for scope in scopes]) / len(scopes))
    for scope in scopes:
        # A Functional model refuses this method of its own.
        keras.Layer.add_loss(net, [loss / len(scopes) for loss in scope.losses])
    return stack(outputs)
