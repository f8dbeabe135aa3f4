"""The lane through the transport itself, for payloads in any tier, between any ranks."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from spanmem.comm.lane import RECEIVERS, SENDERS, Conversation, Source, cell_size
from spanmem.comm.transport import Transport
from spanmem.device import arrays
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.disk import Extent
from spanmem.memory.manager import Manager
from spanmem.memory.pool import Pool

_CELLS = SENDERS + RECEIVERS


def cell_bytes_for(memory: Manager) -> int:
    return cell_size(memory.pools[Tier.HOST].budget, _CELLS)


class NetworkLane:
    """Host memory is sent and filled where it lies. The device and the disk are reached through a
    cell for each transfer, which counts against the host budget. ``cell_bytes`` is alike on all
    ranks.
    """

    def __init__(self, memory: Manager, transport: Transport, cell_bytes: int) -> None:
        self.name = transport.name
        self._memory, self._transport = memory, transport
        self._cell_bytes = min(cell_bytes, transport.most_piece_bytes)
        self._idle = deque(memory.allocate(Tier.HOST, self._cell_bytes) for _ in range(_CELLS))

    def reaches(self, peer: int) -> bool:
        return True

    def carries(self, source: Source, goal: Tier | None) -> bool:
        return True

    def send(self, talk: Conversation, source: Source, goal: Tier | None) -> bool:
        direct = source.tier is goal is Tier.HOST
        step = self._transport.most_piece_bytes if direct else self._cell_bytes
        talk.say(step)
        if isinstance(source.copy, Block) and source.copy.ready:
            source.copy.ready.synchronize()
        with self._cell() as cell:
            self._transport.write(talk, self._outgoing(source, step, cell))
        return True

    def receive(self, talk: Conversation, target: Block | Extent, goal: Tier | None) -> bool:
        step = talk.hear()
        with self._cell() as cell:
            self._transport.read(talk, self._incoming(target, goal, step, cell))
        return True

    def close(self) -> None:
        self._idle.clear()

    @contextmanager
    def _cell(self) -> Iterator[Block]:
        cell = self._idle.pop()
        try:
            yield cell
        finally:
            self._idle.append(cell)

    def _outgoing(self, source: Source, step: int, cell: Block) -> Iterator[memoryview]:
        copy = source.copy
        for offset in range(0, copy.nbytes, step):
            length = min(step, copy.nbytes - offset)
            if isinstance(copy, Extent):
                copy.read(offset, _view(cell, 0, length))
            elif source.tier is Tier.DEVICE:
                self._cross_bus(cell, copy.address + offset, length, upwards=False)
            else:
                yield _view(copy, offset, length)
                continue
            yield _view(cell, 0, length)

    def _incoming(
        self, target: Block | Extent, goal: Tier | None, step: int, cell: Block
    ) -> Iterator[memoryview]:
        """Each piece is put in its place when the next is asked for."""
        if (gpu := self._memory.gpu) and goal is Tier.DEVICE:
            gpu.up.wait_event(gpu.record(gpu.home))
        for offset in range(0, target.nbytes, step):
            length = min(step, target.nbytes - offset)
            if isinstance(target, Extent):
                yield _view(cell, 0, length)
                target.append(_view(cell, 0, length))
            elif goal is Tier.DEVICE:
                yield _view(cell, 0, length)
                self._cross_bus(cell, target.address + offset, length, upwards=True)
            else:
                yield _view(target, offset, length)

    def _cross_bus(self, cell: Block, address: int, nbytes: int, *, upwards: bool) -> None:
        gpu, host = self._memory.gpu, self._memory.pools[Tier.HOST]
        assert gpu is not None and isinstance(host, Pool)
        stream = gpu.up if upwards else gpu.down
        target, source = (address, cell.address) if upwards else (cell.address, address)
        for offset, length in host.spans(cell.address, nbytes):
            gpu.copy(target + offset, source + offset, length, stream)
        gpu.record(stream).synchronize()


def _view(block: Block, offset: int, nbytes: int) -> memoryview:
    """It keeps the block alive, for a transport that cannot take back what it has begun."""
    return memoryview(arrays.view(block.address + offset, nbytes, block))
