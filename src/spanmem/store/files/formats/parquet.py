"""Reads a tensor from Parquet files, and writes it to a folder of them."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent, on_all_ranks, on_first_rank
from spanmem.collectives.row_ranges import overlapping_parts, split_rows
from spanmem.context import Context, resolve
from spanmem.device.arrays import any_true
from spanmem.io.commit.committer import folder_committer
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.listing.file_listing import Paths, find_files
from spanmem.io.listing.manifest import TABLE_FORMAT
from spanmem.io.parquet.reader.planning import plan_scan
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.parquet.writer.folder import WrittenParts, complete_manifest
from spanmem.io.text.source import given_types
from spanmem.memory.buffer import Tier
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.batching import (
    collective_write,
    host_batch_bytes,
    reserve_converted,
    row_bytes,
)
from spanmem.store.files.formats.arrow import to_record_batch
from spanmem.store.files.formats.casting import constructor_dtype
from spanmem.store.files.formats.column_arrays import ColumnArrays, column_arrays_of
from spanmem.store.files.formats.features import ColumnNames, FeatureColumns, name_list
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor
from spanmem.store.kernels.dtypes import BFLOAT16
from spanmem.table.table import Table

_WRITTEN_COLUMNS = ["id", "values"]


def load(
    make_tensor: Callable[..., SomeTensor],
    paths: Paths,
    columns: ColumnNames | None,
    dtype: Any,
    filesystem: Any,
    options: dict[str, Any],
    schema: Any = None,
) -> SomeTensor:
    """Make a tensor from Parquet files. Each rank reads only the row groups that hold its rows."""
    ctx = resolve(options.get("ctx"))
    source, features = check_consistent(
        ctx,
        lambda: _open_source(paths, columns, dtype, filesystem, schema),
        lambda found: f"{found[1]} of {found[0].fingerprint}",
    )
    if not features.is_shaped:
        features = on_first_rank(ctx, partial(_shaped_like_first_row, ctx, source, features))

    shape = source.rows or 0, *features.row_shape
    tensor = make_tensor(shape, constructor_dtype(dtype, features.dtype), **options | {"ctx": ctx})
    with closed_on_error(tensor), collective_write(tensor):
        on_all_ranks(ctx, lambda: _read_own_rows(ctx, source, features, tensor))
    tensor.mark_restored()
    return tensor


def _open_source(
    paths: Paths, columns: ColumnNames | None, dtype: Any, filesystem: Any, schema: Any
) -> tuple[ParquetSource, FeatureColumns]:
    """Read the footers, and choose the columns. The source has "id" too if `write` wrote it."""
    names = None if columns is None else name_list(columns)
    plan = plan_scan(find_files(paths, filesystem), None, names, given_types(schema))
    source = ParquetSource(plan, plan.schema)
    has_ids = False
    if columns is None:
        index_columns = (plan.schema.pandas_metadata or {}).get("index_columns", [])
        columns = [
            name
            for name in plan.schema.names
            if name not in plan.constants and name not in index_columns
        ]
        has_ids = columns == _WRITTEN_COLUMNS
        if has_ids:
            columns = "values"
    features = FeatureColumns.of(plan.schema, columns, dtype, source.name)
    return source.select(_WRITTEN_COLUMNS if has_ids else features.names), features


def _shaped_like_first_row(
    ctx: Context, source: ParquetSource, features: FeatureColumns
) -> FeatureColumns:
    if not source.rows:
        raise features.no_rows_error()
    with closing(_read_batches(ctx, source, range(1), 1)) as batches:
        _, first_batch = next(batches)
        return features.shaped_like(first_batch)


def _read_own_rows(
    ctx: Context, source: ParquetSource, features: FeatureColumns, tensor: FileBackedTensor
) -> None:
    has_ids = len(source.schema) > len(features.names)
    batch_rows = max(host_batch_bytes(ctx) // max(features.row_bytes, 1), 1)
    with (
        reserve_converted(ctx, batch_rows * features.row_bytes),
        closing(_read_batches(ctx, source, tensor.local_range, batch_rows)) as batches,
    ):
        for first_row, batch in batches:
            with batch.arrays_in_budget():
                if has_ids:
                    _check_consecutive(batch, first_row)
                tensor.write_local(first_row, features.rows(batch))


def _check_consecutive(batch: ColumnArrays, first: int) -> None:
    if any_true(batch.values("id") != batch.namespace.arange(first, first + len(batch))):
        raise ValueError(
            f"the ids in {batch.where} are not 0, 1, 2 and so on; use from_dataset with ids='id', "
            "or give columns='values' to take the rows in the files' order"
        )


def _read_batches(
    ctx: Context, source: ParquetSource, rows: range, batch_rows: int
) -> Generator[tuple[int, ColumnArrays]]:
    """Scan some rows in batches, each after the number of its first row. No other rank helps."""
    groups = source.plan.row_groups
    group_starts = [0, *accumulate(group.rows for group in groups)]
    needed = [index for index, _, _ in overlapping_parts(group_starts, rows.start, rows.stop)]
    if not needed:
        return
    own_plan = replace(source.plan, row_groups=[groups[index] for index in needed])
    own_source = replace(source, plan=own_plan)

    position = group_starts[needed[0]]
    host = ctx.runtime.memory.pools[Tier.HOST]
    allowance = max(2 * host_batch_bytes(ctx), (host.budget - host.used_bytes) // 4)
    with closing(own_source.read(ctx.single_rank(), allowance)) as tables:
        for batch in column_arrays_of((table for _, table in tables), source.name):
            end = position + len(batch)
            wanted = range(max(position, rows.start), min(end, rows.stop))
            for start, stop in split_rows(wanted, batch_rows):
                yield start, batch.slice(start - position, stop - position)
            if end >= rows.stop:
                return
            position = end


def write(
    tensor: FileBackedTensor,
    folder: PathName,
    overwrite: bool,
    scalar_columns: bool,
    filesystem: Any,
) -> None:
    """Write a tensor as a folder of Parquet files. Each rank that has rows writes one file."""
    tensor.flush()
    ctx = tensor.ctx
    own_rows = tensor.local_range
    no_rows = np.empty((0, *tensor.shape[1:]), tensor.numpy_dtype)
    schema = check_consistent(
        ctx,
        lambda: to_record_batch(0, no_rows, scalar_columns).schema,
        lambda _: f"scalar_columns={bool(scalar_columns)}",
    )

    def own_tables(max_bytes: int) -> Iterator[Table]:
        # Rows of bfloat16 are widened, and each row has an id.
        width = row_bytes(tensor) * (2 if tensor.numpy_dtype == BFLOAT16 else 1) + 8
        for start, stop in split_rows(own_rows, max(max_bytes // width, 1)):
            batch = to_record_batch(start, tensor.read_local(start, stop), scalar_columns)
            yield Table.from_arrow(batch, ctx)

    def write_own(staging: StagingFolder) -> WrittenParts:
        written = WrittenParts(schema)
        if own_rows:
            batch_bytes = host_batch_bytes(ctx)
            with closing(ctx.memory.reserve(batch_bytes, "host")):  # for the rows as they are read
                written.add(ctx, staging, schema, [(None, own_tables)], 3 * batch_bytes)
        return written

    describe = partial(complete_manifest, partitioning=None)
    policy = OverwritePolicy(TABLE_FORMAT, overwrite)
    committer = folder_committer(ctx, folder, policy, filesystem, describe)
    committer.write_and_commit(write_own)
