"""What the readers of all formats share: choosing columns, even shares, and decoding ahead."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from spanmem.context import Context
from spanmem.io.scan.read_ahead import read_ahead
from spanmem.table.batch_data import BatchData
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import import_table
from spanmem.table.layout import PhysicalLayout
from spanmem.table.schemas import find_column
from spanmem.table.table import Table

_Unit = TypeVar("_Unit")
_LARGEST_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 96 << 20}
_LEAST_BATCH_BYTES = 32 << 10

Records = Callable[[], Iterable[pa.RecordBatch | BatchData]]


def select_columns(schema: pa.Schema, names: Sequence[str], where: str) -> pa.Schema:
    """Return the schema of the columns ``names``, or raise if they are not a valid choice."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError(f"no column of {where} is chosen; name at least one")
    fields = [schema[find_column(schema, name, where)] for name in names]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise ValueError(f"column {twice!r} of {where} is chosen twice; name it once")
    return pandas_index.restated(pa.schema(fields, schema.metadata))


def with_columns_of(schema: pa.Schema, constants: Mapping[str, pa.Array]) -> pa.Schema:
    added = [pa.field(name, values.type) for name, values in constants.items()]
    return pa.schema([*schema, *added], schema.metadata)


def with_constants(
    record: pa.RecordBatch, constants: Mapping[str, pa.Array], file: int, names: Sequence[str]
) -> pa.RecordBatch:
    """Return the columns ``names``, from the record or else from the file's folders."""
    for name in constants.keys() & set(names):
        record = record.append_column(name, pa.repeat(constants[name][file], len(record)))
    return record if record.schema.names == list(names) else record.select(names)


def share_of_rank(units: Sequence[_Unit], sizes: Sequence[float], ctx: Context) -> list[_Unit]:
    """Return this rank's run of ``units``, which has about an even part of their sizes."""
    weights = np.array(sizes, float) + 1
    owners = (weights.cumsum() - weights / 2) * ctx.size // weights.sum()
    owners = np.minimum(owners, ctx.size - 1)  # which rounding could pass
    return [unit for unit, owner in zip(units, owners, strict=True) if owner == ctx.rank]


def batch_bytes_within(ctx: Context, room: int) -> int:
    largest = _LARGEST_BATCH_BYTES["cuda" if ctx.runtime.gpu else "cpu"]
    return max(min(ctx.runtime.batch_bytes // 2, largest, room), _LEAST_BATCH_BYTES)


def refuse_partitions(by_partition: bool, name: str) -> None:
    if by_partition:
        raise ValueError(f"{name} has no known partitioning, so it cannot be read by partition")


def read_tables(
    ctx: Context,
    schema: pa.Schema,
    tasks: Iterable[tuple[int, Records]],
    threads: int,
    reserved: int,
) -> Generator[tuple[int, Table], None, None]:
    """Yield the records of each (partition, task) in order, while ``threads`` work ahead.

    A record's types need only be stored as ``schema``'s are, so any text may stand for a view.
    """
    runtime, form = ctx.runtime, PhysicalLayout(schema.types)

    def lower(record: pa.RecordBatch | BatchData) -> Iterator[BatchData]:
        if isinstance(record, BatchData):
            return iter([record])
        return import_table(runtime, record, runtime.batch_bytes // 2).batches

    def timed(partition: int, task: Records) -> Iterator[tuple[int, Table]]:
        batches = chain.from_iterable(map(lower, task()))
        while True:
            with runtime.recorder.phase("read"):
                taken = list(islice(batches, 1))
            if not taken:
                return
            yield partition, Table._of(runtime, schema, form, [taken.pop()])

    with (
        closing(ctx.memory.reserve(reserved, "host")),
        closing(read_ahead((partial(timed, *task) for task in tasks), threads, depth=4)) as made,
    ):
        yield from made
