"""Turns one of Keras's layers into our layer of the same name, and back."""

import inspect
import warnings
from typing import Any

import keras

from bayesconv import layers
from bayesconv.interop.patching import has_own_call
from bayesconv.layers.base import RandomLayer
from bayesconv.utils.types import Network

OURS = {getattr(keras.layers, name): getattr(layers, name) for name in layers.__all__}
ORDINARY = {ours: ordinary for ordinary, ours in OURS.items()}
# Keras's dense and convolutional layers.
LINEAR = tuple(ordinary for ordinary in OURS if ordinary is not keras.layers.BatchNormalization)

_OUR_SETTINGS = (
    *("posterior", "prior", "bias_posterior", "bias_prior", "estimator"),
    *("members", "seed", "kl_scaling", "format_version"),
)
_UNSUPPORTED = ("lora_enabled", "quantization_mode", "renorm", "synchronized")


def _settings(layer: Network) -> dict[str, Any]:
    """A layer's config, with the parts that a config loses or spells out."""
    parts = ("activity_regularizer", "activation", "output_padding")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        config = layer.get_config()
    # A config holds a function as its name or its code, from which Keras may not make it again.
    functions = [
        name
        for name in config
        if name.endswith(("_initializer", "_regularizer", "_constraint"))
        and inspect.isfunction(getattr(layer, name, None))
    ]
    return config | {
        name: getattr(layer, name) for name in (*parts, *functions) if hasattr(layer, name)
    }


def has_namesake(layer: Network) -> bool:
    """Whether one of our layers computes just what this ordinary one does."""
    plain = not has_own_call(layer) and not any(getattr(layer, name, 0) for name in _UNSUPPORTED)
    return type(layer) in OURS and plain


def ours(layer: Network, **options: Any) -> RandomLayer:
    """Our unbuilt layer with the settings of an ordinary one."""
    return OURS[type(layer)](**_settings(layer), **options)


def ordinary(layer: RandomLayer) -> Network:
    """The unbuilt ordinary layer with the settings of one of ours."""
    settings = {name: v for name, v in _settings(layer).items() if name not in _OUR_SETTINGS}
    return ORDINARY[type(layer)](**settings)
