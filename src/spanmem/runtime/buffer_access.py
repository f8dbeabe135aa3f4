"""Moves bytes between buffers and the arrays that other code sees."""

from collections.abc import Iterator

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.memory.pools.disk import Extent
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work


def copy_in(runtime: Runtime, data: Array) -> Buffer:
    """Return a buffer with a copy of some bytes, in the tier nearest to where they lie."""
    return runtime.memory.retry_on_oom(lambda: _copy_in(runtime, data))


def _copy_in(runtime: Runtime, data: Array) -> Buffer:
    with Work(runtime) as work:
        if arrays.on_device(data) and work.gpu:
            block = work.allocate(data.nbytes)
            work.gpu.copy(block.address, arrays.address_of(data), data.nbytes, work.stream)
            runtime.memory.pools[Tier.DEVICE].keep_until_done(
                data, work.gpu.shared_handle(work.stream)
            )
            return work.make_spillable(block)
        block = runtime.memory.allocate(Tier.HOST, data.nbytes)
        arrays.view(block.address, block.nbytes)[:] = data.get() if arrays.on_device(data) else data
        return runtime.memory.make_spillable(Tier.HOST, block)


def _keep_pinned_for_streams(runtime: Runtime, pin: Pin[MemoryBlock]) -> list[MemoryBlock]:
    """Keep a pin until the result is dropped and the borrower's streams have caught up."""
    gpu, pool = runtime.gpu, runtime.memory.pools[Tier.DEVICE]
    assert gpu is not None
    streams = [stream for stream in (gpu.current_stream(), gpu.torch_stream()) if stream]
    if pin.copy.ready:
        for stream in streams:
            stream.wait_event(pin.copy.ready)
    return [pool.keep_until_done(pin, gpu.shared_handle(stream)) for stream in streams]


def borrow_view(runtime: Runtime, buffer: Buffer) -> Array:
    """Return a buffer's bytes in the compute tier, ordered on the current stream, with no copy.

    The buffer is pinned, and so counts against the budget, until the array is collected.
    """
    pin = runtime.memory.retry_on_oom(
        lambda: runtime.memory.pin(buffer, runtime.memory.compute_tier)
    )
    owner = _keep_pinned_for_streams(runtime, pin) if runtime.gpu else pin
    return arrays.view(pin.copy.address, buffer.nbytes, owner, runtime.gpu)


def borrow_host_view(runtime: Runtime, buffer: Buffer) -> Array:
    """`borrow_view` for the host tier, once the bytes are there. CUDA may refuse to copy it."""
    pin = runtime.memory.retry_on_oom(lambda: runtime.memory.pin(buffer, Tier.HOST))
    if pin.copy.ready:
        pin.copy.ready.synchronize()
    return arrays.view(pin.copy.address, buffer.nbytes, pin)


def host_pieces(runtime: Runtime, buffer: Buffer, piece_bytes: int) -> Iterator[Array]:
    """Yield a buffer's bytes in order, as NumPy arrays that are each valid until the next.

    From a GPU they pass through ``piece_bytes`` of pinned memory, however large the buffer is.
    """
    starts = range(0, buffer.nbytes, piece_bytes)
    if runtime.gpu is None:
        whole = borrow_host_view(runtime, buffer)
        yield from (whole[start : start + piece_bytes] for start in starts)
        return
    memory = runtime.memory
    block = memory.retry_on_oom(lambda: memory.allocate(Tier.HOST, min(piece_bytes, buffer.nbytes)))
    staging = arrays.view(block.address, block.nbytes, block)
    for start in starts:
        piece = staging[: buffer.nbytes - start]
        pin = memory.pin_in_place(buffer)
        # One copy cannot cross from one pinned slab into the next.
        for offset, length in memory.host_pool.spans(block.address, len(piece)):
            read_into(runtime, pin, start + offset, piece[offset : offset + length])
        pin.release()
        yield piece


def to_host_array(runtime: Runtime, buffer: Buffer, *, lending: bool = True) -> Array:
    """Return a buffer as a NumPy array that the caller may keep for ever.

    With ``lending``, on a CPU, this is a view while half of the budget is untouched, so results
    that pile up can never take more than that half. Otherwise it is a copy, outside the budget.
    """
    return runtime.memory.retry_on_oom(lambda: _to_host_array(runtime, buffer, lending))


def _to_host_array(runtime: Runtime, buffer: Buffer, lending: bool) -> Array:
    host = runtime.memory.pools[Tier.HOST]
    with runtime.memory.operations:
        pin = runtime.memory.pin(buffer, Tier.HOST)
        block = pin.copy
        if block.record.owner is not None:
            data = arrays.view(block.address, block.nbytes, block.record.owner)
        elif lending and not runtime.gpu and host.used_bytes <= host.budget // 2:
            return arrays.view(block.address, block.nbytes, pin)
        else:
            import pyarrow as pa  # its pool reuses memory, where NumPy would fault fresh pages in

            data = np.frombuffer(pa.allocate_buffer(block.nbytes), np.uint8)
            read_into(runtime, pin, 0, data)
        del block
        pin.release()
        return data


def read_into(
    runtime: Runtime, pin: Pin[MemoryBlock] | Pin[MemoryBlock | Extent], offset: int, target: Array
) -> None:
    """Fill a NumPy array from a pinned copy in any tier. This blocks until that is done."""
    source = pin.copy
    if isinstance(source, Extent):
        source.read(offset, target.data)
        return
    if source.ready:
        source.ready.synchronize()
    if runtime.gpu and pin.tier is Tier.DEVICE:
        gpu = runtime.gpu
        gpu.copy(arrays.address_of(target), source.address + offset, target.nbytes, gpu.d2h_stream)
        gpu.d2h_stream.synchronize()
    else:
        target[:] = arrays.view(source.address + offset, target.nbytes)
