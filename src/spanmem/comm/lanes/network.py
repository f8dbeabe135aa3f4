"""The lane through the transport itself, for payloads in any tier, between any ranks."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from spanmem.comm.lanes.protocol import RECEIVERS, SENDERS, PinnedSource, TransferChannel, cell_size
from spanmem.comm.transports.protocol import Transport
from spanmem.device import arrays
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime

_CELLS = SENDERS + RECEIVERS


def cell_bytes_for(runtime: Runtime) -> int:
    return cell_size(runtime.memory.pools[Tier.HOST].budget, _CELLS)


class NetworkLane:
    """Host memory is sent and filled where it lies. The device and the disk are reached through a
    cell for each transfer, which counts against the host budget. ``cell_bytes`` is alike on all
    ranks.
    """

    def __init__(self, runtime: Runtime, transport: Transport, cell_bytes: int) -> None:
        self.name = transport.name
        self._runtime, self._transport = runtime, transport
        self._cell_bytes = min(cell_bytes, transport.most_piece_bytes)
        self._idle = deque(
            runtime.memory.allocate(Tier.HOST, self._cell_bytes) for _ in range(_CELLS)
        )

    def reaches(self, peer: int) -> bool:
        return True

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool:
        return True

    def send(self, talk: TransferChannel, source: PinnedSource, goal: Tier | None) -> bool:
        direct = source.tier is goal is Tier.HOST
        step = self._transport.most_piece_bytes if direct else self._cell_bytes
        talk.say(step)
        if isinstance(source.copy, Block) and source.copy.ready:
            source.copy.ready.synchronize()
        with self._cell() as cell:
            self._transport.write(talk, self._outgoing(source, step, cell))
        return True

    def receive(self, talk: TransferChannel, target: Block | Extent, goal: Tier | None) -> bool:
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

    def _outgoing(self, source: PinnedSource, step: int, cell: Block) -> Iterator[memoryview]:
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
        if (gpu := self._runtime.gpu) and goal is Tier.DEVICE:
            gpu.h2d_stream.wait_event(gpu.record(gpu.default_stream))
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
        gpu, host = self._runtime.gpu, self._runtime.memory.pools[Tier.HOST]
        assert gpu is not None and isinstance(host, SlabPool)
        stream = gpu.h2d_stream if upwards else gpu.d2h_stream
        target, source = (address, cell.address) if upwards else (cell.address, address)
        for offset, length in host.spans(cell.address, nbytes):
            gpu.copy(target + offset, source + offset, length, stream)
        gpu.record(stream).synchronize()


def _view(block: Block, offset: int, nbytes: int) -> memoryview:
    """It keeps the block alive, for a transport that cannot take back what it has begun."""
    return memoryview(arrays.view(block.address + offset, nbytes, block))
