"""Makes a private copy of a network safe to run under one draw after another.

Three habits of Keras and TensorFlow would otherwise give wrong results. A `training` flag given to
one layer leaks to all later ones. A `tf.function` keeps the weights of its first trace. And a
`RematScope` runs a layer again once its draw is gone. Keras before 3.16 overrules the flag.
"""

import inspect
import types
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesconv.engine import fusion, pooling, upsampling
from bayesconv.interop.patching import has_own_call, patch, traced_methods
from bayesconv.network import dropout, graph, structure
from bayesconv.utils import versions
from bayesconv.utils.context import setting
from bayesconv.utils.types import Network
from bayesconv.weights.current_pass import Call, current_pass


class _Flag(keras.layers.Layer):
    """Reads and sets the `training` flag that Keras hands from one call to the next."""

    def call(self, report: None, training: bool | None = None) -> None:
        _last_flag.set(training)

    def read(self) -> bool | None:
        self(None)
        return _last_flag.get()


class _Caller(NamedTuple):
    """What held when the enclosing layer's call began."""

    training: bool | None
    graph: tf.Graph
    pins: dict[int, Iterator[bool]]


_last_flag: ContextVar[bool | None] = ContextVar("last_flag", default=None)
_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a `tf.function` would run it, with Python's `if` and `for` on tensors."""
    converted = tf.autograph.to_graph(function, recursive=False)
    bound = inspect.ismethod(function)
    return types.MethodType(converted, function.__self__) if bound else converted  # type: ignore[attr-defined]


def _overruled_pins(layer: Network) -> dict[int, list[bool]]:
    """For each call of each layer in a model, by `id`, whether it was given `training=True`."""
    pins: dict[int, list[bool]] = {}
    if versions.OVERRIDES_PINNED_FLAGS and isinstance(layer, keras.Function):
        for step in graph.read(layer).steps:
            # Such a Keras also records a default of True, which an augmentation has.
            flag = inspect.signature(step.operation.call).parameters.get("training")
            is_given = step.pinned and getattr(flag, "default", None) is not True
            pins.setdefault(id(step.operation), []).append(is_given)
    return pins


class Overrides:
    """Installs itself on every layer of `net`, which nobody else may hold.

    Args:
        net: The copy.
        dropping: The copy's layers whose dropout is to stay on.

    Attributes:
        needed: Whether the copy has been seen to run differently from the original.
    """

    def __init__(self, net: Network, dropping: Collection[Network] = ()) -> None:
        self.needed = bool(dropping)
        self._flag = _Flag(name="flag")
        pins = {layer: _overruled_pins(layer) for layer in structure.walk(net)}
        inside = {x for own in filter(dropout.is_custom, dropping) for x in structure.walk(own)}
        for layer in pins:
            for name, function in traced_methods(layer).items():
                patch(layer, name, _untraced(function))
                self.needed = True
            if layer in dropping:
                for name, function in dropout.switched_on(layer).items():
                    patch(layer, name, function)
            elif layer in inside:
                patch(layer, "call", dropout.under_flag(layer, False))
            if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
                # cuDNN has no second derivative, and an export that holds it fails on a CPU.
                layer.use_cudnn = False
            if type(layer) in upsampling.LAYERS:
                patch(layer, "call", upsampling.gathering_call(layer))
            if type(layer) in pooling.LAYERS and not has_own_call(layer):
                patch(layer, "call", pooling.planar_call(layer))
                self.needed |= type(layer) is keras.layers.MaxPooling3D
            if type(layer) in fusion.UNIT_LAYERS:
                patch(layer, "call", fusion.fenced(layer.call))
            patch(layer, "call", self._watched(layer, layer.call, pins[layer]))
            patch(layer, "rematerialized_call", self._not_rematerialized)

    def _not_rematerialized(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.needed = True
        return fn

    def _watched(
        self, layer: Network, call: Callable[..., Any], pins: dict[int, list[bool]]
    ) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            current, outer = current_pass.get(), _caller.get()
            if current is None:
                return call(*args, **kwargs)
            record = Call(layer, args[0] if args else None)
            if current.calls is not None:
                current.calls.append(record)
            training = kwargs["training"] if "training" in kwargs else self._flag.read()
            if outer is not None and next(outer.pins.get(id(layer), iter(())), False):
                self.needed = self.needed or not training
                kwargs |= {"training": True} if "training" in kwargs else {}
                self._flag(None, training=(training := True))
            to_come = {key: iter(each) for key, each in pins.items()}
            here = _Caller(training, tf.compat.v1.get_default_graph(), to_come)
            before = here.graph.version
            with setting(_caller, here):
                if outer is not None and outer.graph is not here.graph:
                    outputs = fusion.guarded(lambda: call(*args, **kwargs))
                else:
                    outputs = call(*args, **kwargs)
            if outer is not None and outer.training is not None and training is not outer.training:
                self.needed = self.needed or training is not None
                self._flag(None, training=outer.training)
            record.outputs, record.ops = outputs, range(before, here.graph.version)
            return outputs

        watched.__wrapped__ = call  # type: ignore[attr-defined]
        return watched
