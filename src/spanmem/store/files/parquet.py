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

from spanmem.collectives.cutting import overlaps, spans
from spanmem.context import Context, resolve
from spanmem.files import publication
from spanmem.files.agreement import alike, on_all_ranks, on_first_rank
from spanmem.files.destination import Written, complete
from spanmem.files.footer_bytes import new_file_id
from spanmem.files.manifest import TABLE_FORMAT
from spanmem.files.output import Draft
from spanmem.files.parquet_encoding import USUAL
from spanmem.files.parquet_reader import ParquetSource
from spanmem.files.parquet_writer import describe_part
from spanmem.files.paths import Paths, find_files
from spanmem.files.replacing import OverwritePolicy
from spanmem.files.scan import scan
from spanmem.files.text_reader import given_types
from spanmem.memory.holder import closed_on_error
from spanmem.store.files import arrow
from spanmem.store.files.arrow import Features, Names
from spanmem.store.files.casting import as_given
from spanmem.store.files.pieces import changing, piece_bytes, room
from spanmem.store.files.seams import Name, SomeTensor, Tensor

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
    source, features = alike(
        ctx,
        lambda: _survey(paths, columns, dtype, filesystem, schema),
        lambda found: f"{found[1]} of {found[0].fingerprint}",
    )
    rows = source.rows or 0

    def peek() -> Features:
        if not rows:
            raise features.without_rows()
        with closing(_records(ctx, source, range(1))) as records:
            return features.shaped_like(next(records)[1])

    def fill() -> None:
        with (
            room(ctx, features.row_bytes, copies=2) as step,
            closing(_records(ctx, source, tensor.local_range)) as records,
        ):
            for first, record in records:
                if len(source.schema) > len(features.names):
                    _check_numbering(record["id"], first, source.name)
                for start, stop in spans(range(len(record)), step):
                    tensor._absorb(first + start, features.rows(record[start:stop]))

    if not features.is_shaped:
        features = on_first_rank(ctx, peek)
    options = options | {"ctx": ctx}
    tensor = make((rows, *features.row_shape), as_given(dtype, features.dtype), **options)
    with closed_on_error(tensor), changing(tensor):
        on_all_ranks(ctx, fill)
    tensor._mark_restored()
    return tensor


def _survey(
    paths: Paths, columns: Names | None, dtype: Any, filesystem: Any, schema: Any
) -> tuple[ParquetSource, Features]:
    names = None if columns is None else arrow.listed(columns)
    found = scan(find_files(paths, filesystem), None, names, given_types(schema))
    source, numbered = ParquetSource(found, found.schema), False
    if columns is None:
        labels = (found.schema.pandas_metadata or {}).get("index_columns", [])
        columns = [n for n in found.schema.names if n not in found.constants and n not in labels]
        if numbered := columns == _NUMBERED:
            columns = "values"
    features = Features.of(found.schema, columns, dtype, source.name)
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
    groups = source.scan.row_groups
    starts = [0, *accumulate(group.rows for group in groups)]
    if not (needed := [index for index, _, _ in overlaps(starts, rows.start, rows.stop)]):
        return
    own = replace(source, scan=replace(source.scan, row_groups=[groups[i] for i in needed]))
    position = starts[needed[0]]
    with closing(own.read(ctx._alone(), 2 * piece_bytes(ctx))) as tables:
        for _, table in tables:
            with table:
                for record in table._records():
                    start, stop = max(position, rows.start), min(position + len(record), rows.stop)
                    if start < stop:
                        yield start, record[start - position : stop - position]
                    if (position := position + len(record)) >= rows.stop:
                        return


def write(
    tensor: Tensor, folder: Name, overwrite: bool, scalar_columns: bool, filesystem: Any
) -> None:
    tensor._settle()
    ctx, own, empty = tensor._ctx, tensor.local_range, np.empty((0, *tensor.shape[1:]))
    schema = alike(
        ctx,
        lambda: arrow.to_record(0, empty.astype(tensor._dtype), scalar_columns).schema,
        lambda _: f"scalar_columns={bool(scalar_columns)}",
    )

    def write_own(draft: Draft) -> Written:
        if not own:
            return Written(schema)
        name = draft.name_for(f"part-{ctx.rank:05}-00000.parquet")
        width = (math.prod(tensor.shape[1:]) + 1) * _ENCODED_BYTES
        with (
            draft.streams(ctx) as create,
            room(ctx, width, copies=4) as step,
            create(name) as sink,
            pq.ParquetWriter(sink, schema, use_dictionary=False, **USUAL) as writer,
        ):
            writer.add_key_value_metadata(new_file_id())
            for start, stop in spans(own, step):
                record = arrow.to_record(start, tensor._export(start, stop), scalar_columns)
                writer.write_batch(record, row_group_size=len(record))
                draft.hasten(sink)
        return Written(schema, runs=[describe_part(draft, name, len(own))])

    describe = partial(complete, partitioning=None)
    policy = OverwritePolicy(TABLE_FORMAT, overwrite)
    publication.of_a_folder(ctx, folder, policy, filesystem, describe).complete(write_own)
