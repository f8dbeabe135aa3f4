"""Stores from datasets, and a dataset from a tensor."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.ranks import same_ranks
from spanmem.collectives.row_ranges import global_row_range, split_rows
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context, check_joined, resolve
from spanmem.memory.owner import closed_on_error
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.query.from_memory import from_arrow
from spanmem.query.physical.exchange import in_rank_order
from spanmem.store.files.batching import (
    can_reserve,
    host_batch_bytes,
    in_rounds,
    reserve_batch,
    row_bytes,
)
from spanmem.store.files.formats import arrow
from spanmem.store.files.formats.arrow import FeatureColumns, Names
from spanmem.store.files.formats.casting import as_given
from spanmem.store.files.types import FileBackedTensor, HostRows, SomeKeyed, SomeTensor
from spanmem.table.schemas import find_column
from spanmem.table.table import Table

_Item = TypeVar("_Item")
Records = Generator[pa.RecordBatch]
Pair = tuple[HostRows, HostRows]
_WHERE = "the dataset"
_ID_BYTES = 8
_BATCHES_IN_A_PLAN = 4
_CHUNKS_IN_A_BATCH = 16
_MOST_ROWS = (1 << 63) - 1


def load_tensor(
    make: Callable[..., SomeTensor],
    ds: Dataset,
    values: Names,
    ids: str | None,
    rows: int | None,
    dtype: Any,
    options: dict[str, Any],
) -> SomeTensor:
    ctx = _context(ds, options)
    rows = check_consistent(
        ctx, lambda: None if rows is None else whole_number("rows", rows, 0), "rows={}".format
    )
    with _chosen(ds, values, ids, dtype) as (ds, features), ExitStack() as exits:
        if ids is None:
            rows, own = _place_in_order(ds, features, rows)
        elif rows is None:
            rows = _count_ids(ds.select(ids), ids)
        if ids is not None:
            _check_unique(ds, ids)
        arguments = (rows, *features.row_shape), as_given(dtype, features.dtype)
        batch_bytes = ctx.runtime.batch_bytes
        with closed_on_error(make(*arguments, **options | {"ctx": ctx})) as tensor:
            is_crowded = not all(all_gather(_has_room_for_a_plan(ctx, batch_bytes), ctx))
        if is_crowded:
            tensor.close()
            ds = exits.enter_context(_in_small_chunks(ds, features))
            tensor = make(*arguments, **options | {"ctx": ctx})
        nothing = np.empty(0, np.int64), np.empty((0, *features.row_shape), features.dtype)
        with closed_on_error(tensor):
            records = _records(ds, features.row_bytes)
            if ids is None:
                pairs = _in_order(records, features, own)
            else:
                pairs = _by_id(records, features, ids, rows)
            in_rounds(ctx, pairs, nothing, lambda pair: tensor.scatter(*pair))
            tensor._settle()
    return tensor


def load_keyed(
    make: Callable[..., SomeKeyed],
    ds: Dataset,
    values: Names,
    keys: str,
    dtype: Any,
    options: dict[str, Any],
) -> SomeKeyed:
    ctx = _context(ds, options)
    if keys is None:
        raise TypeError("keys must name a column of integers, not be None")
    with _chosen(ds, values, keys, dtype) as (ds, features):
        _check_unique(ds, keys)
        width = math.prod(features.row_shape)
        key_type = np.uint64 if ds.schema.field(keys).type == pa.uint64() else np.int64

        def pair(record: pa.RecordBatch) -> Pair:
            found = arrow.numbers(record[keys], f"column {keys!r} of {_WHERE}")
            return found.astype(key_type), features.rows(record).reshape(len(record), width)

        pairs = _each(_records(ds, features.row_bytes), pair)
        nothing = np.empty(0, key_type), np.empty((0, width), features.dtype)
        dtype = as_given(dtype, features.dtype)
        with closed_on_error(make(width, dtype, **options | {"ctx": ctx})) as store:
            in_rounds(ctx, pairs, nothing, lambda pair: store.put(*pair))
    return store


def of_tensor(tensor: FileBackedTensor) -> Dataset:
    tensor._settle()
    ctx = tensor.ctx

    def copy() -> Dataset:
        empty = arrow.to_record(0, np.empty((0, *tensor.shape[1:]), tensor.numpy_dtype))
        with reserve_batch(ctx, row_bytes(tensor) + _ID_BYTES) as step:
            tables = [
                Table.from_arrow(arrow.to_record(start, tensor.read_local(start, stop)), ctx)
                for start, stop in split_rows(tensor.local_range, step)
            ]
        return from_arrow(tables or empty, ctx, replicated=False)

    return on_all_ranks(ctx, copy)


def _context(ds: Dataset, options: dict[str, Any]) -> Context:
    theirs = check_dataset(ds, "ds").ctx
    if not same_ranks(ctx := resolve(options.get("ctx") or theirs), theirs):
        raise ValueError("ctx has other ranks than the dataset; leave it out")
    check_joined(ctx)
    return ctx


@contextmanager
def _chosen(
    ds: Dataset, values: Names, ids: str | None, dtype: Any
) -> Iterator[tuple[Dataset, FeatureColumns]]:
    """The needed columns, in a plan that a rank can run alone and that gives it the same rows."""

    def choose() -> FeatureColumns:
        if ids is not None:
            type = ds.schema[find_column(ds.schema, ids, _WHERE)].type
            if not pa.types.is_integer(type):
                raise TypeError(f"column {ids!r} of {_WHERE} is {type}; name a column of integers")
        return FeatureColumns.of(ds.schema, values, dtype, _WHERE)

    ctx = ds.ctx
    features = check_consistent(ctx, choose, lambda found: f"{found}, numbered by {ids!r}")
    ds = ds.select(list(dict.fromkeys(features.names if ids is None else (*features.names, ids))))
    ds = ds.with_plan(in_rank_order(ds.plan, ctx.size))
    with nullcontext(ds) if ds.plan.all_local else ds.persist() as ds:
        yield ds, features if features.is_shaped else _shaped(ds, features)


def _has_room_for_a_plan(ctx: Context, batch_bytes: int) -> bool:
    """A plan's inputs may have been cut into batches before there were any stores."""
    nbytes = _BATCHES_IN_A_PLAN * batch_bytes
    return all(can_reserve(ctx, tier, nbytes) for tier in ctx.runtime.memory.pools)


