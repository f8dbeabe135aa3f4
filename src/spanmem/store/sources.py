"""Where rows are read from and written to, whatever lies behind."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.manager import Manager
from spanmem.memory.regions import Region
from spanmem.store.repeats import Repeats
from spanmem.store.rows import Rows, chunk_table, download, in_order, move, scratch_rows, upload
from spanmem.store.step import Step

_WORTH_ORDERING_IDS, _WORTH_ORDERING_BYTES = 1 << 13, 64 << 20
_DISK_ROWS, _DISK_BYTES = 1 << 11, 32 << 20


class Span(NamedTuple):
    """Some bytes of each row."""

    offset: int
    width: int


class Source(Protocol):
    """Ids are 64-bit, and each is one of its rows' or negative."""

    @property
    def direct(self) -> Rows | None:
        """Its rows, if kernels can reach them."""

    def read(
        self, step: Step, count: int, ids: int, out: Rows, span: Span, *, fill: bool = True
    ) -> None:
        """Item i goes to row i. For a negative id that is zeros if ``fill``, and else untouched."""

    def write(self, step: Step, count: int, ids: int, rows: Rows, picks: int = 0) -> None:
        """Item i brings a whole row, the one that ``picks`` names. Ids must be distinct."""


class InMemory:
    """Rows on the device or in host memory. ``kept`` is what they need to stay valid."""

    def __init__(self, rows: Rows, regions: Sequence[Region], kept: object = None) -> None:
        self.direct = self.rows = rows
        self._regions, self._kept = regions, kept
        large = rows.length * rows.stride >= _WORTH_ORDERING_BYTES
        self.far = large and any(region.location == "cpu" for region in regions)

    def read(
        self, step: Step, count: int, ids: int, out: Rows, span: Span, *, fill: bool = True
    ) -> None:
        rows, picks = self.rows.shifted(span.offset), 0
        if far := self._is_worth_ordering(step, count):
            ids, picks = in_order(step, count, rows, ids, 0)
        move(step, count, (rows, ids), (out, picks), span.width, fill=fill, far=far)

    def write(self, step: Step, count: int, ids: int, rows: Rows, picks: int = 0) -> None:
        if far := self._is_worth_ordering(step, count):
            ids, picks = in_order(step, count, self.rows, ids, picks)
        move(step, count, (rows, picks), (self.rows, ids), self.rows.stride, far=far)

    def _is_worth_ordering(self, step: Step, count: int) -> bool:
        return step.gpu is not None and self.far and count >= _WORTH_ORDERING_IDS


class OnDisk:
    """Rows in mapped files, which only the CPU reads. Its calls wait for the GPU."""

    direct = None

    def __init__(self, rows: Rows, regions: Sequence[Region], kept: object = None) -> None:
        self.rows, self._regions, self._kept = rows, regions, kept

    def read(
        self, step: Step, count: int, ids: int, out: Rows, span: Span, *, fill: bool = True
    ) -> None:
        wanted, items = self._on_host(step, count, ids)
        width, rows = span.width, self.rows.shifted(span.offset)
        if fill and len(items) < count:
            move(step, count, (Rows(0, 0, 0, 0), 0), (out, 0), width, fill=True)
        if step.gpu is None:
            self._move(step, (rows, wanted), (out, items), width)
            return
        staged = Rows(step.take_pinned(len(items) * width), width, 0, len(items))
        self._move(step, (rows, wanted), (staged, np.arange(len(items))), width)
        move(step, len(items), (staged, 0), (out, upload(step, items)), width)

    def write(self, step: Step, count: int, ids: int, rows: Rows, picks: int = 0) -> None:
        wanted, items = self._on_host(step, count, ids)
        width = self.rows.stride
        if picks:
            items = arrays.view(download(step, picks, 8 * count), 8 * count).view(np.int64)[items]
        if step.gpu:
            staged = Rows(step.take_pinned(len(items) * width), width, 0, len(items))
            move(step, len(items), (rows, upload(step, items)), (staged, 0), width)
            step.wait()
            rows, items = staged, np.arange(len(items))
        self._move(step, (rows, items), (self.rows, wanted), width)

    def _on_host(self, step: Step, count: int, ids: int) -> tuple[Array, Array]:
        """The ids that are there, in order so that each page is met once, and their items."""
        every = arrays.view(download(step, ids, 8 * count), 8 * count).view(np.int64)
        first = self.rows.first
        items = np.flatnonzero((every >= first) & (every < first + self.rows.length))
        items = items[np.argsort(every[items])]
        return every[items], items

    def _move(
        self, step: Step, source: tuple[Rows, Array], target: tuple[Rows, Array], width: int
    ) -> None:
        most = max(min(_DISK_ROWS, _DISK_BYTES // max(width, 1)), 1)
        for at in range(0, len(source[1]), most):
            with step.on_host() as host:
                ends = [(rows, host.adopt(ids[at : at + most])) for rows, ids in (source, target)]
                move(host, min(most, len(source[1]) - at), ends[0], ends[1], width)
            for region in self._regions:
                region.loosen()


def source_over(
    memory: Manager,
    regions: Sequence[Region],
    pieces: list[tuple[int, int]],
    stride: int,
    ids: range,
) -> InMemory | OnDisk:
    """``pieces`` has the first id and the address of each run of rows."""
    kind = OnDisk if regions[0].location == "disk" else InMemory
    table = chunk_table(pieces, stride)
    if len({origin for _, origin in table}) == 1:
        return kind(Rows(table[0][1], stride, ids.start, len(ids)), regions)
    words = np.array(table, np.int64)
    kept: Any
    if memory.gpu is None or kind is OnDisk:
        address, kept = arrays.address_of(words), words
    else:
        kept = Region.private(memory, "cuda", words.nbytes)
        address = kept.address
        memory.gpu.copy(address, arrays.address_of(words), words.nbytes, memory.gpu.home)
        memory.gpu.home.synchronize()
    return kind(Rows(0, stride, ids.start, len(ids), address, len(table)), regions, kept)


class Edit:
    """The leaders' ``rows``, with their ids, for a kernel to change in place or as a copy."""

    def __init__(self, step: Step, source: Source, repeats: Repeats, width: int) -> None:
        self._step, self._source, self._ids = step, source, 0
        if source.direct:
            self.rows = source.direct, repeats.ids
            return
        self._ids, self.rows = repeats.distinct(), (scratch_rows(step, repeats.count, width), 0)
        source.read(step, repeats.count, self._ids, self.rows[0], Span(0, width), fill=False)

    def finish(self) -> None:
        if not self._source.direct:
            self._source.write(self._step, self.rows[0].length, self._ids, self.rows[0])
