"""Which of a safe network's steps join into a `Chain`."""

import math
from typing import Any

import keras

from bayesconv import layers
from bayesconv.engine.shortcuts import safety
from bayesconv.engine.shortcuts.chains import DEPTHWISE, ORDINARY_DEPTHWISE, Chain
from bayesconv.interop.internals import op_name
from bayesconv.ops.ending import LARGEST_WINDOW

# Exact classes, since a subclass may compute something else.
_CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, *DEPTHWISE),
    *(*safety.ordinary("Conv{}D"), *ORDINARY_DEPTHWISE),
)
_POOLINGS = safety.ordinary("MaxPooling{}D")
_PADDINGS = safety.ordinary("ZeroPadding{}D")
NORMALIZATIONS = (keras.layers.BatchNormalization, layers.BatchNormalization)


def _has_channels_last(layer: Any) -> bool:
    return layer.data_format == "channels_last"


def _is_relu(step: Any) -> bool:
    if type(step) is keras.layers.ReLU:
        return not step.negative_slope and not step.threshold
    return type(step) is keras.layers.Activation and step.activation is keras.activations.relu


def _is_addition(step: Any) -> bool:
    return type(step) is keras.layers.Add or op_name(step) == "Add"


def _is_normalization(step: Any, rank: int) -> bool:
    is_special = getattr(step, "renorm", False) or getattr(step, "synchronized", False)
    return type(step) in NORMALIZATIONS and step.axis in (-1, rank - 1) and not is_special


def _is_pooling(step: Any) -> bool:
    if type(step) not in _POOLINGS or not _has_channels_last(step):
        return False
    size = tuple(step.pool_size)
    return tuple(step.strides) == size and math.prod(size) <= LARGEST_WINDOW


def window_of(step: Any) -> tuple[int, ...] | None:
    """The window of a pooling without padding that the compiled op can do; else None."""
    return tuple(step.pool_size) if _is_pooling(step) and step.padding == "valid" else None


def begun(step: Any, rank: int) -> Chain | None:
    """The chain that begins with `step`, whose input has this `rank`; or None."""
    if _is_pooling(step):
        return Chain(pool=step)
    if _is_normalization(step, rank):
        return Chain(norm=step)
    if type(step) not in _CONVOLUTIONS or not _has_channels_last(step):
        return None
    is_plain = step.activation in (keras.activations.linear, keras.activations.relu)
    return Chain(step) if is_plain else None


def joined(before: Any, step: Any, inputs: int, rank: int) -> Chain | None:
    """The chain that joins `step`, of so many `inputs`, to the step `before` it; or None."""
    if type(before) in _PADDINGS:
        chain = begun(step, rank)
        can_pad = chain and chain.conv and step.padding == "valid" and _has_channels_last(before)
        return Chain(step, pad=before) if can_pad and _agree(before, step) else None
    if not isinstance(before, Chain) or not _agree(step, before.in_order[0]):
        return None
    if _is_normalization(step, rank):
        is_next = not (before.norm or before.add or before.is_rectified)
        return before._replace(norm=step, pools_first=bool(before.pool)) if is_next else None
    if _is_pooling(step):
        return None if before.pool or before.add else before._replace(pool=step)
    if _is_addition(step) and inputs == 2 and not before.add:
        # Behind a pooling, only a normalisation takes an addend.
        is_next = before.pools_first or not before.pool
        return before._replace(add=step, adds_last=before.is_rectified) if is_next else None
    # A ReLU commutes with a pooling.
    return before._replace(relu=step) if _is_relu(step) and not before.is_rectified else None


def _agree(step: Any, first: keras.Layer) -> bool:
    """Whether `step` computes in the precision of the chain. An op follows its inputs."""
    if isinstance(step, keras.Layer):
        return step.dtype_policy.name == first.dtype_policy.name
    return first.dtype_policy.name == "float32"
