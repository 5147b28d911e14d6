"""What a layer cannot learn from Keras about the model that calls it, read from the call stack."""

import math
from collections.abc import Iterator
from types import FrameType

import keras
import tensorflow as tf

from bayesconv.interop.internals import callers
from bayesconv.ops.axes import Size, product, shape_of

# Whether each of Keras's losses averages over the last axis too, or sums over it as over classes.
_AVERAGES_CHANNELS = {
    **dict.fromkeys(("categorical_crossentropy", "sparse_categorical_crossentropy"), False),
    **dict.fromkeys(("categorical_focal_crossentropy", "kl_divergence"), False),
    **dict.fromkeys(("binary_crossentropy", "binary_focal_crossentropy", "poisson"), True),
    **dict.fromkeys(("mean_squared_error", "mean_absolute_error", "huber", "log_cosh"), True),
}


def _model_frames(method: str) -> Iterator[FrameType]:
    """The calls of a model's `method` that are in progress, the innermost first."""
    frames = (frame for frame in callers() if frame.f_code.co_name == method)
    return (frame for frame in frames if isinstance(frame.f_locals.get("self"), keras.Model))


def index_in_caller(layer: keras.Layer) -> int | None:
    """Its number among the layers of the outermost model that is being called, if there is one."""
    for frame in reversed(list(_model_frames("__call__"))):
        for index, each in enumerate(frame.f_locals["self"]._flatten_layers()):
            if each is layer:
                return index
    return None


def training_step() -> tf.Tensor | None:
    """The number of the step that a plain `fit` is taking; None outside of one."""
    models = (frame.f_locals["self"] for frame in _model_frames("train_step"))
    return next((tf.cast(model.optimizer.iterations, tf.int32) for model in models), None)


def _elements(loss: keras.losses.Loss, outputs: tf.Tensor) -> Size | None:
    function, sizes = getattr(loss, "fn", loss.call), shape_of(outputs)[1:]
    name = getattr(function, "__name__", "")
    is_known = name in _AVERAGES_CHANNELS and function.__module__.startswith("keras.")
    if not is_known or loss.reduction not in ("sum_over_batch_size", "mean"):
        return 1 if len(sizes) <= 1 else None
    classes = shape_of(outputs)[getattr(loss, "_fn_kwargs", {}).get("axis", -1)]
    return product(sizes) // (1 if _AVERAGES_CHANNELS[name] else classes)


def elements_in_loss() -> Size | None:
    """Over how many terms of one example the loss of a plain `fit` or `evaluate` averages.

    It is 1 outside of those, and None where per-position outputs leave it in doubt.
    """
    *_, frame = None, *_model_frames("compute_loss")
    if frame is None or frame.f_locals.get("y_pred") is None:
        return 1
    outputs = keras.tree.flatten(frame.f_locals["y_pred"])
    compiled = getattr(frame.f_locals["self"]._compile_loss, "_flat_losses", None) or []
    if len(compiled) == len(outputs) == 1:
        return _elements(compiled[0].loss, outputs[0])
    positions = (math.prod(size or 2 for size in each.shape[1:-1]) for each in outputs)
    return 1 if max(positions) == 1 else None
