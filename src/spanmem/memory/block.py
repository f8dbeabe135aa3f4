"""A block is memory at a fixed address, which is freed with its last reference."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from spanmem.device.gpu import Event, Gpu, Stream

ALIGNMENT = 256
_fencing = threading.Lock()


@dataclass(slots=True)
class BlockRecord:
    """What a pool needs to take a block back. It outlives the block.

    The memory is reused only after the ``fences`` (an event for each stream that used it) and after
    all work queued on ``stream``. ``owner`` is set for memory borrowed from another library, which
    counts for ``nbytes`` against the budget.
    """

    address: int
    nbytes: int
    fences: dict[int, Event]
    stream: Stream | None = None
    owner: object = None


class MemoryBlock:
    """A range of memory, which its pool takes back once nothing refers to the block.

    ``ready`` is the event after which its contents are whole, or None if they are already. While it
    has ``pins``, it is not evicted.
    """

    __slots__ = ("__weakref__", "address", "nbytes", "pins", "ready", "record")

    def __init__(self, nbytes: int, record: BlockRecord) -> None:
        self.address = record.address
        self.nbytes = nbytes
        self.record = record
        self.ready: Event | None = None
        self.pins: set[object] = set()

    def cover(self, address: int, owner: object) -> None:
        """Point a charge at the memory that it pays for, which ``owner`` keeps alive."""
        self.address = self.record.address = address
        self.record.owner = owner


def fence(gpu: Gpu, stream: Stream, blocks: Iterable[MemoryBlock]) -> Event:
    """Keep blocks from reuse until the work now on a stream has run, and return that event."""
    stream = gpu.shared_handle(stream)
    with _fencing:  # Otherwise another thread's earlier event could replace this one.
        event = gpu.record(stream)
        for block in blocks:
            block.record.fences[stream.ptr] = event
    return event
