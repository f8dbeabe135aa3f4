"""The buffers that lie in a tier, in the order in which to evict them."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator

from spanmem.memory.buffer import Buffer


class LruBuffers:
    """Buffers, least recently used first. It keeps none alive, and the caller does the locking."""

    def __init__(self) -> None:
        self._order: OrderedDict[weakref.ref[Buffer], int] = OrderedDict()
        self._dead: deque[weakref.ref[Buffer]] = deque()
        self._nbytes = 0

    def nbytes(self) -> int:
        while self._dead:
            self._remove(self._dead[0])
            self._dead.popleft()
        return self._nbytes

    def touch(self, buffer: Buffer) -> None:
        key = weakref.ref(buffer, self._dead.append)
        if key in self._order:
            self._order.move_to_end(key)
        else:
            self._nbytes = self.nbytes() + buffer.nbytes
            self._order[key] = buffer.nbytes

    def discard(self, buffer: Buffer) -> None:
        self._remove(weakref.ref(buffer))

    def _remove(self, key: weakref.ref[Buffer]) -> None:
        if key in self._order:
            self._nbytes -= self._order[key]
            del self._order[key]

    def __iter__(self) -> Iterator[Buffer]:
        return (buffer for key in self._order if (buffer := key()) is not None)
