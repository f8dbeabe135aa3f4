"""Runs several producers at once on threads, and yields what they make in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from spanmem.threads import ThreadPool

_Item = TypeVar("_Item")


class _ReadAheadQueue(Generic[_Item]):
    """A queue from one producer to the consumer, which holds at most ``depth`` items."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._items: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None
        self._consumer = threading.current_thread()
        self._deferred_producer: Callable[[], Iterable[_Item]] | None = None

    def fill(self, producer: Callable[[], Iterable[_Item]]) -> None:
        """Queue the producer's items, waiting while the queue is full, until either side ends."""
        if threading.current_thread() is self._consumer:
            # The pool has no threads, as at exit. Nobody could empty a full queue meanwhile.
            self._deferred_producer = producer
            return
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
        """Mark the end of the items, or from the consumer's side, stop the producer."""
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[_Item]:
        if self._deferred_producer:
            yield from self._deferred_producer()
            return
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or self._ended)
                if not self._items:
                    break
                taken = [self._items.popleft()]
                self._changed.notify_all()
            yield taken.pop()  # so that no local keeps the item alive while the consumer has it
        if self._error:
            raise self._error


def read_ahead(
    producers: Iterable[Callable[[], Iterable[_Item]]], threads: int, depth: int
) -> Generator[_Item, None, None]:
    """Yield each producer's items in turn, while ``threads`` threads run the next producers.

    At most ``threads + 1`` producers are under way, each at most ``depth`` items ahead. Closing the
    generator stops them, and waits for that.
    """
    waiting = iter(producers)
    queues: deque[_ReadAheadQueue[_Item]] = deque()
    with ThreadPool("read", threads) as pool:
        try:
            while True:
                for producer in islice(waiting, threads + 1 - len(queues)):
                    queues.append(_ReadAheadQueue(depth))
                    pool.submit(queues[-1].fill, producer)
                if not queues:
                    return
                yield from queues[0]
                queues.popleft()
        finally:
            for queue in queues:
                queue.end()
