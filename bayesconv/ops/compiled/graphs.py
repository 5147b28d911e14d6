"""Tells the graphs that may hold the compiled ops from those that might be exported or use XLA."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from bayesconv.utils.context import setting

_private: ContextVar[tf.Graph | None] = ContextVar("private", default=None)

# While set, not even eager code gets the compiled ops.
portable: ContextVar[bool] = ContextVar("portable", default=False)


def private(is_so: bool = True) -> contextlib.AbstractContextManager[None]:
    """Promises that the graph being traced runs only in this process, and not under XLA."""
    return setting(_private, tf.compat.v1.get_default_graph() if is_so else None)


def privately(function: Callable[..., Any], is_so: bool = True) -> Callable[..., Any]:
    """`function`, which marks each graph that it is traced into as `private(is_so)`."""

    def marked(*arguments: Any) -> Any:
        with private(is_so):
            return function(*arguments)

    return marked


def handing_on(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be traced into a graph of its own that is as private as the present one."""
    return privately(function, is_private())


def is_private() -> bool:
    """Whether the code that is running, or being traced, may use the compiled ops."""
    is_ours = tf.executing_eagerly() or tf.compat.v1.get_default_graph() is _private.get()
    return is_ours and not portable.get()
