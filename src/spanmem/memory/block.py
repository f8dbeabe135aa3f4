"""Bytes at a fixed address, freed with their last reference."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from spanmem.device.gpu import Event, Gpu, Stream

ALIGNMENT = 256
_fencing = threading.Lock()

bequests: dict[int, object] = {}
"""What objects' finalizers will pass on, by those objects' ids. Else, when one died in a cycle, the
collector would finalize that too, and so destroy events, streams and memory that are still needed.
"""


@dataclass(slots=True)
class Remains:
    """What a pool needs to take a block back.

    The memory is reused only after the ``fences`` (an event for each stream that used it) and after
    all work queued on ``stream``. ``owner`` is set for memory borrowed from another library, which
    counts for ``nbytes`` against the budget.
    """

    address: int
    nbytes: int
    fences: dict[int, Event]
    stream: Stream | None = None
    owner: object = None


class Block:
    """``ready`` is the event after which its contents are whole; None if they are already.

    The collector can free a block on any thread, under any lock. So freeing only appends to the
    pool's queue.
    """

    __slots__ = ("__weakref__", "_queue", "address", "holds", "nbytes", "ready", "remains")

    def __init__(self, nbytes: int, remains: Remains, queue: deque[Remains]) -> None:
        self._queue: deque[Remains] | None = queue
        self.address = remains.address
        self.nbytes = nbytes
        self.remains = remains
        self.ready: Event | None = None
        self.holds: set[int] = set()
        bequests[id(self)] = remains

    def split(self, cuts: list[int]) -> list["Block | None"]:
        """Hand the ranges between aligned ``cuts`` to new blocks that are freed one by one.

        The first cut is 0. What lies after the last is freed, and an empty range gives None.
        """
        queue, self._queue = self._queue, None
        assert queue is not None and self.remains.owner is None
        parts: list[Block | None] = []
        for start, end in zip(cuts, [*cuts[1:], self.remains.nbytes], strict=True):
            part = None
            if end > start:
                remains = Remains(self.address + start, end - start, dict(self.remains.fences))
                part = Block(end - start, remains, queue)
                part.ready = self.ready
            parts.append(part)
        return parts[:-1]

    def __del__(self, bequests: dict[int, object] = bequests) -> None:  # globals go first at exit
        if self._queue is not None:
            self._queue.append(self.remains)
        bequests.pop(id(self), None)


def fence(gpu: Gpu, stream: Stream, blocks: Iterable[Block]) -> Event:
    """Keep blocks from reuse until the work that is now on a stream has run. Gives that event."""
    stream = gpu.shared_handle(stream)
    with _fencing:  # or another thread's earlier event could replace this one
        event = gpu.record(stream)
        for block in blocks:
            block.remains.fences[stream.ptr] = event
    return event
