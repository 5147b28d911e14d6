"""Tells whether a network is still as it was, attribute by attribute.

That says what it computes only where its code is known to read nothing else, as Keras's own does.
"""

import enum
import inspect
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop.copying import SharedWithVariables, is_record
from bayesconv.utils.types import Network

_NUMBERS_AND_TEXT = (type(None), bool, int, float, str)
# Nothing that a trace reads of these can change.
_FIXED = (
    *(type, types.FunctionType, types.ModuleType, enum.Enum, inspect.Signature, np.generic),
    *(tf.Tensor, tf.DType, tf.TensorShape, tf.name_scope, tf.distribute.Strategy),
    *(keras.KerasTensor, SharedWithVariables),
)
# What Keras notes of a layer's calls and of its parts, and which no call depends on.
_BOOKKEEPING = frozenset(
    {"_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_tracker", "_called"}
)


class Fingerprint:
    """Two are equal if the network has not changed between them, but for its variables' values.

    One that meets an object of a kind that is unknown here equals no other.
    """

    def __init__(self, net: Network) -> None:
        config = keras.config
        self._marks: list[Any] = [config.epsilon(), config.floatx(), config.image_data_format()]
        # Keeping an object alive keeps its `id` from being used again.
        self._seen: dict[int, Any] = {id(variable): variable for variable in net.variables}
        self._add(net)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._marks == other._marks

    def _add(self, value: Any) -> None:
        marks = self._marks
        if type(value) in _NUMBERS_AND_TEXT:
            marks += type(value), value
        elif isinstance(value, np.ndarray):
            marks += value.dtype.str, value.shape, value.tobytes()
        elif id(value) in self._seen or isinstance(value, _FIXED):
            marks.append(id(self._seen.setdefault(id(value), value)))
        elif isinstance(value, Mapping | list | tuple | set):
            marks += type(value), len(value)
            for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
                self._add(item)
        elif isinstance(value, keras.Operation) or (
            is_record(value) and not isinstance(value, keras.Variable)
        ):
            self._seen[id(value)] = value
            marks += id(value), type(value), getattr(type(value), "call", None)
            for name, item in vars(value).items():
                if name not in _BOOKKEEPING and not name.startswith("_self_"):
                    marks.append(name)
                    self._add(item)
        else:
            marks.append(object())
