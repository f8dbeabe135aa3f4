"""The steps that the readers of all formats share: choosing columns and rows, and decoding."""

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
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import import_table
from spanmem.table.layout import physical_layout_of
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column
from spanmem.table.table import Table

_Unit = TypeVar("_Unit")
_MAX_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 96 << 20}
_MIN_BATCH_BYTES = 32 << 10

DecodeTask = Callable[[], Iterable[pa.RecordBatch | RecordBatch]]
"""A function that decodes some rows on a reader thread, into Arrow's batches or our own."""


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
    """Return a schema with a further column for each of the Hive ``constants``."""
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
    """Return this rank's consecutive ``units``, which have about an even part of the sizes."""
    weights = np.array(sizes, float) + 1
    owners = (weights.cumsum() - weights / 2) * ctx.size // weights.sum()
    owners = np.minimum(owners, ctx.size - 1)  # which rounding could pass
    first, end = owners.searchsorted([ctx.rank, ctx.rank + 1]).tolist()
    return list(units[first:end])


def batch_bytes_within(ctx: Context, max_bytes: int) -> int:
    """Return the size of the batches to decode: what suits the device, within ``max_bytes``."""
    largest = min(ctx.runtime.batch_bytes // 2, _MAX_BATCH_BYTES[ctx.device], max_bytes)
    return max(largest, _MIN_BATCH_BYTES)


def refuse_partitions(by_partition: bool, name: str) -> None:
    """Raise if files with no known partitioning are asked for by partition."""
    if by_partition:
        raise ValueError(f"{name} has no known partitioning, so it cannot be read by partition")


def read_tables(
    ctx: Context,
    schema: pa.Schema,
    tasks: Iterable[tuple[int, DecodeTask]],
    threads: int,
    reserved: int,
) -> Generator[tuple[int, Table], None, None]:
    """Yield the rows of each (partition, task) as tables in order, while ``threads`` work ahead.

    ``reserved`` host bytes are held until the generator ends. A batch's types need only be stored
    as ``schema``'s are, so any text may stand for a view.
    """
    runtime = ctx.runtime
    layout = physical_layout_of(schema.types)

    def imported(batch: pa.RecordBatch | RecordBatch) -> Iterator[RecordBatch]:
        if isinstance(batch, RecordBatch):
            return iter([batch])
        return import_table(runtime, batch, runtime.batch_bytes // 2).batches

    def run_task(partition: int, task: DecodeTask) -> Iterator[tuple[int, Table]]:
        batches = chain.from_iterable(map(imported, task()))
        while True:
            with runtime.recorder.phase("read"):
                taken = list(islice(batches, 1))
            if not taken:
                return
            # No local may keep the batch alive while this generator waits.
            yield (
                partition,
                Table.from_record_batches(runtime, schema, [taken.pop()], layout=layout),
            )

    producers = (partial(run_task, partition, task) for partition, task in tasks)
    with (
        closing(ctx.memory.reserve(reserved, "host")),
        closing(read_ahead(producers, threads, depth=4)) as tables,
    ):
        yield from tables
