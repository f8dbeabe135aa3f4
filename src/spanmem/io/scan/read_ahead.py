"""Runs several producers at once, and gives what they make in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class _ReadAheadQueue(Generic[_Item]):
    """From one producer to the consumer, holding at most ``depth`` items."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._items: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None

    def fill(self, producer: Callable[[], Iterable[_Item]]) -> None:
        try:
            for item in producer():
                with self._changed:
                    self._items.append(item)
                    del item
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._items) < self._depth or self._ended)
                    if self._ended:
                        break
        except BaseException as error:
            self._error = error
        self.end()

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[_Item]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._ended)
                if not self._items:
                    break
                taken = [self._items.popleft()]
                self._changed.notify_all()
            yield taken.pop()
        if self._error:
            raise self._error


def read_ahead(
    producers: Iterable[Callable[[], Iterable[_Item]]], threads: int, depth: int
) -> Generator[_Item, None, None]:
    """At most ``threads + 1`` producers are under way, each at most ``depth`` items ahead.

    Closing the generator stops them, and waits for that.
    """
    waiting, channels = iter(producers), deque[_ReadAheadQueue[_Item]]()
    with ThreadPoolExecutor(threads, "spanmem-read") as pool:
        try:
            while True:
                for producer in islice(waiting, threads + 1 - len(channels)):
                    channels.append(_ReadAheadQueue(depth))
                    pool.submit(channels[-1].fill, producer)
                if not channels:
                    return
                yield from channels[0]
                channels.popleft()
        finally:
            for channel in channels:
                channel.end()
