"""Writes a Parquet file with pyarrow: a small one, or one whose types the kernels cannot encode."""

import contextlib
import threading
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.io.parquet.metadata.footer_bytes import new_file_id
from spanmem.io.parquet.writer.columns import (
    check_orders_are_kept,
    check_readable,
    naming_the_column,
    with_large_text,
    with_tidy_dictionaries,
)
from spanmem.io.parquet.writer.options import WRITER_OPTIONS
from spanmem.runtime import buffer_access
from spanmem.table.interop.to_arrow import exportable_batches, to_arrow_batch
from spanmem.table.layout import Ints, physical_layout_of
from spanmem.table.ops.category_order import with_one_dictionary
from spanmem.table.record_batch import RecordBatch

_MIN_SAMPLED_VALUES = 1 << 15  # to repay the sampling
_SAMPLE_VALUES = 4096
_MAX_ENTRIES = 100_000
_OTHER_SAMPLED_TYPES = (pa.float32(), pa.float64(), pa.large_string(), pa.large_binary())


class DictionaryChooser:
    """A DictionaryChooser names the columns that get a dictionary, in files that are alike.

    Otherwise pyarrow builds one for every column of every row group, and gives up only at a
    mebibyte. Any thread may use it. It samples once, since that holds the interpreter's lock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._choice: list[str] | bool = True

    def use_dictionary(self, rows: pa.Table) -> list[str] | bool:
        """Return the writer's option of this name, for a file that begins with ``rows``."""
        with self._lock:
            if self._choice is True:
                self._choice = _leaves_with_few_values(rows)
            return self._choice


class ArrowFileWriter:
    """An ArrowFileWriter writes the row groups and then the footer of one file, from one thread.

    It calls ``on_write`` after each row group. A profile shows the ``reason`` that it is used.
    """

    def __init__(
        self,
        sink: pa.NativeFile,
        schema: pa.Schema,
        *,
        chooser: DictionaryChooser,
        compression: str,
        reason: str,
        on_write: Callable[[], None],
    ) -> None:
        self._sink = sink
        self._schema = schema
        self._export_schema = pa.schema(map(with_large_text, schema), schema.metadata)
        self._chooser = chooser
        self._options: dict[str, Any] = WRITER_OPTIONS | {"compression": compression}
        self._reason = reason
        self._on_write = on_write
        self._writer: pq.ParquetWriter | None = None

    def write(self, batches: list[RecordBatch]) -> None:
        """Take the batches out of a list, and write them as one row group."""
        span = batches[0].runtime.recorder.span("write", f"through pyarrow: {self._reason}")
        tables = [with_tidy_dictionaries(self._view_on_host(batch)) for batch in batches]
        batches.clear()
        # A row group has one dictionary, which must keep the order of an ordered column.
        joined = pa.concat_tables(tables)
        columns = [with_one_dictionary(column) for column in joined.columns]
        group = pa.Table.from_arrays(columns, schema=joined.schema)
        check_readable(group)
        check_orders_are_kept(group)
        self._writer = self._writer or self._open(group)
        with span, naming_the_column(group):
            self._writer.write_table(group, row_group_size=len(group))
        self._on_write()

    def finish(self) -> None:
        """Write the footer."""
        writer = self._writer or pq.ParquetWriter(self._sink, self._schema, **self._options)
        writer.close()

    def abandon(self) -> None:
        """Close pyarrow's writer after an error, or it would write when it is collected."""
        if self._writer:
            with contextlib.suppress(Exception):
                self._writer.close()

    def _open(self, first: pa.Table) -> pq.ParquetWriter:
        """Open a writer for row groups like ``first``, whose footer names the user's types."""
        use_dictionary = self._chooser.use_dictionary(first)
        writer = pq.ParquetWriter(
            self._sink, first.schema, use_dictionary=use_dictionary, **self._options
        )
        user_schema = {"ARROW:schema": b64encode(self._schema.serialize())}
        writer.add_key_value_metadata(user_schema | new_file_id())
        return writer

    def _view_on_host(self, batch: RecordBatch) -> pa.Table:
        """View a batch in the host tier, where it stays pinned until the result is collected."""
        schema = self._export_schema
        layout = physical_layout_of(schema.types)
        fetch = partial(buffer_access.borrow_host_view, batch.runtime)
        parts = exportable_batches([batch])
        views = [to_arrow_batch(part.with_layout(layout), fetch, schema) for part in parts]
        return pa.Table.from_batches(views, schema)


def _leaves_with_few_values(rows: pa.Table) -> list[str] | bool:
    """Return the paths of the leaves that deserve a dictionary, or True to try one for all."""
    leaves = []
    for path, column in zip(rows.column_names, rows.columns, strict=True):
        while pa.types.is_fixed_size_list(column.type):
            path, column = f"{path}.list.element", pc.list_flatten(column)
        if column.type.num_fields or isinstance(column.type, pa.BaseExtensionType):
            return True
        leaves.append((path, column))
    if all(len(column) < _MIN_SAMPLED_VALUES for _, column in leaves):
        return True
    return [path for path, column in leaves if _estimate_distinct(column) <= _MAX_ENTRIES]


def _estimate_distinct(column: pa.ChunkedArray) -> float:
    """Return Chao's estimate of a column's distinct values, from those sampled once and twice.

    It is 0 for a column that is not sampled.
    """
    kinds, type = pa.types, column.type
    is_number = kinds.is_integer(type) or kinds.is_temporal(type) or kinds.is_decimal(type)
    if len(column) < _MIN_SAMPLED_VALUES or not (is_number or type in _OTHER_SAMPLED_TYPES):
        return 0
    rows = np.sort(np.random.default_rng(0).choice(len(column), _SAMPLE_VALUES, replace=False))
    sample = _take(column, rows).drop_null()
    if not len(sample):
        return 0
    if is_number:  # Arrow counts the values of only some of these types.
        sample = sample.view(pa.binary(type.byte_width))
    found = pc.value_counts(sample).field(1)
    counts = np.frombuffer(found.buffers()[1], np.int64, len(found))
    once = int(np.count_nonzero(counts == 1))
    twice = int(np.count_nonzero(counts == 2))
    return len(counts) + once * (once - 1) / (2 * twice + 2)


def _take(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """Take sorted rows chunk by chunk, since pyarrow would first join all the chunks."""
    start, parts = 0, []
    for chunk in column.chunks:
        own = rows[(rows >= start) & (rows < start + len(chunk))] - start
        # Not through pa.array, which imports pandas.
        indices = pa.Array.from_buffers(pa.int64(), len(own), [None, pa.py_buffer(own)])
        parts.append(chunk.take(indices))
        start += len(chunk)
    return pa.concat_arrays(parts)
