"""Checks the arguments of a store's constructor, and that all ranks gave the same."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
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

_MAX_ROW_BYTES = 1 << 30
_MAX_STORE_BYTES = 1 << 60


@dataclass(frozen=True)
class TensorSpec:
    """The checked arguments of a `DistTensor`."""

    row_type: RowType
    sharding: ShardingSpec
    cache: Cache | None


def checked_row_type(dtype: Any, rows: int, shape: Sequence[int]) -> RowType:
    """Return the type of a row, or raise if so many such rows are too large for a store."""
    row_type = RowType(as_dtype(dtype), tuple(shape))
    nbytes = row_type.nbytes
    if nbytes > _MAX_ROW_BYTES:
        raise ValueError(f"a row may have 1 GiB, not {format_size(nbytes)}; use more rows")
    if rows * max(nbytes, 64) > _MAX_STORE_BYTES:
        raise ValueError(f"{rows:,} rows of {nbytes:,} bytes are more than can be addressed")
    return row_type


def checked_tensor_spec(
    ctx: Context, shape: Any, dtype: Any, layout: str, location: str, cache: Any, partition: Any
) -> TensorSpec:
    """Check a tensor's arguments. All ranks call this together, and if one raises then all do."""

    def check() -> tuple[RowType, list[int], Cache | None]:
        check_layout_and_location(ctx.runtime, layout, location)
        rows, *row_shape = _checked_shape(shape)
        policy = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        row_type = checked_row_type(dtype, rows, row_shape)
        return row_type, _shard_bounds(rows, partition, ctx.size), policy

    def describe(checked: tuple[RowType, list[int], Cache | None]) -> str:
        row_type, bounds, policy = checked
        return (
            f"a {layout} tensor of {(bounds[-1], *row_type.shape)} {row_type.dtype} at {location}, "
            f"cut at {bounds[1:-1]}, with {policy or 'no cache'}"
        )

    row_type, bounds, policy = check_consistent(ctx, check, describe)
    host_ids = all_gather(hosts.host_id(), ctx)
    sharding = ShardingSpec(bounds=bounds, hosts=host_ids, layout=layout, location=location)
    if layout in MAPPED_LAYOUTS and sharding.host_count > 1:
        raise ValueError(
            f"a {layout} tensor needs all ranks on one host, and these are on "
            f"{sharding.host_count}; choose layout='auto', or make it in a context from ctx.split"
        )
    return TensorSpec(row_type=row_type, sharding=sharding, cache=policy)


def _checked_shape(shape: Any) -> list[int]:
    sizes = [shape] if isinstance(shape, numbers.Integral) else shape
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or not sizes:
        raise TypeError(f"a shape is the number of rows and then a row's sizes, not {shape!r}")
    return [whole_number("a size in the shape", size, 0, 1 << 56) for size in sizes]


def _shard_bounds(rows: int, partition: Any, ranks: int) -> list[int]:
    """Return each rank's first row, and then the number of rows."""
    if partition is None:
        rows_per_rank = -(-rows // ranks)
        return [min(rank * rows_per_rank, rows) for rank in range(ranks + 1)]
    counts = [whole_number("a count in the partition", count, 0) for count in partition]
    if len(counts) != ranks or sum(counts) != rows:
        raise ValueError(
            f"the partition needs {ranks} counts, one a rank, that add up to {rows:,} rows; "
            f"it has {len(counts)} that add up to {sum(counts):,}"
        )
    return [0, *accumulate(counts)]
