"""The lane through the transport itself, for payloads in any tier, between any ranks."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from spanmem.comm.lanes.protocol import (
    MAX_RECEIVES,
    MAX_SENDS,
    PinnedSource,
    staging_buffer_bytes,
)
from spanmem.comm.transports.protocol import TransferChannel, Transport
from spanmem.device import arrays
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime

_STAGING_BUFFERS = MAX_SENDS + MAX_RECEIVES


def max_staging_bytes(runtime: Runtime) -> int:
    """Return the largest staging buffer that this rank's host budget allows a `NetworkLane`."""
    return staging_buffer_bytes(runtime.memory.pools[Tier.HOST].budget, _STAGING_BUFFERS)


class NetworkLane:
    """Sends a buffer over the transport, in pieces.

    Host memory is sent and filled where it lies. The device and the disk are reached through a
    staging buffer for each transfer, which counts against the host budget. ``staging_bytes`` must
    be the same on all ranks.
    """

    def __init__(self, runtime: Runtime, transport: Transport, staging_bytes: int) -> None:
        self.name = transport.name
        self._runtime = runtime
        self._transport = transport
        self._staging_bytes = min(staging_bytes, transport.max_piece_bytes)
        self._free_staging = deque(
            runtime.memory.allocate(Tier.HOST, self._staging_bytes) for _ in range(_STAGING_BUFFERS)
        )

    def reaches(self, peer: int) -> bool:
        return True

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        return True

    def send(
        self, channel: TransferChannel, source: PinnedSource, target_tier: Tier | None
    ) -> bool:
        is_host_to_host = source.tier is target_tier is Tier.HOST
        piece_bytes = self._transport.max_piece_bytes if is_host_to_host else self._staging_bytes
        channel.send(piece_bytes)
        if isinstance(source.copy, MemoryBlock) and source.copy.ready:
            source.copy.ready.synchronize()
        with self._staging_buffer() as staging:
            self._transport.write(channel, self._pieces_to_send(source, piece_bytes, staging))
        return True

    def receive(
        self, channel: TransferChannel, target: MemoryBlock | Extent, target_tier: Tier | None
    ) -> bool:
        piece_bytes = channel.receive()
        with self._staging_buffer() as staging:
            pieces = self._pieces_to_fill(target, target_tier, piece_bytes, staging)
            self._transport.read(channel, pieces)
        return True

    def close(self) -> None:
        self._free_staging.clear()

    @contextmanager
    def _staging_buffer(self) -> Iterator[MemoryBlock]:
        staging = self._free_staging.pop()
        try:
            yield staging
        finally:
            self._free_staging.append(staging)

    def _pieces_to_send(
        self, source: PinnedSource, piece_bytes: int, staging: MemoryBlock
    ) -> Iterator[memoryview]:
        data = source.copy
        for offset in range(0, data.nbytes, piece_bytes):
            length = min(piece_bytes, data.nbytes - offset)
            if isinstance(data, Extent):
                data.read(offset, _view(staging, 0, length))
                yield _view(staging, 0, length)
            elif source.tier is Tier.DEVICE:
                self._copy_over_bus(staging, data.address + offset, length, to_device=False)
                yield _view(staging, 0, length)
            else:
                yield _view(data, offset, length)

    def _pieces_to_fill(
        self,
        target: MemoryBlock | Extent,
        target_tier: Tier | None,
        piece_bytes: int,
        staging: MemoryBlock,
    ) -> Iterator[memoryview]:
        """Yield memory for each piece. A staged one goes to the target when the next is wanted."""
        gpu = self._runtime.gpu
        if gpu and target_tier is Tier.DEVICE:  # the target's last user may still be at work
            gpu.h2d_stream.wait_event(gpu.record(gpu.default_stream))
        for offset in range(0, target.nbytes, piece_bytes):
            length = min(piece_bytes, target.nbytes - offset)
            if isinstance(target, Extent):
                yield _view(staging, 0, length)
                target.append(_view(staging, 0, length))
            elif target_tier is Tier.DEVICE:
                yield _view(staging, 0, length)
                self._copy_over_bus(staging, target.address + offset, length, to_device=True)
            else:
                yield _view(target, offset, length)

    def _copy_over_bus(
        self, staging: MemoryBlock, device_address: int, nbytes: int, *, to_device: bool
    ) -> None:
        """Copy between a staging buffer and device memory, and wait for the copy."""
        gpu = self._runtime.gpu
        host_pool = self._runtime.memory.pools[Tier.HOST]
        assert gpu is not None and isinstance(host_pool, SlabPool)
        if to_device:
            stream, source, target = gpu.h2d_stream, staging.address, device_address
        else:
            stream, source, target = gpu.d2h_stream, device_address, staging.address
        for offset, length in host_pool.spans(staging.address, nbytes):
            gpu.copy(target + offset, source + offset, length, stream)
        gpu.record(stream).synchronize()


def _view(block: MemoryBlock, offset: int, nbytes: int) -> memoryview:
    """Return a view that keeps its block alive, since MPI cannot take back what it has begun."""
    return memoryview(arrays.view(block.address + offset, nbytes, block))
