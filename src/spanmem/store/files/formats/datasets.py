"""Makes stores from datasets, and a dataset from a tensor. All ranks call these together."""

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
from spanmem.device.arrays import Array
from spanmem.memory.owner import closed_on_error
from spanmem.query.actions import persist
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.query.from_memory import from_arrow
from spanmem.query.logical.nodes import InMemory
from spanmem.query.physical.exchange import in_rank_order
from spanmem.store.files.batching import (
    can_reserve,
    host_batch_bytes,
    in_lockstep,
    reserve_batch,
    reserve_converted,
    row_bytes,
)
from spanmem.store.files.formats.arrow import to_record_batch
from spanmem.store.files.formats.casting import constructor_dtype
from spanmem.store.files.formats.column_arrays import ColumnArrays, column_arrays_of
from spanmem.store.files.formats.features import ColumnNames, FeatureColumns
from spanmem.store.files.types import FileBackedTensor, SomeKV, SomeTensor
from spanmem.table.schemas import find_column
from spanmem.table.table import Table

_Converted = TypeVar("_Converted")
_Batches = Generator[ColumnArrays]
_IdsAndRows = tuple[Array, Array]

_WHERE = "the dataset"
_ID_BYTES = 8
_BATCHES_TO_RUN_A_PLAN = 4
_SMALL_BATCHES_PER_BATCH = 16
_MAX_ROWS = (1 << 63) - 1


def load_tensor(
    make_tensor: Callable[..., SomeTensor],
    ds: Dataset,
    values: ColumnNames,
    ids: str | None,
    rows: int | None,
    dtype: Any,
    options: dict[str, Any],
) -> SomeTensor:
    """Make a tensor from a dataset's columns, for `DistTensor.from_dataset`."""
    ctx = _context_for(ds, options)
    options = options | {"ctx": ctx}
    rows = check_consistent(
        ctx, lambda: None if rows is None else whole_number("rows", rows, 0), "rows={}".format
    )
    with _selected(ds, values, ids, dtype) as (ds, features), ExitStack() as exits:
        if ids is None:
            rows, own_ids = _number_in_order(ds, features, rows)
        else:
            if rows is None:
                rows = _rows_for_ids(ds.select(ids), ids)
            _check_unique(ds, ids)

        shape = rows, *features.row_shape
        dtype = constructor_dtype(dtype, features.dtype)
        batch_bytes = ctx.runtime.batch_bytes  # which the tensor will make smaller
        tensor = make_tensor(shape, dtype, **options)
        with closed_on_error(tensor):
            plan_fits = all(all_gather(_can_run_a_plan(ctx, batch_bytes), ctx))
        if not plan_fits:
            # Run the plan without the tensor, and keep its rows until that has been made again.
            tensor.close()
            ds = exits.enter_context(_persist_in_small_batches(ds, features))
            tensor = make_tensor(shape, dtype, **options)

        empty = np.empty(0, np.int64), np.empty((0, *features.row_shape), features.dtype)
        with closed_on_error(tensor):
            batches = _batches_of(ds, features.row_bytes)
            if ids is None:
                pairs = _with_consecutive_ids(batches, features, own_ids)
            else:
                pairs = _with_own_ids(batches, features, ids, rows)
            in_lockstep(ctx, pairs, empty, lambda pair: tensor.scatter(*pair))
            tensor.flush()
    return tensor


def load_kv(
    make_store: Callable[..., SomeKV],
    ds: Dataset,
    values: ColumnNames,
    keys: str,
    dtype: Any,
    options: dict[str, Any],
) -> SomeKV:
    """Make a store from a dataset's keys and values, for `KVStore.from_dataset`."""
    ctx = _context_for(ds, options)
    if keys is None:
        raise TypeError("keys must name a column of integers, not be None")
    with _selected(ds, values, keys, dtype) as (ds, features):
        _check_unique(ds, keys)
        width = math.prod(features.row_shape)
        key_type = np.uint64 if ds.schema.field(keys).type == pa.uint64() else np.int64

        def keys_and_rows(batch: ColumnArrays) -> _IdsAndRows:
            with batch.arrays_in_budget():
                batch_keys = batch.values(keys).astype(key_type, copy=False)
            return batch_keys, features.rows(batch).reshape(len(batch), width)

        pairs = _map_and_close(keys_and_rows, _batches_of(ds, features.row_bytes))
        empty = np.empty(0, key_type), np.empty((0, width), features.dtype)
        dtype = constructor_dtype(dtype, features.dtype)
        store = make_store(width, dtype, **options | {"ctx": ctx})
        with closed_on_error(store):
            in_lockstep(ctx, pairs, empty, lambda pair: store.put(*pair))
    return store


