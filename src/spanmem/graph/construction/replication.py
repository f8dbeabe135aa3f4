"""Detects whether each rank was given its own share of a graph's edges, or a copy of all."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array

_FIRST_LOOK_EDGES = 1024
_CHUNK_EDGES = 1 << 16


def own_part(ctx: Context, columns: Sequence[Array], replicated: bool | None, where: str) -> slice:
    """Return which of the edges that this rank gave are its share. All ranks call this together.

    Equal edges on all ranks are refused, unless ``replicated`` says how to read them.
    """
    count = len(columns[0])
    if ctx.size == 1 or replicated is False:
        return slice(0, count)
    # Different shares nearly always differ at their start, which saves hashing all of them.
    first_look = [column[:_FIRST_LOOK_EDGES] for column in columns]
    equal = _are_equal(ctx, count, first_look) and _are_equal(ctx, count, columns)
    if replicated:
        if not equal:
            raise ValueError(
                f"replicated is True, but the ranks give different edges{where}; give every rank "
                "all of them, or leave replicated out"
            )
        return slice(count * ctx.rank // ctx.size, count * (ctx.rank + 1) // ctx.size)
    if equal and count:
        raise ValueError(
            f"all {ctx.size} ranks give the same edges{where}, {count:,} each; pass "
            "replicated=True if they are the whole graph, or replicated=False to have each edge "
            f"{ctx.size} times"
        )
    return slice(0, count)


def _are_equal(ctx: Context, count: int, columns: Sequence[Array]) -> bool:
    """Return whether all ranks have the same count and the same columns, by comparing hashes."""
    digest = on_all_ranks(ctx, lambda: _digest(columns))
    return len(set(all_gather((count, digest), ctx))) == 1


def _digest(columns: Sequence[Array]) -> bytes:
    hasher = xxh3_128()
    for column in columns:
        for start, stop in split_rows(range(len(column)), _CHUNK_EDGES):
            chunk = column[start:stop]
            on_host = chunk.get() if arrays.on_device(chunk) else chunk
            hasher.update(np.ascontiguousarray(on_host).view(np.uint8).data)
    return hasher.digest()
