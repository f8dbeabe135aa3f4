"""Checks what a store is to be, and that all ranks ask for the same."""

import numbers
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.comm import hosts
from spanmem.config import format_size, whole_number
from spanmem.context import Context
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels.dtypes import RowType, as_dtype
from spanmem.store.placement.sharded import MAPPED_LAYOUTS, ShardingSpec, check_layout_and_location

_MOST_ROW_BYTES, _MOST_BYTES = 1 << 30, 1 << 60


def row_form(dtype: Any, rows: int, shape: Sequence[int]) -> RowType:
    form = RowType(as_dtype(dtype), tuple(shape))
    if form.nbytes > _MOST_ROW_BYTES:
        raise ValueError(f"a row may have 1 GiB, not {format_size(form.nbytes)}; use more rows")
    if rows * max(form.nbytes, 64) > _MOST_BYTES:
        raise ValueError(f"{rows:,} rows of {form.nbytes:,} bytes are more than can be addressed")
    return form


def for_a_tensor(
    ctx: Context, shape: Any, dtype: Any, layout: str, location: str, cache: Any, partition: Any
) -> tuple[RowType, ShardingSpec, Cache | None]:
    """All ranks call this together, and if one raises then all do."""

    def read() -> tuple[RowType, list[int], Cache | None]:
        check_layout_and_location(ctx.runtime, layout, location)
        rows, *rest = _shape(shape)
        policy = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        return row_form(dtype, rows, rest), _bounds(rows, partition, ctx.size), policy

    def gist(found: tuple[RowType, list[int], Cache | None]) -> str:
        form, bounds, policy = found
        return (
            f"a {layout} tensor of {(bounds[-1], *form.shape)} {form.dtype} at {location}, "
            f"cut at {bounds[1:-1]}, with {policy or 'no cache'}"
        )

    form, bounds, policy = check_consistent(ctx, read, gist)
    homes = all_gather(hosts.host_id(), ctx)
    if layout in MAPPED_LAYOUTS and len(set(homes)) > 1:
        raise ValueError(
            f"a {layout} tensor needs all ranks on one host, and these are on {len(set(homes))}; "
            "choose layout='auto', or make it in a context from ctx.split"
        )
    return form, ShardingSpec(bounds, homes, layout, location), policy


def _shape(shape: Any) -> list[int]:
    sizes = [shape] if isinstance(shape, numbers.Integral) else shape
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or not sizes:
        raise TypeError(f"a shape is the number of rows and then a row's sizes, not {shape!r}")
    return [whole_number("a size in the shape", size, 0, 1 << 56) for size in sizes]


def _bounds(rows: int, partition: Any, ranks: int) -> list[int]:
    if partition is None:
        return [min(rank * -(-rows // ranks), rows) for rank in range(ranks + 1)]
    counts = [whole_number("a count in the partition", count, 0) for count in partition]
    if len(counts) != ranks or sum(counts) != rows:
        raise ValueError(
            f"the partition needs {ranks} counts, one a rank, that add up to {rows:,} rows; "
            f"it has {len(counts)} that add up to {sum(counts):,}"
        )
    return [0, *accumulate(counts)]