def to_dataset(tensor: FileBackedTensor) -> Dataset:
    """Copy a tensor's rows and their ids into a dataset, for `DistTensor.to_dataset`."""
    tensor.flush()
    ctx = tensor.ctx

    def copy_own_rows() -> Dataset:
        empty = to_record_batch(0, np.empty((0, *tensor.shape[1:]), tensor.numpy_dtype))
        with reserve_batch(ctx, row_bytes(tensor) + _ID_BYTES) as batch_rows:
            tables = [
                Table.from_arrow(to_record_batch(start, tensor.read_local(start, stop)), ctx)
                for start, stop in split_rows(tensor.local_range, batch_rows)
            ]
        return from_arrow(tables or empty, ctx, replicated=False)

    return on_all_ranks(ctx, copy_own_rows)


def _context_for(ds: Dataset, options: dict[str, Any]) -> Context:
    dataset_ctx = check_dataset(ds, "ds").ctx
    ctx = resolve(options.get("ctx") or dataset_ctx)
    if not same_ranks(ctx, dataset_ctx):
        raise ValueError("ctx has other ranks than the dataset; leave it out")
    check_joined(ctx)
    return ctx


@contextmanager
def _selected(
    ds: Dataset, values: ColumnNames, ids: str | None, dtype: Any
) -> Iterator[tuple[Dataset, FeatureColumns]]:
    """Yield the needed columns, as a dataset that a rank can read alone, the same each time."""

    def check_columns() -> FeatureColumns:
        if ids is not None:
            type = ds.schema[find_column(ds.schema, ids, _WHERE)].type
            if not pa.types.is_integer(type):
                raise TypeError(f"column {ids!r} of {_WHERE} is {type}; name a column of integers")
        return FeatureColumns.of(ds.schema, values, dtype, _WHERE)

    ctx = ds.ctx
    features = check_consistent(ctx, check_columns, lambda found: f"{found}, numbered by {ids!r}")
    names = features.names if ids is None else (*features.names, ids)
    ds = ds.select(list(dict.fromkeys(names)))
    plan = in_rank_order(ds.plan_to_run(), ctx.size)
    with nullcontext(ds) if plan.all_local else ds.with_plan(InMemory(persist(ctx, plan))) as ds:
        if not features.is_shaped:
            features = _shaped_like_first_row(ds, features)
        yield ds, features


def _can_run_a_plan(ctx: Context, batch_bytes: int) -> bool:
    """Return whether a plan fits, even if its inputs were cut up before there were any stores."""
    nbytes = _BATCHES_TO_RUN_A_PLAN * batch_bytes
    return all(can_reserve(ctx, tier, nbytes) for tier in ctx.runtime.memory.pools)


