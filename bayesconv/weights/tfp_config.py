"""Writes a TFP distribution as plain data, and reads it back without running any saved code."""

import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from bayesconv.utils import lazy

_MODULES = ("distributions", "bijectors")


def encode(value: Any) -> Any:
    """`value` as JSON data. Raises `TypeError` for a part that is not data or a TFP class."""
    tfp = lazy.tfp()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, tfp.util.TransformedVariable):
        parts = {"initial_value": tf.convert_to_tensor(value), "bijector": value.bijector}
        return {
            "kind": "transformed",
            "trainable": bool(value.trainable_variables),
            "parts": _encode_all(parts),
        }
    if isinstance(value, tf.Tensor | tf.Variable | np.ndarray | np.generic):
        array = np.asarray(value)
        data = {"kind": "tensor", "values": array.tolist(), "type": array.dtype.name}
        if isinstance(value, tf.Variable):
            data |= {"kind": "variable", "trainable": value.trainable}
        return data
    if isinstance(value, tf.DType):
        return {"kind": "dtype", "type": value.name}
    name = type(value).__name__
    for module in _MODULES:
        if getattr(getattr(tfp, module), name, None) is type(value):
            declared = inspect.signature(type(value).__init__).parameters
            defaults = [p.default for p in declared.values() if callable(p.default)]
            parts = {k: v for k, v in value.parameters.items() if not any(v is d for d in defaults)}
            return {"kind": module, "class": name, "parts": _encode_all(parts)}
    raise TypeError(f"it holds a {name}, which is neither data nor one of TFP's own classes")


def _encode_all(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(part) for name, part in parts.items()}


def decode(data: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(data, list | tuple):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    tfp, kind = lazy.tfp(), data["kind"]
    parts = {name: decode(part) for name, part in data.get("parts", {}).items()}
    if kind == "dtype":
        return tf.as_dtype(data["type"])
    if kind == "tensor":
        return tf.constant(data["values"], data["type"])
    if kind == "variable":
        return tf.Variable(data["values"], dtype=data["type"], trainable=data["trainable"])
    if kind == "transformed":
        return tfp.util.TransformedVariable(**parts, trainable=data["trainable"])
    cls = getattr(getattr(tfp, kind), data["class"], None) if kind in _MODULES else None
    bases = (tfp.distributions.Distribution, tfp.bijectors.Bijector)
    if not isinstance(cls, type) or not issubclass(cls, bases):
        raise ValueError(f"A saved prior must be a TFP class. Received: {kind}.{data['class']}")
    return cls(**parts)
