"""Replaces a method on one Keras object, where Keras offers no hook."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

TracedFunction = tf.types.experimental.PolymorphicFunction


class Patch:
    """A function in the place of a method. A copy of its object goes without it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def patch(target: Any, name: str, function: Callable[..., Any]) -> None:
    # Not `setattr`, through which Keras would track and save the function.
    vars(target)[name] = Patch(function)


@contextlib.contextmanager
def patched(target: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """`patch`, for the length of a block."""
    before = vars(target).get(name)
    patch(target, name, function)
    try:
        yield
    finally:
        del vars(target)[name]
        vars(target).update({name: before} if before else {})


def become(layer: keras.Layer, other: keras.Layer) -> None:
    """Turns `layer` into `other`, in every model that holds it."""
    links = {name: vars(layer)[name] for name in ("_inbound_nodes", "_outbound_nodes")}
    object.__setattr__(layer, "__class__", type(other))
    vars(layer).clear()
    vars(layer).update(vars(other) | links)


def has_own_call(operation: Any) -> bool:
    """Whether `call` has been replaced on this one object."""
    return "call" in getattr(operation, "__dict__", ())


def traced_methods(layer: keras.Layer) -> dict[str, Callable[..., Any]]:
    """The Python functions behind a layer's `tf.function`s, by attribute."""
    methods = {}
    for holder in [*reversed(type(layer).__mro__), layer]:
        for name, value in vars(holder).items():
            if isinstance(value, TracedFunction):
                function = value.python_function
                methods[name] = function if holder is layer else types.MethodType(function, layer)
            else:
                methods.pop(name, None)
    return methods


def around_next_step(model: keras.Model, block: contextlib.AbstractContextManager[Any]) -> None:
    """Runs the next step of a `fit` inside `block`. An interrupted `fit` tells no callback."""
    step = model.train_function

    def once(*args: Any) -> Any:
        model.train_function = step
        with block:
            return step(*args)

    model.train_function = once


def after_each_step(model: keras.Model, function: Callable[[], None]) -> None:
    """Calls `function` after each of the steps that a `fit` is about to execute together."""
    execute, count = model.train_function, model.steps_per_execution

    def one_by_one(iterator: Iterator[Any]) -> Any:
        model.train_function, logs = execute, None
        # Keras takes a single step on an iterator of Python's that has a single batch.
        parts = [iterator] if count == 1 else (iter([b]) for b in itertools.islice(iterator, count))
        for part in parts:
            logs = execute(part)
            function()
        if logs is None:
            raise StopIteration
        return logs

    model.train_function = one_by_one
