"""The model that Keras is running, and what its compiled loss averages over."""

import math
import weakref
from typing import Any

import keras
from keras.src.backend.common import global_state, symbolic_scope

from bayesconv.interop.internals import input_shapes

# Whether each of Keras's losses averages over the last axis too, or sums over it as over classes.
_AVERAGES_CHANNELS = {
    **dict.fromkeys(("categorical_crossentropy", "sparse_categorical_crossentropy"), False),
    **dict.fromkeys(("categorical_focal_crossentropy", "kl_divergence"), False),
    **dict.fromkeys(("binary_crossentropy", "binary_focal_crossentropy", "poisson"), True),
    **dict.fromkeys(("mean_squared_error", "mean_absolute_error", "huber", "log_cosh"), True),
}
# The outputs' sizes for each compiled loss. Every weight's KL asks, and a subclass takes a trace.
_SIZES = weakref.WeakKeyDictionary[Any, Any]()


def model() -> keras.Model | None:
    """The outermost layer of the call in progress, if it is a model and the call is on data."""
    outermost = getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)
    is_real = isinstance(outermost, keras.Model) and not symbolic_scope.in_symbolic_scope()
    return outermost if is_real else None


def index_of(layer: keras.Layer) -> int | None:
    """The layer's number among those of the running model."""
    layers = running._flatten_layers() if (running := model()) else []
    return next((index for index, each in enumerate(layers) if each is layer), None)


def _output_sizes(net: keras.Model) -> list[tuple[int | None, ...]] | None:
    """The shape of one example in each output; None if Keras has not recorded the inputs'."""
    outputs = getattr(net, "outputs", None)
    if not outputs:
        # A converted subclass holds the model that was built.
        if not (shapes := input_shapes(net) or input_shapes(getattr(net, "base", net))):
            return None
        outputs = net.compute_output_spec(keras.tree.map_shape_structure(keras.KerasTensor, shapes))
    return [tuple(each.shape[1:]) for each in keras.tree.flatten(outputs)]


def elements_in_loss(net: keras.Model) -> int | None:
    """Over how many terms of one example its compiled loss averages; None if in doubt."""
    losses = [each.loss for each in getattr(net._compile_loss, "_flat_losses", None) or []]
    if not losses:
        return 1
    if (shapes := _SIZES.get(net._compile_loss) or _output_sizes(net)) is None:
        return None
    _SIZES[net._compile_loss] = shapes
    function = getattr(losses[0], "fn", losses[0].call)
    name = getattr(function, "__name__", "")
    is_known = name in _AVERAGES_CHANNELS and function.__module__.startswith("keras.")
    is_known &= len(losses) == len(shapes) == 1
    if not is_known or losses[0].reduction not in ("sum_over_batch_size", "mean"):
        return 1 if all(size == 1 for shape in shapes for size in shape[:-1]) else None
    sizes = [0, *shapes[0]]
    if not _AVERAGES_CHANNELS[name]:
        del sizes[getattr(losses[0], "_fn_kwargs", {}).get("axis", -1)]
    return math.prod(size or 0 for size in sizes[1:]) or None
