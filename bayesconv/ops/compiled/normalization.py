"""A batch normalisation in training with its ReLU and its addend, as one op each way.

It has a first derivative only, and none by the statistics that it reports.
"""

from typing import Any

import tensorflow as tf

from bayesconv.ops.compiled import library
from bayesconv.ops.ending import Ending

_ATTRIBUTES = ("measures", "epsilon", "relu", "ceiling", "adds_last", "threads", "lanes")


def normalized(
    x: tf.Tensor, ending: Ending, epsilon: float | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`x` standardised by its own statistics and then given the `ending`; and those statistics.

    The ending's factor and bias are `[draws, channels]`, for the draws that are folded into `x`,
    and so are the mean and the variance. Without an `epsilon`, nothing is standardised.
    """
    addend = library.nothing() if ending.addend is None else ending.addend
    values = epsilon is not None, epsilon or 0.0, ending.relu, ending.ceiling, ending.adds_last
    y, *statistics = library.loaded().ops.bayesconv_normalize(
        x, ending.factor, ending.bias, addend, *values, **library.resources()
    )
    shape = ending.bias.shape  # type: ignore[union-attr]
    mean, variance = (library.shaped(tf.stop_gradient(each), shape) for each in statistics)
    return library.shaped(y, x.shape), mean, variance


@tf.RegisterGradient("BayesconvNormalize")
def _gradients(op: tf.Operation, upstream: tf.Tensor, *_: Any) -> list[tf.Tensor | None]:
    settings = {name: op.get_attr(name) for name in _ATTRIBUTES}
    *by_operand, by_addend = library.loaded().ops.bayesconv_normalize_gradient(
        *op.inputs, *op.outputs[1:], upstream, **settings
    )
    if op.inputs[3].shape == [0]:
        by_addend = None
    elif settings["adds_last"]:
        by_addend = upstream
    pairs = zip([*by_operand, by_addend], op.inputs, strict=True)
    return [None if each is None else library.shaped(each, like.shape) for each, like in pairs]
