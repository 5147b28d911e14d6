"""Tells the graphs that may hold the compiled ops from those that might be exported or use XLA."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

_private: ContextVar[tf.Graph | None] = ContextVar("private", default=None)


@contextlib.contextmanager
def private(is_so: bool = True) -> Iterator[None]:
    """Promises that the graph being traced runs only in this process, and not under XLA."""
    token = _private.set(tf.compat.v1.get_default_graph() if is_so else None)
    try:
        yield
    finally:
        _private.reset(token)


def private_function(function: Callable[..., Any]) -> Any:
    """A `tf.function` whose graphs are `private`."""

    def marked(*arguments: Any) -> Any:
        with private():
            return function(*arguments)

    return tf.function(marked, autograph=False)


def is_private() -> bool:
    """That holds for its loops and branches too, but not for a function that it calls."""
    if tf.executing_eagerly():
        return True
    graph = tf.compat.v1.get_default_graph()
    while graph is not _private.get() and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph is _private.get()