def _in_small_chunks(ds: Dataset, features: FeatureColumns) -> Dataset:
    """Each rank's rows, spillable, in chunks that can come back beside a large tensor."""
    nbytes = ds.ctx.runtime.batch_bytes // _CHUNKS_IN_A_BATCH
    tables = ds.iter_batches(max(nbytes // (features.row_bytes + _ID_BYTES), 1))
    frames = on_all_ranks(ds.ctx, lambda: [f for table in tables for f in table.record_batches()])
    return Dataset.from_record_batches(ds.ctx, ds.schema, frames)


def _shaped(ds: Dataset, features: FeatureColumns) -> FeatureColumns:
    with closing(_read(ds.iter_batches(1))) as records:
        own = on_all_ranks(ds.ctx, lambda: next(map(features.shaped_like, records), None))
    for found in all_gather(own, ds.ctx):
        if found:
            return found
    raise features.without_rows()


def _read(tables: Iterator[Table]) -> Records:
    for table in tables:
        with table:
            yield from filter(len, table._records())


def _records(ds: Dataset, bytes_a_row: int) -> Records:
    """All ranks call this together. Each can then read its own rows, or fail to, alone."""

    def within_budget(tables: Iterator[Table]) -> Records:
        with closing(ds.ctx.memory.reserve(2 * step * width, "host")):
            yield from _read(tables)

    width = bytes_a_row + _ID_BYTES
    step = max(host_batch_bytes(ds.ctx) // width, 1)
    return within_budget(ds.iter_batches(step))


def _each(records: Records, convert: Callable[[pa.RecordBatch], _Item]) -> Generator[_Item]:
    with closing(records):
        yield from map(convert, records)


def _checked_ids(record: pa.RecordBatch, name: str, rows: int) -> HostRows:
    where = f"column {name!r} of {_WHERE}"
    ids = arrow.numbers(record[name], where)
    if (least := int(ids.min())) < 0:
        raise IndexError(f"{where} has id {least:,}; filter out negative ids, or use a KVStore")
    if (most := int(ids.max())) >= rows:
        raise IndexError(
            f"{where} has id {most:,}, but there are {rows:,} rows; give more, or use a KVStore"
        )
    return ids.astype(np.int64)


def _check_unique(ds: Dataset, name: str) -> None:
    """Raise on all ranks if two rows have one id, since a store could keep only one of them."""
    counts = ds.select(name).rename({name: "id"}).group_by("id").agg(rows=(None, "count"))
    first = counts.filter(lambda found: found["rows"] > 1).head(1).collect()
    for repeated in first.to_pylist() if first else ():
        if repeated["id"] is not None:  # a null has an error of its own
            raise ValueError(
                f"column {name!r} of {_WHERE} has {repeated['id']:,} in {repeated['rows']:,} rows, "
                f"and a store can keep only one; choose it with ds.distinct({name!r}, "
                "keep='first'), or combine them with group_by"
            )


def _count_ids(ds: Dataset, name: str) -> int:
    ends = _each(_records(ds, 0), lambda got: int(_checked_ids(got, name, _MOST_ROWS).max()) + 1)
    return max(all_gather(on_all_ranks(ds.ctx, lambda: max(ends, default=0)), ds.ctx))


def _by_id(records: Records, features: FeatureColumns, name: str, rows: int) -> Generator[Pair]:
    return _each(records, lambda got: (_checked_ids(got, name, rows), features.rows(got)))


def _place_in_order(ds: Dataset, features: FeatureColumns, rows: int | None) -> tuple[int, range]:
    """The number of rows, and which of them this rank reads."""
    ctx, lengths = ds.ctx, _each(_records(ds, features.row_bytes), len)
    own, total = global_row_range(ctx, on_all_ranks(ctx, lambda: sum(lengths)))
    if rows not in (None, total):
        raise ValueError(f"rows is {rows:,}, but {_WHERE} has {total:,}; leave it out, or give ids")
    return total, own


def _in_order(records: Records, features: FeatureColumns, own: range) -> Generator[Pair]:
    start = own.start
    with closing(records):
        for record in records:
            if (start := start + len(record)) > own.stop:
                break
            yield np.arange(start - len(record), start), features.rows(record)
    if start != own.stop:
        raise ValueError(f"{_WHERE} gave other rows when it was run again; persist it first")
