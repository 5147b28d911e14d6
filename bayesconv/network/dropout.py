"""Finds a network's dropout, and keeps it on in prediction.

A mask belongs to a draw, as its weights do. So wherever Keras's layer allows it, all the examples
share one mask, and a prediction does not depend on the batch in which it is made.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bayesconv.network import structure
from bayesconv.utils.types import Network

# Under a given mask, each scales and shifts its input entry by entry.
_ELEMENTWISE = (
    *(keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout),
    *(keras.layers.SpatialDropout1D, keras.layers.SpatialDropout2D, keras.layers.SpatialDropout3D),
)
_CELL_MASKS = ("get_dropout_mask", "get_recurrent_dropout_mask")


def _drops(layer: Network) -> bool:
    if isinstance(layer, _ELEMENTWISE):
        return layer.rate > 0
    if isinstance(layer, keras.layers.RNN):
        return any(map(_drops, list(structure.walk(layer))[1:]))
    if isinstance(layer, keras.layers.Attention) or all(
        hasattr(layer, name) for name in _CELL_MASKS
    ):
        return layer.dropout > 0 or getattr(layer, "recurrent_dropout", 0) > 0
    return False


def places(net: Network) -> frozenset[str]:
    """Where `net` has dropout: layers of their own, and those in recurrent and attention layers."""
    return frozenset(place for layer, place in structure.walk(net).items() if _drops(layer))


def is_custom(layer: Network) -> bool:
    """Whether the layer has a user's code that takes `training`, and so may drop something."""
    home = type(layer).__module__
    is_known = home.startswith(("keras.", "bayesconv.")) and ".applications." not in home
    return not is_known and not _drops(layer) and "training" in layer.call_signature_parameters


def under_flag(layer: Network, training: bool) -> Callable[..., Any]:
    """The layer's `call`, with this flag in the place of Keras's."""
    call, takes_flag = layer.call, "training" in layer.call_signature_parameters
    return lambda *args, **kwargs: call(
        *args, **kwargs | ({"training": training} if takes_flag else {})
    )


def switched_on(layer: Network) -> dict[str, Callable[..., Any]]:
    """The methods, by name, with which `layer` drops whatever Keras's flag says."""
    call = layer.call

    def one_mask(inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        ones = tf.ones(tf.concat([[1], tf.shape(inputs)[1:]], 0), inputs.dtype)
        ones = tf.ensure_shape(ones, [1, *inputs.shape[1:]])
        state = [(layer.seed_generator.state, layer.seed_generator.next())]

        def dropped(values: tf.Tensor) -> tf.Tensor:
            with keras.StatelessScope(state):
                return call(values, training=True)

        if type(layer) is not keras.layers.AlphaDropout:
            return inputs * dropped(ones)
        # Under one mask the layer is a x + b, so b is its value at 0, and a + b that at 1.
        shift = dropped(tf.zeros_like(ones))
        return inputs * (dropped(ones) - shift) + shift

    def of_first_example(get_mask: Callable[[tf.Tensor], Any]) -> Callable[[tf.Tensor], Any]:
        return lambda step_input: get_mask(step_input[:1])

    if type(layer) in _ELEMENTWISE:
        return {"call": one_mask}
    masks = {
        name: of_first_example(getattr(layer, name)) for name in _CELL_MASKS if hasattr(layer, name)
    }
    return {"call": under_flag(layer, True)} | masks
