"""Tells whether a network still computes what it did, apart from the values of its variables."""

import dis
import functools
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop import copying
from bayesconv.network import structure
from bayesconv.utils.types import Network

# What Keras keeps among its bookkeeping, although a call depends on it.
_SETTINGS = ("dtype_policy", "autocast", "trainable", "built", "activity_regularizer")
# What `compile` and `fit` leave on a model.
_TRAINING = ("_compile", "_eval_", "stop_", "history", "optimizer")
_SCALARS = (str, bytes, int, float)


class Fingerprint:
    """Every setting that the calls of a network can read. Equal ones mean an equal network."""

    def __init__(self, net: Network) -> None:
        self._facts: list[Any] = []
        # Objects are known by their `id`, which stays theirs for as long as they are held here.
        self._seen: dict[int, Any] = {}
        with tf.init_scope():
            self._add(net)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._facts == other._facts

    def _add(self, value: Any) -> None:
        if value is None or isinstance(value, _SCALARS):
            self._facts.append(value)
        elif isinstance(value, np.ndarray):
            self._facts.append(hash(value.tobytes()))
        elif isinstance(value, tuple):
            self._add_all(value)
        elif not isinstance(value, tf.Tensor) or not tf.is_symbolic_tensor(value):
            self._facts.append(id(value))
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._add_all(_contents(value))

    def _add_all(self, values: Any) -> None:
        self._facts.append(len(values))
        for value in values:
            self._add(value)


def _contents(value: Any) -> Any:
    if isinstance(value, keras.Operation):
        return _of_operation(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | set):
        return value
    if isinstance(value, types.FunctionType):
        return _read_by(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, copying.TracedFunction):
        return [value.python_function]
    if isinstance(value, type) and copying.is_users(value.__module__):
        own = [item for name, item in vars(value).items() if not name.startswith("__")]
        return [*own, *value.__bases__]
    return list(vars(value).items()) if copying.is_record(value) else ()


def _of_operation(operation: keras.Operation) -> list[Any]:
    skipped = _TRAINING if isinstance(operation, keras.Model) else ()
    own = structure.attributes(operation).items()
    found: list[Any] = [(n, v) for n, v in own if v is not None and not n.startswith(skipped)]
    # A copy takes the values of bare TensorFlow variables with it, unlike those of Keras's.
    found += [np.asarray(value) for _, value in own if isinstance(value, tf.Variable)]
    if isinstance(operation, keras.Layer):
        found += [getattr(operation, name) for name in _SETTINGS]
    if isinstance(operation, keras.Sequential):
        found += operation.layers
    return [type(operation), *found]


def _read_by(function: types.FunctionType) -> list[Any]:
    """The closure and the global variables of a function of the user's."""
    if not copying.is_users(function.__module__):
        return []
    names = _global_names(function.__code__)
    return copying.closure(function) + [function.__globals__.get(name) for name in names]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
