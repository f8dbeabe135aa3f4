"""Moves a store's rows through the host in batches that the budget has room for."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from spanmem.store.files.types import FileBackedTensor, HostRows

_Batch = TypeVar("_Batch")
_MAX_BATCH_BYTES = 32 << 20
_MIN_BATCH_BYTES = 64 << 10
_BATCHES_THAT_MUST_FIT = 6


def row_bytes(tensor: FileBackedTensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.numpy_dtype.itemsize


def can_reserve(ctx: Context, tier: Tier, nbytes: int) -> bool:
    """Return whether a reservation would succeed now. Finding out may spill other data."""
    memory = ctx.runtime.memory
    memory.collect()
    pool = memory.pools[tier]
    # A reservation that fails is slow, since it spills everything and collects garbage first.
    if nbytes > pool.budget - pool.charged_bytes + memory.spillable_bytes(tier):
        return False
    try:
        ctx.memory.reserve(nbytes, tier.value).close()
    except OutOfMemory:
        return False
    return True


def host_batch_bytes(ctx: Context) -> int:
    """Return a size of batch of which the host has room for several, beside the stores."""
    nbytes = min(ctx.runtime.batch_bytes // 2, _MAX_BATCH_BYTES)
    while nbytes >= 2 * _MIN_BATCH_BYTES:
        if can_reserve(ctx, Tier.HOST, _BATCHES_THAT_MUST_FIT * nbytes):
            break
        nbytes //= 2
    return nbytes


@contextlib.contextmanager
def reserve_batch(ctx: Context, bytes_per_row: int, copies: int = 1) -> Iterator[int]:
    """Reserve host memory for some ``copies`` of a batch, and yield its rows: at least one."""
    rows = max(host_batch_bytes(ctx) // max(bytes_per_row, 1), 1)
    with contextlib.closing(ctx.memory.reserve(copies * rows * bytes_per_row, "host")):
        yield rows


def reserve_converted(ctx: Context, batch_bytes: int) -> contextlib.closing[Reservation]:
    """Reserve what NumPy needs to convert a batch to rows. CuPy's arrays lie in the budget."""
    nbytes = 0 if ctx.runtime.gpu else 2 * batch_bytes
    return contextlib.closing(ctx.memory.reserve(nbytes, "host"))


def for_each_local_batch(tensor: FileBackedTensor, consume: Callable[[HostRows], object]) -> None:
    """Call ``consume`` with host copies of this rank's rows, in order."""
    with reserve_batch(tensor.ctx, row_bytes(tensor)) as batch_rows:
        for start, stop in split_rows(tensor.local_range, batch_rows):
            consume(tensor.read_local(start, stop))


@contextlib.contextmanager
def collective_write(*tensors: FileBackedTensor) -> Iterator[None]:
    """Surround calls of ``write_local``. All ranks enter, and then see each other's writes."""
    for tensor in tensors:
        tensor.flush()
    yield
    for tensor in tensors:
        tensor.flush()


def in_lockstep(
    ctx: Context, batches: Generator[_Batch], empty: _Batch, consume: Callable[[_Batch], object]
) -> None:
    """Call ``consume`` equally often on all ranks, with ``empty`` once a rank's batches run out.

    An error in making a batch is raised on all ranks.
    """
    with contextlib.closing(batches):
        while True:
            batch = on_all_ranks(ctx, lambda: next(batches, None))
            if not any(all_gather(batch is not None, ctx)):
                return
            consume(empty if batch is None else batch)
            del batch  # before the next one is made
