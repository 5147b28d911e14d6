"""Keeps folded draws beside the channels from one convolution to the next, as a GPU wants them.

There a batch of kernels is one grouped convolution. With the draws in the batch axis, each layer
would transpose its input and its output. Steps that treat each channel apart need neither.
"""

from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from bayesconv.engine.shortcuts import safety
from bayesconv.engine.shortcuts.chains import Chain
from bayesconv.interop.internals import op_name
from bayesconv.layers.base import RandomLayer, fold, unfold
from bayesconv.layers.cropping import CropToMatch
from bayesconv.ops import execution
from bayesconv.ops.axes import shape_of
from bayesconv.weights.current_pass import Pass, current_pass

_moveaxis = tf.experimental.numpy.moveaxis
_BY_CHANNEL = {CropToMatch} | safety.ordinary(
    """Add ReLU MaxPooling{}D AveragePooling{}D GlobalMaxPooling{}D GlobalAveragePooling{}D
    ZeroPadding{}D Cropping{}D UpSampling{}D"""
)


class Abreast:
    """The activations of all the draws, as `[n, ..., draws, channels]`."""

    def __init__(self, values: tf.Tensor) -> None:
        self.values = values

    @classmethod
    def of(cls, x: "Abreast | tf.Tensor", draws: int) -> "Abreast":
        return x if isinstance(x, Abreast) else cls(_moveaxis(unfold(x, draws), 0, -2))

    @cached_property
    def folded(self) -> tf.Tensor:
        return fold(_moveaxis(self.values, -2, 0))

    @property
    def merged(self) -> tf.Tensor:
        *rest, draws, channels = shape_of(self.values)
        return tf.reshape(self.values, [*rest, draws * channels])


def folded(tree: Any) -> Any:
    """The same structure, with the draws of every tensor in its batch axis."""
    return keras.tree.map_structure(lambda a: a.folded if isinstance(a, Abreast) else a, tree)


def _is_by_channel(step: Any) -> bool:
    is_relu = type(step) is keras.layers.Activation and step.activation is keras.activations.relu
    is_listed = is_relu or type(step) in _BY_CHANNEL or op_name(step) == "Add"
    return is_listed and getattr(step, "data_format", "channels_last") == "channels_last"


def _by_channel(step: Any, *args: Any, **kwargs: Any) -> Abreast:
    """The step, to which the draws are more channels."""
    draws, channels = keras.tree.flatten(args)[0].values.shape[-2:]
    y = step(*keras.tree.map_structure(lambda a: a.merged, args), **kwargs)
    return Abreast(tf.reshape(y, [*shape_of(y)[:-1], draws, channels]))


def _serves(chain: Chain, current: Pass) -> bool:
    """An ordinary layer with weights would have to repeat them for each draw."""
    are_ours = all(isinstance(each, RandomLayer) for each in (chain.conv, chain.norm) if each)
    return are_ours and not (chain.conv and chain.conv.decorrelates(current))


def _chained(chain: Chain, current: Any, training: bool, x: Any, addend: Any = None) -> Abreast:
    # A first layer convolves its one input with all the draws' kernels.
    shared = current.untiled.get(x.ref()) if chain.conv and tf.is_tensor(x) else None
    y = Abreast.of(x, current.draws) if shared is None else Abreast(shared[..., None, :])
    for step in chain.in_order:
        if step is chain.conv:
            values = tf.cast(y.values, step.compute_dtype)
            y = Abreast(
                step.activation(step.pre_activation(values, step.weights_in(current), "NHWBC"))
            )
        elif step is chain.norm:
            y = Abreast(step._abreast(y.values, current, training))
        elif step is chain.add:
            y = Abreast(
                y.values + tf.cast(Abreast.of(addend, current.draws).values, y.values.dtype)
            )
        else:
            y = _by_channel(step, y)
    return y


def call(step: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs one step of a safe network. Its inputs and its result may be `Abreast`."""
    current, given = current_pass.get(), keras.tree.flatten(args)
    if (
        current is None
        or not isinstance(current.draws, int)
        or not execution.current().groups_draws
    ):
        return step(*args, **kwargs)
    is_abreast = isinstance(given[0], Abreast) if given else False
    if isinstance(step, Chain) and _serves(step, current) and (step.conv or is_abreast):
        return _chained(step, current, kwargs["training"], *args)
    shapes = {tuple(a.values.shape[-2:]) if isinstance(a, Abreast) else None for a in given}
    if is_abreast and len(shapes) == 1 and _is_by_channel(step):
        return _by_channel(step, *args, **kwargs)
    return step(*folded(args), **folded(kwargs))
