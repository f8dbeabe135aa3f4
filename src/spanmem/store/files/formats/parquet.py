"""Tensors from and to Parquet."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.collectives.consistency import check_consistent, on_all_ranks, on_first_rank
from spanmem.collectives.row_ranges import overlapping_parts, split_rows
from spanmem.context import Context, resolve
from spanmem.io.commit import committer
from spanmem.io.commit.disk import StagingFolder
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.listing.file_listing import Paths, find_files
from spanmem.io.listing.manifest import TABLE_FORMAT
from spanmem.io.parquet.metadata.footer_bytes import new_file_id
from spanmem.io.parquet.reader.planning import plan_scan
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.parquet.writer.encodings import WRITER_OPTIONS
from spanmem.io.parquet.writer.files import describe_part
from spanmem.io.parquet.writer.folder import WrittenParts, complete_manifest
from spanmem.io.text.source import given_types
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.batching import collective_write, host_batch_bytes, reserve_batch
from spanmem.store.files.formats import arrow
from spanmem.store.files.formats.arrow import FeatureColumns, Names
from spanmem.store.files.formats.casting import as_given
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor

_NUMBERED = ["id", "values"]
_ENCODED_BYTES = 8  # of a value of any type while pyarrow encodes it, with its levels


def load(
    make: Callable[..., SomeTensor],
    paths: Paths,
    columns: Names | None,
    dtype: Any,
    filesystem: Any,
    options: dict[str, Any],
    schema: Any = None,
) -> SomeTensor:
    ctx = resolve(options.get("ctx"))
    source, features = check_consistent(
        ctx,
        lambda: _survey(paths, columns, dtype, filesystem, schema),
        lambda found: f"{found[1]} of {found[0].fingerprint}",
    )
    rows = source.rows or 0

    def peek() -> FeatureColumns:
        if not rows:
            raise features.without_rows()
        with closing(_records(ctx, source, range(1))) as records:
            return features.shaped_like(next(records)[1])

    def fill() -> None:
        with (
            reserve_batch(ctx, features.row_bytes, copies=2) as step,
            closing(_records(ctx, source, tensor.local_range)) as records,
        ):
            for first, record in records:
                if len(source.schema) > len(features.names):
                    _check_numbering(record["id"], first, source.name)
                for start, stop in split_rows(range(len(record)), step):
                    tensor.write_local(first + start, features.rows(record[start:stop]))

    if not features.is_shaped:
        features = on_first_rank(ctx, peek)
    options = options | {"ctx": ctx}
    tensor = make((rows, *features.row_shape), as_given(dtype, features.dtype), **options)
    with closed_on_error(tensor), collective_write(tensor):
        on_all_ranks(ctx, fill)
    tensor._mark_restored()
    return tensor


def _survey(
    paths: Paths, columns: Names | None, dtype: Any, filesystem: Any, schema: Any
) -> tuple[ParquetSource, FeatureColumns]:
    names = None if columns is None else arrow.listed(columns)
    found = plan_scan(find_files(paths, filesystem), None, names, given_types(schema))
    source, numbered = ParquetSource(found, found.schema), False
    if columns is None:
        labels = (found.schema.pandas_metadata or {}).get("index_columns", [])
        columns = [n for n in found.schema.names if n not in found.constants and n not in labels]
        if numbered := columns == _NUMBERED:
            columns = "values"
    features = FeatureColumns.of(found.schema, columns, dtype, source.name)
    return source.select(_NUMBERED if numbered else features.names), features


def _check_numbering(ids: pa.Array, first: int, where: str) -> None:
    if not np.array_equal(ids.to_numpy(zero_copy_only=False), np.arange(first, first + len(ids))):
        raise ValueError(
            f"the ids in {where} are not 0, 1, 2 and so on; use from_dataset with ids='id', or "
            "give columns='values' to take the rows in the files' order"
        )


def _records(
    ctx: Context, source: ParquetSource, rows: range
) -> Generator[tuple[int, pa.RecordBatch]]:
    """Each with the number of its first row. Only the row groups that hold ``rows`` are read."""
    groups = source.plan.row_groups
    starts = [0, *accumulate(group.rows for group in groups)]
    if not (needed := [index for index, _, _ in overlapping_parts(starts, rows.start, rows.stop)]):
        return
    own = replace(source, plan=replace(source.plan, row_groups=[groups[i] for i in needed]))
    position = starts[needed[0]]
    with closing(own.read(ctx.single_rank(), 2 * host_batch_bytes(ctx))) as tables:
        for _, table in tables:
            with table:
                for record in table._records():
                    start, stop = max(position, rows.start), min(position + len(record), rows.stop)
                    if start < stop:
                        yield start, record[start - position : stop - position]
                    if (position := position + len(record)) >= rows.stop:
                        return


def write(
    tensor: FileBackedTensor,
    folder: PathName,
    overwrite: bool,
    scalar_columns: bool,
    filesystem: Any,
) -> None:
    tensor._settle()
    ctx, own, empty = tensor.ctx, tensor.local_range, np.empty((0, *tensor.shape[1:]))
    schema = check_consistent(
        ctx,
        lambda: arrow.to_record(0, empty.astype(tensor.numpy_dtype), scalar_columns).schema,
        lambda _: f"scalar_columns={bool(scalar_columns)}",
    )

    def write_own(draft: StagingFolder) -> WrittenParts:
        if not own:
            return WrittenParts(schema)
        name = draft.stored_name(f"part-{ctx.rank:05}-00000.parquet")
        width = (math.prod(tensor.shape[1:]) + 1) * _ENCODED_BYTES
        with (
            draft.streams(ctx) as create,
            reserve_batch(ctx, width, copies=4) as step,
            create(name) as sink,
            pq.ParquetWriter(sink, schema, use_dictionary=False, **WRITER_OPTIONS) as writer,
        ):
            writer.add_key_value_metadata(new_file_id())
            for start, stop in split_rows(own, step):
                record = arrow.to_record(start, tensor.read_local(start, stop), scalar_columns)
                writer.write_batch(record, row_group_size=len(record))
                draft.start_flush(sink)
        return WrittenParts(schema, runs=[describe_part(draft, name, len(own))])

    describe = partial(complete_manifest, partitioning=None)
    policy = OverwritePolicy(TABLE_FORMAT, overwrite)
    committer.folder_committer(ctx, folder, policy, filesystem, describe).write_and_commit(
        write_own
    )
