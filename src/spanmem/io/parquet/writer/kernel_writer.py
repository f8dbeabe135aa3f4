"""Writes a Parquet file straight from record batches, with the kernels of the rank's device."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from spanmem.io.parquet.thrift.writer import EncodedStruct
from spanmem.io.parquet.writer.columns import check_batch_is_readable, unwritable_values_error
from spanmem.io.parquet.writer.compression import store_pages
from spanmem.io.parquet.writer.encoding import encode_row_group
from spanmem.io.parquet.writer.encoding.choice import EncodingChooser
from spanmem.io.parquet.writer.encoding.chunk_table import ChunkTable
from spanmem.io.parquet.writer.footer import MAGIC, FileTemplate, describe_row_group
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import run_operator
from spanmem.table.kernels import compute
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch

MAX_GROUP_ROWS = 1 << 20
_WRITE_BYTES = 4 << 20


class KernelFileWriter:
    """A KernelFileWriter writes the row groups and then the footer of one file, from one thread.

    It holds about ``max_bytes`` of the compute tier at a time, and up to ``max_nvcomp_bytes`` more
    for ZSTD. It calls ``on_write`` after every few mebibytes that it has given the sink.
    """

    def __init__(
        self,
        runtime: Runtime,
        sink: pa.NativeFile,
        template: FileTemplate,
        *,
        chooser: EncodingChooser,
        codec: int,
        max_bytes: int,
        max_nvcomp_bytes: int,
        on_write: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._sink = sink
        self._template = template
        self._chooser = chooser
        self._codec = codec
        self._max_bytes = max_bytes
        self._max_nvcomp_bytes = max_nvcomp_bytes
        self._on_write = on_write
        runtime.activate()
        # A row group does not fill a GPU, so each file's kernels run beside those of the others.
        self._stream = runtime.gpu and runtime.gpu.cupy.cuda.Stream(non_blocking=True)
        self._row_groups: list[EncodedStruct] = []
        self._rows = 0
        self._position = len(MAGIC)
        sink.write(MAGIC)

    def write(self, batches: list[RecordBatch]) -> None:
        """Take the batches out of a list, and write them as one row group, or as few as fit."""
        batch = concatenate(batches)
        batches.clear()
        check_batch_is_readable(batch, self._template.schema)
        batch = self._cast(batch)
        for plan in self._plan_row_groups(batch):
            self._write_row_group(plan)

    def finish(self) -> None:
        """Write the footer."""
        self._sink.write(self._template.footer(self._rows, self._row_groups))

    def _cast(self, batch: RecordBatch) -> RecordBatch:
        """Cast the columns whose types Parquet lacks, such as timestamps in seconds."""
        columns = {}
        for leaf in self._template.leaves:
            if leaf.cast_type is None:
                continue
            (index,) = leaf.indices
            try:
                column = compute.cast(self._runtime, batch.column(index), leaf.cast_type)
            except OverflowError as error:
                raise unwritable_values_error(leaf.name, error) from None
            assert column is not None
            columns[index] = column
        return batch.with_columns(columns)

    def _plan_row_groups(self, batch: RecordBatch) -> Iterator[ChunkTable]:
        """Cut a batch evenly, again and again, until each part can be encoded at once."""
        plan = ChunkTable(batch, self._template.leaves, self._chooser.dictionary_thresholds)
        to_encode = batch.stored_bytes + plan.scratch_bytes + plan.page_bytes
        to_compress = 3 * plan.page_bytes  # encoded, compressed, and joined
        oversized_leaf = plan.leaf_with_too_many_items()
        if oversized_leaf and batch.rows == 1:
            raise oversized_leaf.too_long_error()
        parts = max(
            -(-batch.rows // MAX_GROUP_ROWS),
            -(-max(to_encode, to_compress) // self._max_bytes),
            2 if oversized_leaf else 1,
        )
        parts = min(parts, batch.rows)
        if parts == 1:
            yield plan
            return
        for part in range(parts):
            start = batch.rows * part // parts
            end = batch.rows * (part + 1) // parts
            yield from self._plan_row_groups(batch.slice(start, end - start))

    def _write_row_group(self, plan: ChunkTable) -> None:
        runtime, stream = self._runtime, self._stream
        with runtime.recorder.span("write", "encoding"):
            pages = run_operator(
                runtime, lambda work: encode_row_group(work, plan, self._chooser), stream
            )
        with runtime.recorder.span("write", "compressing"):
            operation = partial(
                store_pages,
                pages=pages,
                codec=self._codec,
                max_scratch_bytes=self._max_nvcomp_bytes,
            )
            stored = run_operator(runtime, operation, stream)
        table, extremes = pages.table, pages.extremes
        del pages, operation  # Their memory is free for others while the disk works.

        with runtime.recorder.span("write", "to the file"):
            piece_bytes = min(_WRITE_BYTES, -(-self._max_bytes // 8))
            for piece in buffer_access.host_pieces(runtime, stored.data, piece_bytes):
                self._sink.write(piece)
                self._on_write()
        row_group = describe_row_group(
            self._template.leaves,
            table,
            extremes,
            stored,
            codec=self._codec,
            rows=plan.batch.rows,
            position=self._position,
        )
        self._row_groups.append(row_group)
        self._rows += plan.batch.rows
        self._position += stored.data.nbytes
