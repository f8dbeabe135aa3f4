"""The interface of a row source, and a way to change the rows of any source."""

from typing import NamedTuple, Protocol

from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.rows import StridedRows, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update.structs import IndexedRows


class RowByteRange(NamedTuple):
    """The ``width`` bytes of each row that start ``offset`` bytes in."""

    offset: int
    width: int


class RowSource(Protocol):
    """A RowSource reads and writes rows by their ids, on the scratch space's stream.

    ``ids`` is the address of ``count`` 64-bit ids. Each names one of its rows, or is negative.
    """

    @property
    def direct(self) -> StridedRows | None:
        """The rows themselves, if kernels can reach them."""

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
        """Copy item i's bytes to row i of ``out``. A negative id gives zeros only if ``fill``."""

    def write(
        self, scratch: ScratchSpace, count: int, ids: int, rows: StridedRows, row_ids: int = 0
    ) -> None:
        """Replace whole rows, whose ids must be distinct.

        Item i brings row i of ``rows``, or with ``row_ids`` the one that those name.
        """


class RowEdit:
    """A RowEdit lets a kernel change the rows of some ids' representatives in any source.

    Where kernels cannot reach the source, ``rows`` are copies, which `write_back` stores.
    """

    def __init__(
        self, scratch: ScratchSpace, source: RowSource, ids: DedupedIds, width: int
    ) -> None:
        self._scratch = scratch
        self._source = source
        if source.direct:
            self.rows = IndexedRows(rows=source.direct, ids=ids.ids)
            return
        self._ids = ids.mask_duplicates()
        copies = scratch_rows(scratch, ids.count, width)
        source.read(scratch, ids.count, self._ids, copies, RowByteRange(0, width), fill=False)
        self.rows = IndexedRows(rows=copies)

    def write_back(self) -> None:
        if not self._source.direct:
            copies = self.rows.rows
            self._source.write(self._scratch, copies.length, self._ids, copies)
