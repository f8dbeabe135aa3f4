"""The bytes of a result's parts, read from whatever tier they lie in. None goes up to the GPU."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from spanmem.cluster.worker.results.array_layout import ArrayLayout
from spanmem.cluster.worker.results.pickling import ResultPart
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.errors import OutOfMemory
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime


def shares_used(parts: Sequence[ResultPart]) -> dict[Buffer, float]:
    """How much of each buffer the parts use between them."""
    used: Counter[Buffer] = Counter()
    for part in parts:
        used[part.buffer] += part.nbytes
    return {
        buffer: nbytes / buffer.nbytes if buffer.nbytes else 1 for buffer, nbytes in used.items()
    }


def whole(runtime: Runtime, buffer: Buffer, from_device: bool = False) -> Array:
    """A buffer's bytes, on the host unless they lie on the device and ``from_device`` is set."""
    if Tier.DEVICE in buffer.blocks and not from_device:
        # Pinned memory is many times faster, and the copy then serves as the buffer's spill.
        with contextlib.suppress(OutOfMemory, OSError):
            runtime.memory.pin(buffer, Tier.HOST).release()
    return _read(runtime, buffer, 0, buffer.nbytes, from_device)


def excerpt(
    runtime: Runtime, part: ResultPart, from_device: bool = False
) -> tuple[Array, int, ArrayLayout]:
    """Only one array's bytes, with its offset and its layout in those."""
    assert part.layout is not None
    low, high = part.layout.bounds()
    dense = high - low <= part.nbytes
    span = _read(runtime, part.buffer, part.offset + low, high - low, from_device and dense)
    if dense:
        return span, -low, part.layout
    data, layout = part.layout.gather(span)
    return data, 0, layout


def _read(runtime: Runtime, buffer: Buffer, offset: int, nbytes: int, from_device: bool) -> Array:
    """A view that holds the buffer where there can be one, and else a copy."""
    hold = runtime.memory.pin_in_place(buffer)
    if hold.tier is Tier.DEVICE and not from_device and (lower := buffer.blocks.get(Tier.HOST)):
        hold = runtime.memory.pin_block(buffer, Tier.HOST, lower, rewritten=False) or hold  # type: ignore[assignment]
    if isinstance(hold.copy, Block) and (hold.tier is Tier.HOST or from_device):
        if hold.copy.ready:
            hold.copy.ready.synchronize()
        gpu = runtime.gpu if hold.tier is Tier.DEVICE else None
        return arrays.view(hold.copy.address + offset, nbytes, hold, gpu)
    data = np.empty(nbytes, np.uint8)
    buffer_access.read_into(runtime, hold, offset, data)
    return data
