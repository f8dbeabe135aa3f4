"""Decodes runs of row groups that lie apart, in one file or in several, as one batch.

A batch costs the host about the same whatever its size. So a table of many small files, or one
that pruning has left in pieces, is read as if its row groups followed each other in one file.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spanmem.io.filesystems.disk_reads import FILE_STRIDE, DiskFile, DiskFiles
from spanmem.io.parquet.decoder.chunks import ColumnChunks
from spanmem.io.parquet.decoder.leaves import leaf_table_of
from spanmem.io.parquet.decoder.page_decoder import decode_whole
from spanmem.io.parquet.decoder.page_listing import TooLarge
from spanmem.io.parquet.decoder.paged_file import PagedFile
from spanmem.io.parquet.metadata.footer import ParquetFooter
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.parquet.reader.read_state import ParquetReadState
from spanmem.io.parquet.reader.row_groups import RowGroupReader
from spanmem.table.layout import Ints
from spanmem.table.record_batch import RecordBatch

MAX_JOINED_FILES = 32
"""The most files of one batch, all of which are open while it is read."""
_DECODED_FIELDS = ("total_compressed_size", "total_uncompressed_size", "codec", "num_values")


def read_joined(
    state: ParquetReadState, runs: Sequence[RowGroupReader]
) -> Iterator[pa.RecordBatch | RecordBatch]:
    """Yield the rows of some runs on local disks, as one batch if the kernels can make that."""
    taken = []
    # Read apart, the runs are divided further, left to pyarrow, or named in an error.
    with suppress(TooLarge, pa.ArrowInvalid):
        if len(runs) > 1 and _are_stored_alike([run.opened for run in runs]):
            taken.append(_decode(state, runs))
    if taken:
        yield taken.pop()  # so that no local keeps the batch alive meanwhile
        return
    for run in runs:
        yield from run.read()


def _are_stored_alike(files: Sequence[OpenParquetFile]) -> bool:
    """Say whether the kernels decode all needed columns, from the same leaves of each file."""
    first = files[0]
    columns, _ = first.paged_columns()
    leaves = len(first.footer().leaves)
    return len(columns) == len(first.needed) and all(
        file.paged_columns()[0] == columns and len(file.footer().leaves) == leaves for file in files
    )


def _decode(state: ParquetReadState, runs: Sequence[RowGroupReader]) -> RecordBatch:
    assert state.loader and state.budget.kernel_limits
    state.check_not_stopped()
    numbers: dict[OpenParquetFile, list[int]] = {}
    for run in runs:
        numbers.setdefault(run.opened, []).extend(run.numbers)
    columns, _ = runs[0].opened.paged_columns()
    with ExitStack() as stack, state.turn():
        lanes = state.loader.lanes
        files = [stack.enter_context(closing(DiskFile(each.file, lanes))) for each in numbers]
        footer, file_ends = _joined_footer(numbers)
        file = PagedFile(
            runtime=state.runtime,
            loader=state.loader,
            limits=state.budget.kernel_limits,
            footer=footer,
            size=int(file_ends[-1]),
            reader=DiskFiles(files),
        )
        leaves = leaf_table_of(tuple(columns))
        return decode_whole(file, ColumnChunks(footer, file_ends, leaves, range(len(file_ends))))


def _joined_footer(numbers: dict[OpenParquetFile, list[int]]) -> tuple[ParquetFooter, Ints]:
    """Describe some files' row groups to the decoder, at their positions in `DiskFiles`.

    Also return where the file of each ends.
    """
    parts = [(file.footer(), np.array(own)) for file, own in numbers.items()]
    chunks = {
        name: np.concatenate([footer.chunks[name][own] for footer, own in parts])
        for name in ("start", *_DECODED_FIELDS)
    }
    counts = [len(own) for own in numbers.values()]
    file_starts = (np.arange(len(parts)) * FILE_STRIDE).repeat(counts)
    chunks["start"] += file_starts[:, None]
    file_ends = file_starts + np.repeat([each.file.size for each in numbers], counts)
    rows = [footer.rows[number] for footer, own in parts for number in own.tolist()]
    return replace(parts[0][0], rows=rows, chunks=chunks, memo={}), file_ends
