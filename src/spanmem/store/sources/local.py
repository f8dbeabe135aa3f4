"""The row sources that need no other rank: rows in memory, and rows in mapped files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.rows import (
    NO_ROWS,
    RowChunk,
    StridedRows,
    bucket_ids,
    download_array,
    move,
    upload,
)
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.base import RowByteRange

# Bucketing the ids pays only for so many of them, into so much host memory.
_MIN_IDS_TO_BUCKET = 1 << 13
_MIN_BYTES_TO_BUCKET = 64 << 20
# After so many rows or bytes, the pages of a mapped file are unmapped again.
_DISK_ROWS_PER_PASS = 1 << 11
_DISK_BYTES_PER_PASS = 32 << 20


class MemoryRowSource:
    """A `RowSource` over device or host memory. It keeps its regions and chunk table alive."""

    def __init__(
        self, rows: StridedRows, regions: Sequence[Region], chunk_table: object = None
    ) -> None:
        self.direct = self.rows = rows
        self._regions = regions
        self._chunk_table = chunk_table
        is_large = rows.length * rows.stride >= _MIN_BYTES_TO_BUCKET
        self.prefers_bucketed_ids = is_large and any(each.location == "cpu" for each in regions)
        """Whether a GPU reads it faster by ids that `bucket_ids` has put roughly in order."""

    def read(
        self,
        scratch: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        byte_range: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        rows = self.rows.shifted(byte_range.offset)
        out_ids = 0
        bucketed = self._is_worth_bucketing(scratch, count)
        if bucketed:
            ids, out_ids = bucket_ids(scratch, count, rows, ids, 0)
        move(
            scratch,
            count,
            rows,
            out,
            byte_range.width,
            source_ids=ids,
            target_ids=out_ids,
            fill=fill,
            bucketed=bucketed,
        )

    def write(
        self, scratch: ScratchSpace, count: int, ids: int, rows: StridedRows, row_ids: int = 0
    ) -> None:
        bucketed = self._is_worth_bucketing(scratch, count)
        if bucketed:
            ids, row_ids = bucket_ids(scratch, count, self.rows, ids, row_ids)
        move(
            scratch,
            count,
            rows,
            self.rows,
            self.rows.stride,
            source_ids=row_ids,
            target_ids=ids,
            bucketed=bucketed,
        )

    def _is_worth_bucketing(self, scratch: ScratchSpace, count: int) -> bool:
        return scratch.gpu is not None and self.prefers_bucketed_ids and count >= _MIN_IDS_TO_BUCKET


class DiskRowSource:
    """A `RowSource` over mapped files. Only the CPU can reach them, so calls wait for the GPU."""

    direct = None

    def __init__(
        self, rows: StridedRows, regions: Sequence[Region], chunk_table: object = None
    ) -> None:
        self.rows = rows
        self._regions = regions
        self._chunk_table = chunk_table

    def read(
        self,
        scratch: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        byte_range: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        sorted_ids, items = self._sorted_on_host(scratch, count, ids)
        width = byte_range.width
        rows = self.rows.shifted(byte_range.offset)
        if fill and len(items) < count:
            move(scratch, count, NO_ROWS, out, width, fill=True)
        if scratch.gpu is None:
            self._move_on_host(scratch, rows, sorted_ids, out, items, width)
            return
        staged = _pinned_rows(scratch, len(items), width)
        self._move_on_host(scratch, rows, sorted_ids, staged, np.arange(len(items)), width)
        move(scratch, len(items), staged, out, width, target_ids=upload(scratch, items))

    def write(
        self, scratch: ScratchSpace, count: int, ids: int, rows: StridedRows, row_ids: int = 0
    ) -> None:
        sorted_ids, items = self._sorted_on_host(scratch, count, ids)
        width = self.rows.stride
        if row_ids:
            items = download_array(scratch, row_ids, count, np.int64)[items]
        if scratch.gpu:
            staged = _pinned_rows(scratch, len(items), width)
            move(scratch, len(items), rows, staged, width, source_ids=upload(scratch, items))
            scratch.wait()
            rows = staged
            items = np.arange(len(items))
        self._move_on_host(scratch, rows, items, self.rows, sorted_ids, width)

    def _sorted_on_host(self, scratch: ScratchSpace, count: int, ids: int) -> tuple[Array, Array]:
        """Return the ids that name a row, sorted so that each page is met once, and their items."""
        host_ids = download_array(scratch, ids, count, np.int64)
        first = self.rows.first
        items = np.flatnonzero((host_ids >= first) & (host_ids < first + self.rows.length))
        items = items[np.argsort(host_ids[items])]
        return host_ids[items], items

    def _move_on_host(
        self,
        scratch: ScratchSpace,
        source: StridedRows,
        source_ids: Array,
        target: StridedRows,
        target_ids: Array,
        width: int,
    ) -> None:
        per_pass = max(min(_DISK_ROWS_PER_PASS, _DISK_BYTES_PER_PASS // max(width, 1)), 1)
        for start in range(0, len(source_ids), per_pass):
            stop = min(start + per_pass, len(source_ids))
            with scratch.on_host() as host:
                move(
                    host,
                    stop - start,
                    source,
                    target,
                    width,
                    source_ids=host.adopt(source_ids[start:stop]),
                    target_ids=host.adopt(target_ids[start:stop]),
                )
            for region in self._regions:
                region.drop_mapped_pages()


def _pinned_rows(scratch: ScratchSpace, count: int, width: int) -> StridedRows:
    return StridedRows.packed(scratch.take_pinned(count * width), width=width, count=count)


def source_over(
    runtime: Runtime, regions: Sequence[Region], chunks: list[RowChunk], stride: int, ids: range
) -> MemoryRowSource | DiskRowSource:
    """Return a source for the rows of ``ids``, which lie in some chunks of ``regions``."""
    source_class = DiskRowSource if regions[0].location == "disk" else MemoryRowSource
    rows = StridedRows(origin=chunks[0].origin, stride=stride, first=ids.start, length=len(ids))
    is_contiguous = all(chunk.origin == rows.origin for chunk in chunks)
    if is_contiguous:
        return source_class(rows, regions)

    host_table = np.array(chunks, np.int64)
    table: Any = host_table
    address = arrays.address_of(host_table)
    gpu = runtime.gpu
    if gpu and source_class is MemoryRowSource:
        table = Region.private(runtime, "cuda", host_table.nbytes)
        gpu.copy(table.address, address, host_table.nbytes, gpu.default_stream)
        gpu.default_stream.synchronize()
        address = table.address
    rows = rows._replace(origin=0, chunks=address, chunk_count=len(chunks))
    return source_class(rows, regions, table)
