"""A queue that any thread may add to, and that one thread works through."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from slurm_fraction.node.runtime.clock import Clock

T = TypeVar("T")


class Inbox(Generic[T]):
    """Unlike `queue.SimpleQueue`, it waits through the agent's clock."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._items: deque[T] = deque()
        self._has_news = threading.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._has_news.set()

    def __iter__(self) -> Iterator[T]:
        """Yield each item as it comes, for ever."""
        while self._clock.wait(self._has_news):
            self._has_news.clear()
            while self._items:
                yield self._items.popleft()
