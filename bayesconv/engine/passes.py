"""Runs a network under given weights.

`one_draw` defines the result. `folded` is the shortcut for networks that are known to allow it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import tracing
from bayesconv.engine.program import Program
from bayesconv.engine.scope import Substitution
from bayesconv.layers import masks
from bayesconv.layers.base import fold, unfold
from bayesconv.network.table import first_means
from bayesconv.ops.axes import Size
from bayesconv.ops.native import map_serially
from bayesconv.utils import arrays, data
from bayesconv.utils.types import Arrays, Network, Tensors
from bayesconv.weights.current_pass import Pass, current_pass, setting
from bayesconv.weights.random_weight import RandomWeight, Table
from bayesconv.weights.spec import Params

Callee = Callable[..., Tensors]
# The largest activation of a batch whose masks are read.
_MASK_BYTES = 2**25


def by_weight(table: Table, weights: Params) -> dict[RandomWeight, tf.Tensor]:
    """A dict of weights by key, as a `Pass` wants it."""
    return {weight: weights[key] for key, weight in table.items()}


def stack(outputs: list[Tensors]) -> Tensors:
    """The outputs of several draws, on a new first axis."""
    return keras.tree.map_structure(lambda *each: tf.stack(each), *outputs)


def _call(net: Callee, x: Tensors, current: Pass, training: bool) -> Tensors:
    with setting(current_pass, current):
        outputs = net(arrays.for_network(x), training=training)
    if current.masks == []:
        current.masks.append(masks.read(outputs))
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


def run(
    program: Program,
    table: Table,
    x: Tensors,
    weights: Params,
    draws: Size,
    *,
    per_draw: bool = False,
    training: bool = False,
    seeds: dict[RandomWeight, tf.Tensor] | None = None,
    noted_masks: list[Any] | None = None,
) -> Tensors:
    """`[draws, n, ...]` under weights of shape `[draws] + shape`, with the variables as they are.

    Args:
        program: The network.
        table: Its entries for `weights`.
        x: The inputs; with `per_draw`, `[draws, n, ...]`.
        weights: The draws.
        draws: Their number.
        per_draw: Whether each draw has inputs of its own.
        training: Keras's flag.
        seeds: Given in a step of `fit` or `evaluate`: the `Pass`'s. The call then moves the
            network's statistics and metrics, and leaves its `losses`.
        noted_masks: In such a step, the `Pass`'s `masks`.
    """
    example = keras.tree.map_structure(lambda a: a[0], x) if per_draw else x
    net, is_step = program.live(example, table), seeds is not None
    options: dict[str, Any] = {"seeds": seeds or {}, "masks": noted_masks}
    has_targets = any(weight.target is not None for weight in table.values())
    is_single = isinstance(draws, int) and draws == 1
    if program.can_fold(table, training or is_step) or (is_single and not has_targets):
        current = Pass(by_weight(table, weights), draws, updates=is_step, **options)
        return folded(net, x, current, per_draw, training)

    def inputs(i: Any) -> Tensors:
        return data.take(x, i) if per_draw else x

    if isinstance(draws, int) and (training or is_step or tf.executing_eagerly()):
        # Unlike a subscript, `unstack` has a gradient whose cost does not grow with the draws.
        apart = {key: tf.unstack(value, draws) for key, value in weights.items()}
        each = [
            Pass({w: apart[key][i] for key, w in table.items()}, index=i, **options)
            for i in range(draws)
        ]
        return unrolled(net, [inputs(i) for i in range(draws)], each, training, is_step)

    def step(i: tf.Tensor) -> Tensors:
        current = Pass(by_weight(table, data.take(weights, i)))
        return one_draw(net, inputs(i), current, training=training)

    return looped(step, draws, program.trace(example, table).outputs)


def output_masks(program: Program, x: Arrays) -> Arrays | None:
    """The mask of each output on arrays `x`, or None for it; just None if no output has one."""
    if not (trace := program.trace(x)).is_masked:
        return None

    def read(x: Tensors) -> Tensors:
        weights = by_weight(program.own, first_means(program.own))
        current = Pass(weights, needs_gradients=False, masks=(noted := list[Any]()))
        # With no variable read inside a loop, TensorFlow drops all that the masks do not need.
        values = [(variable, tf.convert_to_tensor(variable)) for variable in program.variables]
        one_draw(program.net, x, current, values, tf.zeros(2, tf.int64))
        return noted[0]

    specs = keras.tree.map_structure(lambda a: tracing.spec_of(a, [trace.batch_size]), x)
    function = program.function(
        ("masks", tracing.signature(x), trace.batch_size),
        lambda: tf.function(read, autograph=False).get_concrete_function(specs),
    )
    size = trace.batch_size or max(1, _MASK_BYTES // trace.activation_bytes)
    found = [function(data.to_tensors(batch.x)) for batch in data.Batch(x).split(size)]
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts), *found
    )
