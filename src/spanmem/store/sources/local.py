"""Where rows are read from and written to, whatever lies behind."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.rows import (
    StridedRows,
    bucket_ids,
    chunk_table,
    download,
    move,
    scratch_rows,
    upload,
)
from spanmem.store.kernels.scratch import ScratchSpace

_WORTH_ORDERING_IDS, _WORTH_ORDERING_BYTES = 1 << 13, 64 << 20
_DISK_ROWS, _DISK_BYTES = 1 << 11, 32 << 20


class RowByteRange(NamedTuple):
    """Some bytes of each row."""

    offset: int
    width: int


class RowSource(Protocol):
    """Ids are 64-bit, and each is one of its rows' or negative."""

    @property
    def direct(self) -> StridedRows | None:
        """Its rows, if kernels can reach them."""

    def read(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        span: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        """Item i goes to row i. For a negative id that is zeros if ``fill``, and else untouched."""

    def write(
        self, step: ScratchSpace, count: int, ids: int, rows: StridedRows, picks: int = 0
    ) -> None:
        """Item i brings a whole row, the one that ``picks`` names. Ids must be distinct."""


class MemoryRowSource:
    """Rows on the device or in host memory. ``kept`` is what they need to stay valid."""

    def __init__(self, rows: StridedRows, regions: Sequence[Region], kept: object = None) -> None:
        self.direct = self.rows = rows
        self._regions, self._kept = regions, kept
        large = rows.length * rows.stride >= _WORTH_ORDERING_BYTES
        self.far = large and any(region.location == "cpu" for region in regions)

    def read(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        span: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        rows, picks = self.rows.shifted(span.offset), 0
        if far := self._is_worth_ordering(step, count):
            ids, picks = bucket_ids(step, count, rows, ids, 0)
        move(step, count, (rows, ids), (out, picks), span.width, fill=fill, far=far)

    def write(
        self, step: ScratchSpace, count: int, ids: int, rows: StridedRows, picks: int = 0
    ) -> None:
        if far := self._is_worth_ordering(step, count):
            ids, picks = bucket_ids(step, count, self.rows, ids, picks)
        move(step, count, (rows, picks), (self.rows, ids), self.rows.stride, far=far)

    def _is_worth_ordering(self, step: ScratchSpace, count: int) -> bool:
        return step.gpu is not None and self.far and count >= _WORTH_ORDERING_IDS


class DiskRowSource:
    """Rows in mapped files, which only the CPU reads. Its calls wait for the GPU."""

    direct = None

    def __init__(self, rows: StridedRows, regions: Sequence[Region], kept: object = None) -> None:
        self.rows, self._regions, self._kept = rows, regions, kept

    def read(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        span: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        wanted, items = self._on_host(step, count, ids)
        width, rows = span.width, self.rows.shifted(span.offset)
        if fill and len(items) < count:
            move(step, count, (StridedRows(0, 0, 0, 0), 0), (out, 0), width, fill=True)
        if step.gpu is None:
            self._move(step, (rows, wanted), (out, items), width)
            return
        staged = StridedRows(step.take_pinned(len(items) * width), width, 0, len(items))
        self._move(step, (rows, wanted), (staged, np.arange(len(items))), width)
        move(step, len(items), (staged, 0), (out, upload(step, items)), width)

    def write(
        self, step: ScratchSpace, count: int, ids: int, rows: StridedRows, picks: int = 0
    ) -> None:
        wanted, items = self._on_host(step, count, ids)
        width = self.rows.stride
        if picks:
            items = arrays.view(download(step, picks, 8 * count), 8 * count).view(np.int64)[items]
        if step.gpu:
            staged = StridedRows(step.take_pinned(len(items) * width), width, 0, len(items))
            move(step, len(items), (rows, upload(step, items)), (staged, 0), width)
            step.wait()
            rows, items = staged, np.arange(len(items))
        self._move(step, (rows, items), (self.rows, wanted), width)

    def _on_host(self, step: ScratchSpace, count: int, ids: int) -> tuple[Array, Array]:
        """The ids that are there, in order so that each page is met once, and their items."""
        every = arrays.view(download(step, ids, 8 * count), 8 * count).view(np.int64)
        first = self.rows.first
        items = np.flatnonzero((every >= first) & (every < first + self.rows.length))
        items = items[np.argsort(every[items])]
        return every[items], items

    def _move(
        self,
        step: ScratchSpace,
        source: tuple[StridedRows, Array],
        target: tuple[StridedRows, Array],
        width: int,
    ) -> None:
        most = max(min(_DISK_ROWS, _DISK_BYTES // max(width, 1)), 1)
        for at in range(0, len(source[1]), most):
            with step.on_host() as host:
                ends = [(rows, host.adopt(ids[at : at + most])) for rows, ids in (source, target)]
                move(host, min(most, len(source[1]) - at), ends[0], ends[1], width)
            for region in self._regions:
                region.drop_mapped_pages()


def source_over(
    runtime: Runtime,
    regions: Sequence[Region],
    pieces: list[tuple[int, int]],
    stride: int,
    ids: range,
) -> MemoryRowSource | DiskRowSource:
    """``pieces`` has the first id and the address of each run of rows."""
    kind = DiskRowSource if regions[0].location == "disk" else MemoryRowSource
    table = chunk_table(pieces, stride)
    if len({origin for _, origin in table}) == 1:
        return kind(StridedRows(table[0][1], stride, ids.start, len(ids)), regions)
    words = np.array(table, np.int64)
    kept: Any
    if runtime.gpu is None or kind is DiskRowSource:
        address, kept = arrays.address_of(words), words
    else:
        kept = Region.private(runtime, "cuda", words.nbytes)
        address = kept.address
        runtime.gpu.copy(
            address, arrays.address_of(words), words.nbytes, runtime.gpu.default_stream
        )
        runtime.gpu.default_stream.synchronize()
    return kind(StridedRows(0, stride, ids.start, len(ids), address, len(table)), regions, kept)


class RowEdit:
    """The leaders' ``rows``, with their ids, for a kernel to change in place or as a copy."""

    def __init__(
        self, step: ScratchSpace, source: RowSource, repeats: DedupedIds, width: int
    ) -> None:
        self._step, self._source, self._ids = step, source, 0
        if source.direct:
            self.rows = source.direct, repeats.ids
            return
        self._ids, self.rows = repeats.distinct(), (scratch_rows(step, repeats.count, width), 0)
        source.read(
            step, repeats.count, self._ids, self.rows[0], RowByteRange(0, width), fill=False
        )

    def finish(self) -> None:
        if not self._source.direct:
            self._source.write(self._step, self.rows[0].length, self._ids, self.rows[0])
