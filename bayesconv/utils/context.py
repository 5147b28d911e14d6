"""Changes the context in which some code runs."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Gives `variable` a value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def outside_traces(make: Callable[[], T]) -> T:
    """`make()`, eagerly. Unlike under `tf.init_scope`, a `tf.function` lets it make variables."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()
