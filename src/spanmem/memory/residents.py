"""The buffers that lie in a tier, in the order in which to evict them."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator

from spanmem.memory.buffer import Buffer


class Residents:
    """Least recently used first. Keeps no buffer alive. The caller does the locking."""

    def __init__(self) -> None:
        self._order: OrderedDict[weakref.ref[Buffer], None] = OrderedDict()
        self._dead: deque[weakref.ref[Buffer]] = deque()

    def touch(self, buffer: Buffer) -> None:
        while self._dead:
            self._order.pop(self._dead.popleft(), None)
        key = weakref.ref(buffer, self._dead.append)
        self._order.setdefault(key)
        self._order.move_to_end(key)

    def discard(self, buffer: Buffer) -> None:
        self._order.pop(weakref.ref(buffer), None)

    def __iter__(self) -> Iterator[Buffer]:
        return (buffer for key in self._order if (buffer := key()) is not None)
