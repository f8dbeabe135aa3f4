"""Moves a store's rows in pieces that the budget has room for."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from spanmem.collectives.cutting import spans
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.files.agreement import on_all_ranks
from spanmem.memory.buffer import Tier
from spanmem.store.files.seams import Rows, Store, Tensor

_Item = TypeVar("_Item")
_MOST_BYTES = 32 << 20
_LEAST_BYTES = 64 << 10


def row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor._dtype.itemsize


def can_reserve(ctx: Context, tier: Tier, nbytes: int) -> bool:
    memory = ctx._manager
    memory.collect()
    pool = memory.pools[tier]
    # A reservation that fails is slow, since it spills everything and collects garbage first.
    if nbytes > pool.budget - pool.charged + memory.spillable_bytes(tier):
        return False
    try:
        ctx.memory.reserve(nbytes, tier.value).close()
    except OutOfMemory:
        return False
    return True


def piece_bytes(ctx: Context) -> int:
    """Beside the stores, the host has room for several such pieces."""
    nbytes = min(ctx._manager.batch_bytes // 2, _MOST_BYTES)
    while nbytes >= 2 * _LEAST_BYTES and not can_reserve(ctx, Tier.HOST, 6 * nbytes):
        nbytes //= 2
    return nbytes


@contextlib.contextmanager
def room(ctx: Context, bytes_a_row: int, copies: int = 1) -> Iterator[int]:
    """Gives the rows of a piece, at least one, and reserves for so many ``copies`` of it."""
    rows = max(piece_bytes(ctx) // max(bytes_a_row, 1), 1)
    with contextlib.closing(ctx.memory.reserve(copies * rows * bytes_a_row, "host")):
        yield rows


def drain(tensor: Tensor, take: Callable[[Rows], object]) -> None:
    """Hands over this rank's rows in order."""
    with room(tensor._ctx, row_bytes(tensor)) as step:
        for start, stop in spans(tensor.local_range, step):
            take(tensor._export(start, stop))


@contextlib.contextmanager
def changing(*stores: Store) -> Iterator[None]:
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
