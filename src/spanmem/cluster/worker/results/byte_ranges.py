"""Reads the bytes of a result's parts from whatever tier they lie in, never moving them up."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from spanmem.cluster.worker.results.array_layout import ArrayLayout
from spanmem.cluster.worker.results.pickling import ResultPart
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.errors import OutOfMemory
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime


def used_fractions(parts: Sequence[ResultPart]) -> dict[Buffer, float]:
    """Return what fraction of each buffer the parts use between them."""
    used: Counter[Buffer] = Counter()
    for part in parts:
        used[part.buffer] += part.nbytes
    return {
        buffer: nbytes / buffer.nbytes if buffer.nbytes else 1 for buffer, nbytes in used.items()
    }


def read_buffer(runtime: Runtime, buffer: Buffer, from_device: bool = False) -> Array:
    """Return all a buffer's bytes. They are on the host, unless ``from_device`` allows the GPU."""
    if Tier.DEVICE in buffer.blocks and not from_device:
        # Pinned memory is many times faster, and the copy then serves as the buffer's spill.
        with contextlib.suppress(OutOfMemory, OSError):
            runtime.memory.pin(buffer, Tier.HOST).release()
    return _read(runtime, buffer, 0, buffer.nbytes, from_device)


def read_array(
    runtime: Runtime, part: ResultPart, from_device: bool = False
) -> tuple[Array, int, ArrayLayout]:
    """Return only one array's bytes, with the offset of its first element and its layout there."""
    assert part.layout is not None
    low, high = part.layout.bounds()
    dense = high - low <= part.nbytes
    span = _read(runtime, part.buffer, part.offset + low, high - low, from_device and dense)
    if dense:
        return span, -low, part.layout
    data, layout = part.layout.gather(span)
    return data, 0, layout


def _read(runtime: Runtime, buffer: Buffer, offset: int, nbytes: int, from_device: bool) -> Array:
    """Return a view that keeps the buffer pinned or, where there can be none, a host copy."""
    pin = runtime.memory.pin_in_place(buffer)
    if pin.tier is Tier.DEVICE and not from_device:
        host_copy = buffer.blocks.get(Tier.HOST)
        if host_copy:
            host_pin = runtime.memory.pin_block(buffer, Tier.HOST, host_copy, rewritten=False)
            pin = host_pin or pin  # type: ignore[assignment]
    if isinstance(pin.copy, MemoryBlock) and (pin.tier is Tier.HOST or from_device):
        if pin.copy.ready:
            pin.copy.ready.synchronize()
        gpu = runtime.gpu if pin.tier is Tier.DEVICE else None
        return arrays.view(pin.copy.address + offset, nbytes, pin, gpu)
    data = np.empty(nbytes, np.uint8)
    buffer_access.read_into(runtime, pin, offset, data)
    return data
