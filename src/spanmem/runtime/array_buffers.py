"""Splits an array of any size into buffers that each fit a budget, and joins them again."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array, ArrayDescription
from spanmem.memory.block import BlockRecord, MemoryBlock
from spanmem.memory.buffer import Buffer, Tier, UnmanagedBuffer
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator


def split_into_buffers(runtime: Runtime, data: Array, *, snapshot: bool) -> list[Buffer]:
    """Return buffers over the caller's own bytes, or with ``snapshot`` over a copy.

    Only a copy counts against the budget, and can spill. Device memory from outside the pool is
    always copied, since other ranks could not map it.
    """
    tier = Tier.DEVICE if arrays.on_device(data) else Tier.HOST
    pool = runtime.memory.pools[tier]
    copied = snapshot or (tier is Tier.DEVICE and not pool.owns(arrays.address_of(data)))
    step = runtime.batch_bytes if data.nbytes > pool.budget // 4 else pool.budget
    parts = [data[start : start + step] for start in range(0, data.nbytes, step)]
    if copied:
        return [buffer_access.copy_in(runtime, part) for part in parts]
    gpu, ready = runtime.gpu, None
    if gpu and tier is Tier.DEVICE and not gpu.current_stream().done:
        ready = gpu.record(gpu.current_stream())
    return [UnmanagedBuffer(tier, _block_over(part, ready)) for part in parts]


def _block_over(data: Array, ready: Any) -> MemoryBlock:
    record = BlockRecord(arrays.address_of(data), 0, {}, owner=data)
    block = MemoryBlock(data.nbytes, record)
    block.ready = ready
    return block


def _can_be_kept(runtime: Runtime, buffers: Sequence[Buffer], tier: Tier) -> bool:
    """Return whether the caller may have the buffer itself. Such results get half a budget."""
    pool, block = runtime.memory.pools[tier], buffers[0].blocks.get(tier)
    ours = len(buffers) == 1 and block is not None and block.record.owner is None
    return (
        ours
        and tier is runtime.memory.compute_tier
        and pool.busy_bytes() + pool.charged_bytes <= pool.budget // 2
    )


def join_on_host(runtime: Runtime, buffers: Sequence[Buffer], copied: bool) -> Array:
    """Return the buffers' bytes as one NumPy array, which is the caller's."""
    if not copied and _can_be_kept(runtime, buffers, Tier.HOST):
        return buffer_access.borrow_view(runtime, buffers[0])
    whole, start = np.empty(sum(buffer.nbytes for buffer in buffers), np.uint8), 0
    for buffer in buffers:
        runtime.memory.operations.run(
            partial(_read_whole, runtime, buffer, whole[start:][: buffer.nbytes])
        )
        start += buffer.nbytes
    return whole


def _read_whole(runtime: Runtime, buffer: Buffer, target: Array) -> None:
    buffer_access.read_into(runtime, runtime.memory.pin_in_place(buffer), 0, target)


def join_on_device(
    runtime: Runtime, buffers: Sequence[Buffer], kind: ArrayDescription, copied: bool
) -> Any:
    """Return the buffers' bytes as one CuPy array or tensor, ordered on the current stream."""
    gpu = runtime.gpu
    assert gpu is not None
    if not copied and _can_be_kept(runtime, buffers, Tier.DEVICE):
        return kind.rebuild(buffer_access.borrow_view(runtime, buffers[0]))
    if kind.library == "torch":
        import torch

        whole = torch.empty(kind.shape, dtype=kind.dtype, device=f"cuda:{gpu.ordinal}")
    else:
        whole = gpu.cupy.empty(kind.shape, kind.dtype)
    target = arrays.address_of(arrays.flatten(whole)[0])
    for buffer in buffers:
        step = buffer.nbytes if Tier.DEVICE in buffer.blocks else runtime.batch_bytes
        for offset in range(0, buffer.nbytes, step):
            length = min(step, buffer.nbytes - offset)
            run_operator(runtime, partial(_copy_out, target + offset, (buffer, offset, length)))
        target += buffer.nbytes
    return whole


def _copy_out(target: int, source: tuple[Buffer, int, int], work: Work) -> None:
    (address,), across_the_bus = work.read_in_place([source])
    host, length = work.memory.pools[Tier.HOST], source[2]
    assert work.gpu is not None and isinstance(host, SlabPool)
    for offset, nbytes in host.spans(address, length) if across_the_bus else [(0, length)]:
        work.gpu.copy(target + offset, address + offset, nbytes, work.stream)
