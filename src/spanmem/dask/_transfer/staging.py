"""Where partitions wait on a rank, on their way between Dask and a dataset.

The functions that take a context are jobs. A Dask task in the rank's process reaches the same
depot without one.
"""

import weakref
from dataclasses import dataclass, field

import pyarrow as pa

import spanmem
from spanmem.context import Context
from spanmem.dask._transfer.arrow import cast_exactly, loses_nulls
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.disk import Extent
from spanmem.table.table import Table

_PARTITION_BYTES = 128 << 20


@dataclass(eq=False)
class _StagingArea:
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
    """What a rank has of a dataset."""

    schema: pa.Schema
    rows: list[int]
    """The length of each of its partitions."""
    with_nulls: frozenset[str]


# The rank's state owns a depot, which so goes with a session that ends.
_depots: weakref.WeakValueDictionary[tuple[str, int], _StagingArea] = weakref.WeakValueDictionary()


def open_depot(ctx: Context, token: str) -> None:
    ctx.state[token] = _depots[token, ctx.rank] = _StagingArea(ctx)


def close_depot(ctx: Context, token: str) -> None:
    ctx.state.pop(token, None)


def ranks_here(token: str, size: int) -> list[int]:
    return [rank for rank in range(size) if (token, rank) in _depots]


def put(place: StagedPartition, table: pa.Table) -> tuple[pa.Schema, int]:
    """Gives its schema and its rows. Doing it again does no harm."""
    depot, number = _find(place.token, place.rank), place.number
    try:
        depot.partitions[number] = [Table.from_arrow(table, depot.ctx)] if len(table) else []
    except OutOfMemory:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        extent = depot.ctx.runtime.memory.disk.allocate(len(data := sink.getvalue()))
        extent.append(memoryview(data).cast("B"))
        depot.partitions[number], depot.overflow[number] = [], extent
    return table.schema, len(table)


def get(place: StagedPartition) -> pa.Table:
    tables = _find(place.token, place.rank).partitions[place.number]
    return pa.concat_tables(table.to_arrow() for table in tables)


def put_on(ctx: Context, place: StagedPartition, table: pa.Table) -> object:
    return put(place, table) if ctx.rank == place.rank else None


def take_from(ctx: Context, place: StagedPartition) -> pa.Table | None:
    if ctx.rank != place.rank:
        return None
    table = get(place)
    del _find(place.token, place.rank).partitions[place.number]
    return table


def make_dataset(ctx: Context, token: str, schema: pa.Schema, name: str) -> None:
    depot, tables = _find(token, ctx.rank), []
    for number in sorted(depot.partitions):
        own = depot.partitions.pop(number)
        if extent := depot.overflow.pop(number, None):
            extent.read(0, memoryview(data := pa.allocate_buffer(extent.nbytes)).cast("B"))
            own = [Table.from_arrow(pa.ipc.open_stream(data), ctx)]
        for table in own:
            if table.schema != schema:
                table = Table.from_arrow(cast_exactly(table.to_arrow(), schema), ctx)
            tables.append(table)
    ctx.state[name] = spanmem.from_arrow(tables or schema.empty_table(), ctx, replicated=False)


def rename(ctx: Context, token: str, name: str) -> None:
    ctx.state[name] = ctx.state.pop(token)


def stock_dataset(ctx: Context, token: str, name: str) -> StagedDataset:
    """Run a dataset's plan, and keep its rows as partitions."""
    if name not in ctx.state:
        known = ", ".join(map(repr, ctx.state)) or "nothing"
        raise KeyError(f"no {name!r} in ctx.state; it has {known}")
    if not isinstance(dataset := ctx.state[name], spanmem.Dataset):
        raise TypeError(f"ctx.state[{name!r}] is a {type(dataset).__name__}, not a Dataset")
    open_depot(ctx, token)
    partitions, most = _find(token, ctx.rank).partitions, ctx.runtime.batch_bytes
    unseen = {column.name for column in dataset.schema if loses_nulls(column.type)}
    with_nulls, room = set[str](), 0
    for table in dataset.iter_batches():
        with_nulls |= {c for c in unseen - with_nulls if table[c].to_arrow().null_count}
        if table.num_rows:
            if table.nbytes > room or not partitions:
                partitions[len(partitions)], room = [], min(most, _PARTITION_BYTES)
            partitions[len(partitions) - 1].append(table)
            room -= table.nbytes
    rows = [sum(table.num_rows for table in tables) for tables in partitions.values()]
    return StagedDataset(dataset.schema, rows, frozenset(with_nulls))


def _find(token: str, rank: int) -> _StagingArea:
    if (depot := _depots.get((token, rank))) is None:
        raise RuntimeError(
            f"rank {rank}'s part in this transfer has ended, so a partition that a worker has "
            "lost cannot be made again; repeat the transfer"
        )
    return depot
