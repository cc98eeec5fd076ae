"""A thread-safe least-recently-used cache, for values that `functools.lru_cache` cannot compute."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from foveate.concurrency.forking import reset_after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Evicts the oldest values once their total size exceeds `capacity`.

    Args:
        capacity: The limit on the sum of `get_size` over all values.
        get_size: Returns a value's size. By default each value counts as 1.
    """

    def __init__(self, capacity: int, get_size: Callable[[V], int] = lambda value: 1) -> None:
        self._remaining, self._get_size = capacity, get_size
        self._values: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()
        reset_after_fork(self, LruCache._replace_lock)

    def _replace_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def pop(self, key: K) -> V | None:
        with self._lock:
            if (value := self._values.pop(key, None)) is not None:
                self._remaining += self._get_size(value)
            return value

    def list_values(self) -> list[V]:
        with self._lock:
            return list(self._values.values())

    def put(self, key: K, value: V) -> None:
        with self._lock:
            if key in self._values:
                self._remaining += self._get_size(self._values.pop(key))
            self._values[key] = value
            self._remaining -= self._get_size(value)
            while self._remaining < 0:
                self._remaining += self._get_size(self._values.popitem(last=False)[1])
