"""Copies a built network as it is, with no detour through its config.

A config cannot say everything: many subclasses have none, and it loses lookup tables, tied
variables and attributes that were set later. So a layer is copied attribute by attribute. Only the
graph of a Functional model is made anew, by calling the copied layers.
"""

import collections
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from bayesconv.interop import decay
from bayesconv.interop.patching import Patch, TracedFunction
from bayesconv.utils.cache import TRACING
from bayesconv.utils.context import outside_traces
from bayesconv.utils.types import Network

T = TypeVar("T")

_PARTS = (keras.Operation, keras.Variable, keras.random.SeedGenerator)
# What training leaves on a model, and no copy needs.
_TRAINING = (keras.optimizers.Optimizer, keras.callbacks.Callback)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Shared:
    """An object that is never copied."""


class SharedWithVariables:
    """An object that holds variables, and is shared where they are."""


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is the user's own code, rather than an installed package."""
    package = (module or "").partition(".")[0]
    if package == "bayesconv" or package in sys.stdlib_module_names:
        return False
    return not str(getattr(sys.modules.get(module or ""), "__file__", "")).startswith(_LIBRARIES)


def is_record(value: Any) -> bool:
    """Whether `value` is no more than its attributes: a user's object, or a part of a layer."""
    kind = type(value)
    if kind.__module__.startswith(("keras.", "bayesconv.")):
        is_plain = not isinstance(value, (keras.KerasTensor, Iterable, enum.Enum, *_TRAINING))
    else:
        is_plain = _is_users(kind.__module__) and kind.__new__ is object.__new__
        is_plain &= not hasattr(value, "__slots__")
    return is_plain and hasattr(value, "__dict__")


