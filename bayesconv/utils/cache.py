"""A cache of traces, which are large and slow to make."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# Keras layers keep state between the steps of a call, so only one thread may trace at a time.
TRACING = threading.RLock()
# Bounds the memory of the graphs where inputs come in ever new shapes.
_LIMIT = 16


class TraceCache:
    """Keeps the entries that were used last. Any number of threads may ask at once."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`, which is made if it is missing."""
        with TRACING:
            if key not in self._entries:
                self._entries[key] = make()
            self._entries.move_to_end(key)
            if len(self._entries) > _LIMIT:
                self._entries.popitem(last=False)
            return self._entries[key]
