"""A bounded table that is as fast to read as a dict."""

import threading
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    """Holds the last `limit` values that were added."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: dict[Hashable, V] = {}
        self._lock = threading.Lock()
        self.get = self._values.get
        _tables.append(self)

    def add(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._limit:
                del self._values[next(iter(self._values))]
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


_tables: list[Recent[Any]] = []


def clear_all() -> None:
    for table in _tables:
        table.clear()