def _persist_in_small_batches(ds: Dataset, features: FeatureColumns) -> Dataset:
    """Return each rank's rows in spillable batches that can come back beside a large tensor."""
    nbytes = ds.ctx.runtime.batch_bytes // _SMALL_BATCHES_PER_BATCH
    tables = ds.iter_batches(max(nbytes // (features.row_bytes + _ID_BYTES), 1))
    batches = on_all_ranks(
        ds.ctx, lambda: [batch for table in tables for batch in table.record_batches()]
    )
    return Dataset.from_record_batches(ds.ctx, ds.schema, batches)


def _shaped_like_first_row(ds: Dataset, features: FeatureColumns) -> FeatureColumns:
    with closing(column_arrays_of(ds.iter_batches(1), _WHERE)) as batches:
        own = on_all_ranks(ds.ctx, lambda: next(map(features.shaped_like, batches), None))
    for shaped in all_gather(own, ds.ctx):
        if shaped:
            return shaped
    raise features.no_rows_error()


def _batches_of(ds: Dataset, bytes_per_row: int) -> _Batches:
    """Start a dataset on all ranks together. Each can then read its rows, or fail to, alone."""
    width = bytes_per_row + _ID_BYTES
    batch_rows = max(host_batch_bytes(ds.ctx) // width, 1)

    def within_budget(tables: Iterator[Table]) -> _Batches:
        with reserve_converted(ds.ctx, batch_rows * width):
            yield from column_arrays_of(tables, _WHERE)

    return within_budget(ds.iter_batches(batch_rows))


def _map_and_close(
    convert: Callable[[ColumnArrays], _Converted], batches: _Batches
) -> Generator[_Converted]:
    with closing(batches):
        yield from map(convert, batches)


def _check_ids(batch: ColumnArrays, name: str, rows: int) -> int:
    """Raise unless each id is that of one of so many rows, and return the largest."""
    where, ids = batch.label(name), batch.values(name)
    with batch.arrays_in_budget():
        smallest, largest = int(ids.min()), int(ids.max())
    if smallest < 0:
        raise IndexError(f"{where} has id {smallest:,}; filter out negative ids, or use a KVStore")
    if largest >= rows:
        raise IndexError(
            f"{where} has id {largest:,}, but there are {rows:,} rows; give more, or use a KVStore"
        )
    return largest


def _check_unique(ds: Dataset, name: str) -> None:
    """Raise on all ranks if two rows have one id, since a store could keep only one of them."""
    counts = ds.select(name).rename({name: "id"}).group_by("id").agg(rows=(None, "count"))
    first = counts.filter(lambda groups: groups["rows"] > 1).head(1).collect()
    if not first:
        return
    for repeated in first.to_pylist():
        if repeated["id"] is not None:  # a null has an error of its own
            raise ValueError(
                f"column {name!r} of {_WHERE} has {repeated['id']:,} in {repeated['rows']:,} rows, "
                f"and a store can keep only one; choose it with ds.distinct({name!r}, "
                "keep='first'), or combine them with group_by"
            )


def _rows_for_ids(ds: Dataset, name: str) -> int:
    """Return the largest id on any rank plus one."""

    def rows_for(batch: ColumnArrays) -> int:
        return _check_ids(batch, name, _MAX_ROWS) + 1

    by_batch = _map_and_close(rows_for, _batches_of(ds, 0))
    own = on_all_ranks(ds.ctx, lambda: max(by_batch, default=0))
    return max(all_gather(own, ds.ctx))


def _number_in_order(ds: Dataset, features: FeatureColumns, rows: int | None) -> tuple[int, range]:
    """Return the number of rows, and the ids of those that this rank reads."""
    lengths = _map_and_close(len, _batches_of(ds, features.row_bytes))
    own_count = on_all_ranks(ds.ctx, lambda: sum(lengths))
    own_ids, total = global_row_range(ds.ctx, own_count)
    if rows not in (None, total):
        raise ValueError(f"rows is {rows:,}, but {_WHERE} has {total:,}; leave it out, or give ids")
    return total, own_ids


def _with_own_ids(
    batches: _Batches, features: FeatureColumns, name: str, rows: int
) -> Generator[_IdsAndRows]:
    def ids_and_rows(batch: ColumnArrays) -> _IdsAndRows:
        _check_ids(batch, name, rows)
        return batch.values(name), features.rows(batch)

    return _map_and_close(ids_and_rows, batches)


def _with_consecutive_ids(
    batches: _Batches, features: FeatureColumns, ids: range
) -> Generator[_IdsAndRows]:
    stop = ids.start
    with closing(batches):
        for batch in batches:
            start = stop
            stop += len(batch)
            if stop > ids.stop:
                break
            with batch.arrays_in_budget():
                batch_ids = batch.namespace.arange(start, stop)
            yield batch_ids, features.rows(batch)
    if stop != ids.stop:
        raise ValueError(f"{_WHERE} gave other rows when it was run again; persist it first")
