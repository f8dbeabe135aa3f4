"""Holds partitions on a rank, on their way between Dask and a dataset.

Each transfer has a random token, and a staging area under it on every rank. The functions that take
a context are jobs for `Session.run`. A Dask task in the rank's process reaches the same staging
area without one.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

import spanmem
from spanmem.context import Context
from spanmem.dask._transfer.arrow import cast_exactly, loses_nulls
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.disk import Extent
from spanmem.table.table import Table

_MAX_PARTITION_BYTES = 128 << 20


@dataclass(eq=False)
class _StagingArea:
    """One rank's partitions in one transfer, by number."""

    ctx: Context
    partitions: dict[int, list[Table]] = field(default_factory=dict)
    overflow: dict[int, Extent] = field(default_factory=dict)
    """Partitions that came while tasks' inputs filled the budget, as IPC streams on the disk."""


@dataclass(frozen=True)
class StagedPartition:
    """Where a partition waits: in which transfer, on which rank, and under what number."""

    token: str
    rank: int
    number: int


@dataclass(frozen=True)
class StagedDataset:
    """Describes the partitions into which a rank has cut its part of a dataset."""

    schema: pa.Schema
    lengths: list[int]
    with_nulls: frozenset[str]
    """The columns that have a null, among those whose NumPy dtype could not hold one."""


class PartitionSummary(NamedTuple):
    """What the client learns of a partition that a rank has stored."""

    schema: pa.Schema
    rows: int


# The rank's ``ctx.state`` owns each staging area, so that it is freed when the session ends.
_areas = weakref.WeakValueDictionary[tuple[str, int], _StagingArea]()


def open_area(ctx: Context, token: str) -> None:
    area = _StagingArea(ctx)
    ctx.state[token] = area
    _areas[token, ctx.rank] = area


def close_area(ctx: Context, token: str) -> None:
    ctx.state.pop(token, None)


def ranks_in_this_process(token: str, size: int) -> list[int]:
    return [rank for rank in range(size) if (token, rank) in _areas]


def put(partition: StagedPartition, table: pa.Table) -> PartitionSummary:
    """Store a partition on a rank of this process. Doing so again does no harm."""
    area = _find_area(partition.token, partition.rank)
    try:
        tables = [Table.from_arrow(table, area.ctx)] if len(table) else []
    except OutOfMemory:
        tables = []
        area.overflow[partition.number] = _write_to_disk(area.ctx, table)
    area.partitions[partition.number] = tables
    return PartitionSummary(table.schema, len(table))


def get(partition: StagedPartition) -> pa.Table:
    """Return a partition of a rank of this process, which keeps it."""
    tables = _find_area(partition.token, partition.rank).partitions[partition.number]
    return pa.concat_tables(table.to_arrow() for table in tables)


def put_on_owner(
    ctx: Context, partition: StagedPartition, table: pa.Table
) -> PartitionSummary | None:
    """Store a partition if it is this rank's, and otherwise return None."""
    return put(partition, table) if ctx.rank == partition.rank else None


def take_from_owner(ctx: Context, partition: StagedPartition) -> pa.Table | None:
    """Remove and return a partition if it is this rank's, and otherwise return None."""
    if ctx.rank != partition.rank:
        return None
    table = get(partition)
    del _find_area(partition.token, partition.rank).partitions[partition.number]
    return table


def make_dataset(ctx: Context, token: str, schema: pa.Schema, name: str) -> None:
    """Move the staged partitions, in order and cast to ``schema``, into ``ctx.state[name]``."""
    area = _find_area(token, ctx.rank)
    tables = []
    for number in sorted(area.partitions):
        staged = area.partitions.pop(number)
        if extent := area.overflow.pop(number, None):
            staged = [_read_from_disk(ctx, extent)]
        for table in staged:
            if table.schema != schema:
                table = Table.from_arrow(cast_exactly(table.to_arrow(), schema), ctx)
            tables.append(table)
    ctx.state[name] = spanmem.from_arrow(tables or schema.empty_table(), ctx, replicated=False)


def rename_dataset(ctx: Context, old_name: str, new_name: str) -> None:
    ctx.state[new_name] = ctx.state.pop(old_name)


def stage_dataset(ctx: Context, token: str, name: str) -> StagedDataset:
    """Run the plan of the dataset at ``ctx.state[name]``, and stage its rows as partitions."""
    if name not in ctx.state:
        known = ", ".join(map(repr, ctx.state)) or "nothing"
        raise KeyError(f"no {name!r} in ctx.state; it has {known}")
    dataset = ctx.state[name]
    if not isinstance(dataset, spanmem.Dataset):
        raise TypeError(f"ctx.state[{name!r}] is a {type(dataset).__name__}, not a Dataset")

    open_area(ctx, token)
    partitions = _find_area(token, ctx.rank).partitions
    partition_bytes = min(ctx.runtime.batch_bytes, _MAX_PARTITION_BYTES)
    at_risk = {column.name for column in dataset.schema if loses_nulls(column.type)}
    with_nulls: set[str] = set()
    bytes_left = 0
    for table in dataset.iter_batches():
        for column in at_risk - with_nulls:
            if table[column].to_arrow().null_count:
                with_nulls.add(column)
        if not table.num_rows:
            continue
        if table.nbytes > bytes_left or not partitions:
            partitions[len(partitions)] = []
            bytes_left = partition_bytes
        partitions[len(partitions) - 1].append(table)
        bytes_left -= table.nbytes
    lengths = [sum(table.num_rows for table in tables) for tables in partitions.values()]
    return StagedDataset(dataset.schema, lengths, frozenset(with_nulls))


def _write_to_disk(ctx: Context, table: pa.Table) -> Extent:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    data = sink.getvalue()
    extent = ctx.runtime.memory.disk.allocate(len(data))
    extent.append(memoryview(data).cast("B"))
    return extent


def _read_from_disk(ctx: Context, extent: Extent) -> Table:
    data = pa.allocate_buffer(extent.nbytes)
    extent.read(0, memoryview(data).cast("B"))
    return Table.from_arrow(pa.ipc.open_stream(data), ctx)


def _find_area(token: str, rank: int) -> _StagingArea:
    area = _areas.get((token, rank))
    if area is None:
        raise RuntimeError(
            f"rank {rank}'s part in this transfer has ended, so a partition that a worker has "
            "lost cannot be made again; repeat the transfer"
        )
    return area
