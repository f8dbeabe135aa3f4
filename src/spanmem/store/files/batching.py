"""Moves a store's rows in pieces that the budget has room for."""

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
from spanmem.store.files.types import FileBackedStore, FileBackedTensor, HostRows

_Item = TypeVar("_Item")
_MOST_BYTES = 32 << 20
_LEAST_BYTES = 64 << 10


def row_bytes(tensor: FileBackedTensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.numpy_dtype.itemsize


def can_reserve(ctx: Context, tier: Tier, nbytes: int) -> bool:
    runtime = ctx.runtime
    runtime.memory.collect()
    pool = runtime.memory.pools[tier]
    # A reservation that fails is slow, since it spills everything and collects garbage first.
    if nbytes > pool.budget - pool.charged_bytes + runtime.memory.spillable_bytes(tier):
        return False
    try:
        ctx.memory.reserve(nbytes, tier.value).close()
    except OutOfMemory:
        return False
    return True


def host_batch_bytes(ctx: Context) -> int:
    """Beside the stores, the host has room for several such pieces."""
    nbytes = min(ctx.runtime.batch_bytes // 2, _MOST_BYTES)
    while nbytes >= 2 * _LEAST_BYTES and not can_reserve(ctx, Tier.HOST, 6 * nbytes):
        nbytes //= 2
    return nbytes


@contextlib.contextmanager
def reserve_batch(ctx: Context, bytes_a_row: int, copies: int = 1) -> Iterator[int]:
    """Gives the rows of a piece, at least one, and reserves for so many ``copies`` of it."""
    rows = max(host_batch_bytes(ctx) // max(bytes_a_row, 1), 1)
    with contextlib.closing(ctx.memory.reserve(copies * rows * bytes_a_row, "host")):
        yield rows


def for_each_local_batch(tensor: FileBackedTensor, take: Callable[[HostRows], object]) -> None:
    """Hands over this rank's rows in order."""
    with reserve_batch(tensor.ctx, row_bytes(tensor)) as step:
        for start, stop in split_rows(tensor.local_range, step):
            take(tensor.read_local(start, stop))


@contextlib.contextmanager
def collective_write(*stores: FileBackedStore) -> Iterator[None]:
    """All ranks enter together, and on leaving see each other's writes."""
    for store in stores:
        store._settle()
    yield
    for store in stores:
        store._settle()


def in_rounds(
    ctx: Context, items: Generator[_Item], nothing: _Item, take: Callable[[_Item], object]
) -> None:
    """All ranks call ``take`` equally often, with ``nothing`` once their own items have run out.

    An error in making an item is raised on all.
    """
    with contextlib.closing(items):
        while True:
            item = on_all_ranks(ctx, lambda: next(items, None))
            if not any(all_gather(item is not None, ctx)):
                return
            take(nothing if item is None else item)
            del item