def _refers_to_parts(value: Any, depth: int = 4) -> bool:
    """Whether a callable is tied to a layer or a variable. `depth` ends circular references."""
    inner: Iterable[Any] = ()
    if isinstance(value, types.FunctionType):
        cells = (cell for cell in value.__closure__ or () if cell != types.CellType())
        inner = [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    elif isinstance(value, types.MethodType):
        inner = [value.__self__]
    elif isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    return isinstance(value, _PARTS) or (
        depth > 0 and any(_refers_to_parts(item, depth - 1) for item in inner)
    )


@functools.cache
def _blank() -> tuple[dict[str, Any], frozenset[str], frozenset[str]]:
    """Three sets of attributes: the ones that `compile` sets, with their first values; the ones
    that tie an operation into graphs; and the ones that hold a Functional model's graph."""
    layer, model = vars(keras.Layer(name="empty")), vars(keras.Model(name="empty"))
    inputs = keras.Input((1,), name="empty")
    graph = vars(keras.Model(inputs, keras.layers.Identity(name="same")(inputs), name="empty"))
    operation = vars(keras.Operation(name="empty"))
    return (
        {name: model[name] for name in model.keys() - layer.keys() if "strategy" not in name},
        frozenset(name for name, value in operation.items() if isinstance(value, list)),
        frozenset(name for name in graph.keys() - model.keys() if not name.startswith("_self_")),
    )


def _holds_weights(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_weights, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, keras.Layer | keras.Variable | tf.Variable | tf.Module)


def _tracked(old: T, new: T) -> T:
    """`new`, with the parts set once more that `tf.train.Checkpoint` finds in `old`."""
    children = (
        tf.train.TrackableView.children(old) if isinstance(old, keras.Layer | tf.Module) else {}
    )
    for name in children.keys() & vars(new).keys():
        if _holds_weights(vars(new)[name]):
            # Not Keras's method, whose own lists of the parts are already copied.
            tf.Module.__setattr__(new, name, vars(new).pop(name))
    return new


class Copier:
    """Copies layers and all that they hold. What two of them share, their copies share.

    Args:
        share_variables: Let the copies use the original variables and random weights.
        values: Pairs of a variable and the value that its copy is to start with.
    """

    def __init__(
        self, share_variables: bool = False, values: Iterable[tuple[Any, tf.Tensor]] = ()
    ) -> None:
        self._shared = (keras.Variable, SharedWithVariables) if share_variables else ()
        self._values = {id(variable): value for variable, value in values}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self._penalised: list[tuple[keras.Variable, Any]] = []

    def register(self, old: Any, new: T) -> T:
        """Makes `new` the counterpart of `old` in all that is copied from now on."""
        # Keeping `old` alive keeps its `id` from being used again.
        self._copies[id(old)] = (old, new)
        return new

    def __contains__(self, old: Any) -> bool:
        return id(old) in self._copies

    def __call__(self, old: Any) -> Any:
        if old is None or isinstance(old, (str, int, float, type, Shared, *self._shared)):
            return old
        if old in self:
            return self._copies[id(old)][1]
        with TRACING:
            self._depth += 1
            new = self.register(old, self._copy(old))
            # A penalty leads from a variable back to its layers, so it waits until those are whole.
            while self._depth == 1 and self._penalised:
                variable, penalty = self._penalised.pop()
                variable.regularizer = self(penalty)
            self._depth -= 1
        return new

    def _copy(self, old: Any) -> Any:
        if isinstance(old, keras.layers.InputLayer):
            return type(old).from_config(old.get_config())
        if isinstance(old, keras.Operation):
            return self._operation(old)
        if isinstance(old, keras.Variable):
            return self._variable(old)
        if isinstance(old, tf.Variable):
            settings = {"synchronization": old.synchronization, "aggregation": old.aggregation}
            settings["name"] = old.name.partition(":")[0]
            return outside_traces(lambda: tf.Variable(old.read_value(), old.trainable, **settings))
        if isinstance(old, np.ndarray):
            return old.copy()
        if isinstance(old, tuple | list | dict | set):
            return self._container(old)
        if isinstance(old, types.MethodType):
            return types.MethodType(old.__func__, self(old.__self__))
        if isinstance(old, functools.partial):
            return functools.partial(self(old.func), *self(old.args), **self(old.keywords))
        if isinstance(old, TracedFunction):
            return tf.function(self(old.python_function))
        if isinstance(old, types.FunctionType):
            return self._function(old) if _refers_to_parts(old) else old
        if isinstance(old, types.SimpleNamespace):
            return self._fill(old, types.SimpleNamespace())
        if is_record(old):
            return _tracked(old, self._fill(old, object.__new__(type(old))))
        return old

    def _fill(self, old: Any, new: T, skipped: Collection[str] = ()) -> T:
        self.register(old, new)
        for name, value in list(vars(old).items()):
            if name in skipped or isinstance(value, (Patch, *_TRAINING)):
                continue
            # TensorFlow's own lists of what an object holds begin with "_self_". They start empty.
            kinds = [kind for kind in (list, dict, set) if isinstance(value, kind)]
            vars(new)[name] = kinds[0]() if kinds and name.startswith("_self_") else self(value)
        return new

    def _variable(self, old: keras.Variable) -> keras.Variable:
        penalties = [name for name, v in vars(old).items() if v is old.regularizer is not None]
        new = self._fill(old, object.__new__(type(old)), penalties)
        if penalties:
            new.regularizer = None
            self._penalised.append((new, old.regularizer))
        if decay.is_spared(old):
            decay.spare([new])
        if id(old) in self._values:
            new.assign(self._values[id(old)])
        return new

    def _operation(self, old: keras.Operation) -> keras.Operation:
        uncompiled, links, graph = _blank()
        new = object.__new__(type(old))
        vars(new).update({name: [] for name in links})
        skipped = set(links)
        # These variables belong to a TFP distribution, which is not copied.
        for variable in getattr(old, "prior_variables", ()):
            self.register(variable, variable)
        if isinstance(old, keras.Model):
            vars(new).update(uncompiled)
            skipped |= set(uncompiled)
        if isinstance(old, keras.Function):
            self.register(old, new)
            rebuilt = vars(self._graph(old))
            vars(new).update({name: rebuilt[name] for name in graph})
            skipped |= graph
        return _tracked(old, self._fill(old, new, skipped))

    def _graph(self, old: Network) -> keras.Model:
        layers = [op for op in old.operations if isinstance(op, keras.layers.InputLayer)]
        counterparts = {id(layer.output): self(layer).output for layer in layers}
        return keras.models.clone_model(
            keras.Model(old.input, old.output, name=old.name),
            keras.tree.map_structure(lambda tensor: counterparts[id(tensor)], old.input),
            clone_function=lambda operation: operation,
            call_function=lambda operation, *args, **kwargs: self(operation)(*args, **kwargs),
        )

    def _container(self, old: Any) -> Any:
        if isinstance(old, tuple):
            items = [self(item) for item in old]
            if all(new is item for new, item in zip(items, old, strict=True)):
                return old
            # Not `type`, which would give the wrapper that TensorFlow puts around a tuple.
            return old.__class__(*items) if hasattr(old, "_fields") else tuple(items)
        # Through the built-in type: Keras's containers refuse items once their layer is built.
        base: Any = next(
            t for t in (collections.OrderedDict, dict, list, set) if isinstance(old, t)
        )
        kind = base if type(old).__module__.startswith("tensorflow.") else type(old)
        new = self.register(old, base.__new__(kind))
        if isinstance(old, collections.defaultdict):
            new.default_factory = old.default_factory
        if base is list:
            list.extend(new, [self(item) for item in old])
        elif base is set:
            # Keras knows the parts of a layer by sets of their `id`s.
            ids = (id(self._copies[i][1]) if i in self._copies else self(i) for i in old)
            set.update(new, ids)
        else:
            for key, item in old.items():
                base.__setitem__(new, self(key), self(item))
        return new if kind is base or not hasattr(old, "__dict__") else self._fill(old, new)

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        cells = old.__closure__ or ()
        new_cells = tuple(types.CellType() for _ in cells)
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, new_cells)
        self._fill(old, new)
        new.__defaults__, new.__kwdefaults__ = self(old.__defaults__), old.__kwdefaults__
        for cell, new_cell in zip(cells, new_cells, strict=True):
            if cell != types.CellType():
                new_cell.cell_contents = self(cell.cell_contents)
        return new
