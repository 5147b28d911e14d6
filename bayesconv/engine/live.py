"""Runs a network with its variables as they are now, in training or on a gradient tape."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine import passes
from bayesconv.engine.program import Program
from bayesconv.ops.axes import Size
from bayesconv.utils import data
from bayesconv.utils.types import Params, Tensors
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.random_weight import RandomWeight, Table


def run(
    program: Program,
    table: Table,
    x: Tensors,
    weights: Params,
    draws: Size,
    per_draw: bool = False,
    training: bool = False,
    seeds: dict[RandomWeight, tf.Tensor] | None = None,
    noted: list[Tensors] | None = None,
    needs_gradients: bool = True,
) -> Tensors:
    """`[draws, n, ...]` under weights of shape `[draws] + shape`, with the variables as they are.

    With `per_draw`, `x` is `[draws, n, ...]`. `noted` is `Pass.outputs`. `seeds` is `Pass.seeds`,
    and marks a step of `fit` or `evaluate`: the call then moves the network's statistics and
    metrics, and leaves its `losses`.
    """
    example = keras.tree.map_structure(lambda a: a[0], x) if per_draw else x
    program.require_gradients(example, table)
    net, is_step = program.live(example, table, training), seeds is not None
    options: dict[str, Any] = {"seeds": seeds or {}, "outputs": noted}
    options["needs_gradients"] = needs_gradients
    # In training the joined steps have no second derivative, which a step does not need.
    run_net = (program.chained if is_step or not training else None) or net
    has_targets = any(weight.target is not None for weight in table.values())
    is_single = isinstance(draws, int) and draws == 1
    if program.can_fold(table, training or is_step) or (is_single and not has_targets):
        current = Pass(passes.by_weight(table, weights), draws, updates=is_step, **options)
        return passes.folded(run_net, x, current, per_draw, training)

    def inputs(i: Any) -> Tensors:
        return data.take(x, i) if per_draw else x

    if isinstance(draws, int) and (
        training or is_step or noted is not None or tf.executing_eagerly()
    ):
        # Unlike a subscript, `unstack` has a gradient whose cost does not grow with the draws.
        apart = {key: tf.unstack(value, draws) for key, value in weights.items()}
        own = (passes.by_weight(table, {k: v[i] for k, v in apart.items()}) for i in range(draws))
        each = [Pass(values, index=i, **options) for i, values in enumerate(own)]
        return passes.unrolled(net, [inputs(i) for i in range(draws)], each, training, is_step)

    def step(i: tf.Tensor) -> Tensors:
        current = Pass(passes.by_weight(table, data.take(weights, i)))
        return passes.one_draw(run_net, inputs(i), current, training=training)

    return passes.looped(step, draws, program.trace(example, table).outputs)


def chained(
    function: Callable[..., Tensors], inputs: Tensors, order: list[int], variables: list[Any]
) -> Tensors:
    """`function(noted=...)`, with a gradient of each output by the outputs that feed it.

    Stacking the draws makes new tensors, on which no other output depends. Grad-CAM would find no
    gradient of the logits by the features.

    `function` calls `run` on `inputs`, and `order` is `Trace.chain`. A tape that follows the
    network's `variables` follows the outputs too, as it does after a direct call.
    """
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([each for each in keras.tree.flatten(inputs) if each.dtype.is_floating])
        y = function(noted=(noted := list[Tensors]()))
    if not noted:  # The draws ran in a loop, since their number is unknown.
        return y
    stacked, parts = keras.tree.flatten(y), list(zip(*map(keras.tree.flatten, noted), strict=True))
    outputs, zeros = list(stacked), dict[int, tf.Tensor]()
    for index in (i for i in order if stacked[i].dtype.is_floating):

        def gradient(upstream: tf.Tensor, index: int = index, earlier: Any = (*zeros,)) -> Any:
            gradients = tape.gradient(stacked[index], [parts[i] for i in earlier], upstream)
            return upstream, *(
                None if each[0] is None else tf.reshape(tf.concat(each, 0), tf.shape(stacked[i]))
                for i, each in zip(earlier, gradients, strict=True)
            )

        link = tf.custom_gradient(lambda value, *_, back=gradient: (tf.identity(value), back))
        linked = link(stacked[index], *zeros.values()) if zeros else stacked[index]
        outputs[index] = tf.identity_n([linked, *variables[:1]])[0]
        # A later output sends its gradient g into this zero. The returned tensor gets g, which a
        # tape reads, and `linked` gets g - g, so the inputs and weights do not count g twice.
        zeros[index] = outputs[index] - linked
    return keras.tree.pack_sequence_as(y, outputs)
