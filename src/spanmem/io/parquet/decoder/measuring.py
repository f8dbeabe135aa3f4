"""Decompresses the pages of a batch, and finds how many rows, slots and values each has."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.compression import decompression
from spanmem.io.parquet.compression.structs import STORED_PAGE, WRONG_CHECKSUM
from spanmem.io.parquet.decoder.costs import DecodingLimits
from spanmem.io.parquet.decoder.faults import FAULTS
from spanmem.io.parquet.decoder.kernels import KERNELS, structs
from spanmem.io.parquet.decoder.page_ranges import PageRanges
from spanmem.io.parquet.scratch import copied_table, starts_of, zeroed_table
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

_RANGES_A_BLOCK = 32
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class LoadedPages:
    """Ranges of pages in the compute tier, and the rows to keep of them. By default those are all.

    The addresses and rows have a value for each range, or one for all, as in `structs.PageRange`.
    """

    ranges: PageRanges
    headers: Ints
    origins: Ints
    expected_end_rows: Ints | int = -1
    """The row of the batch at which each range must end, or -1 if that is not known."""
    first_kept_rows: Ints | int = -1
    """The kept rows are counted within each page. Row -1 began in an earlier page."""
    end_kept_rows: Ints | int = _NO_LIMIT
    max_expanded_bytes: int = _NO_LIMIT
    """The scratch space that is left for values whose encoding stores each in pieces."""


class BatchPages:
    """The tables that describe a batch's pages to the kernels. They last until the work ends.

    Making one queues the pages' decompression and `measure_pages`. Call `wait_for_totals` next.

    ``table`` is the address of a `structs.Page` for each of ``count`` pages, in the compute tier.
    ``leaf_table`` and ``totals`` have a row for each leaf, in host memory that kernels reach.
    """

    def __init__(self, work: Work, loaded: LoadedPages, limits: DecodingLimits) -> None:
        self._work = work
        self.ranges = ranges = loaded.ranges
        page_bounds = np.append(0, ranges.page_counts.cumsum())
        self.first_pages: Ints = page_bounds[:-1]
        """The number of each range's first page."""
        self.count = int(page_bounds[-1])
        self.table = work.allocate(self.count * structs.PAGE.itemsize).address
        self.leaf_table = copied_table(work, ranges.chunks.leaves.records)

        self._first_page_of_leaf = page_bounds[ranges.first_of_leaf]
        self.totals = zeroed_table(work, len(self.leaf_table), structs.LEAF_TOTALS)
        self.totals["pages"] = self.addresses_of(self._first_page_of_leaf)
        self.totals["page_count"] = np.diff(self._first_page_of_leaf, append=self.count)

        stored = work.host_array(self.count, STORED_PAGE)
        self._describe(loaded, stored)
        self._verdicts = decompression.decompress(
            work,
            stored,
            codecs=set(np.flatnonzero(np.bincount(ranges.chunks.codecs[ranges.chunk])).tolist()),
            has_checksums=bool(ranges.have(structs.HAS_CHECKSUM).any()),
            max_scratch_bytes=limits.scratch_bytes // 2,
            max_host_bytes=limits.host_bytes,
        )
        self._has_checked_verdicts = False
        KERNELS.run(work, "measure_pages", self.count, self.table, tile=1)

    def addresses_of(self, numbers: Ints) -> Ints:
        """Return where some pages lie in the table."""
        return self.table + numbers * structs.PAGE.itemsize

    def wait_for_totals(self) -> None:
        """Update ``totals`` after the kernels queued so far. Raise if a page is damaged."""
        totals = self.totals
        KERNELS.run(self._work, "sum_pages", len(totals), arrays.address_of(totals), tile=1)
        self._work.synchronize()
        if not self._has_checked_verdicts:
            self._check_verdicts(self._verdicts())
            self._has_checked_verdicts = True
        if totals["fault"].any():
            leaf = np.flatnonzero(totals["fault"])[0]
            page = self._first_page_of_leaf[leaf] + totals["faulty_page"][leaf]
            raise self._damage(page, FAULTS[totals["fault"][leaf]])

    def fetch(self) -> Records:
        """Return a copy of the table in host memory. This waits for it."""
        copy: Records = self._work.host_array(self.count, structs.PAGE)
        sources, targets = np.array([self.table]), np.array([arrays.address_of(copy)])
        decompression.copy_pages(self._work, sources, targets, np.array([copy.nbytes]))
        self._work.synchronize()
        return copy

    def _describe(self, loaded: LoadedPages, stored: Records) -> None:
        """Queue `describe_pages`, which fills the table and that of the ``stored`` pages."""
        work, ranges = self._work, self.ranges
        scratch_bytes = int(ranges.scratch_bytes.sum())
        scratch = work.allocate(scratch_bytes).address if scratch_bytes else 0
        table = work.host_array(len(ranges), structs.PAGE_RANGE)
        table["leaf"] = arrays.address_of(self.leaf_table) + ranges.leaf * structs.LEAF.itemsize
        table["codec"] = ranges.chunks.codecs[ranges.chunk]
        table["headers"] = loaded.headers
        table["page_count"] = ranges.page_counts
        table["origin"] = loaded.origins
        table["scratch"] = scratch + starts_of(ranges.scratch_bytes)
        table["first_page"] = self.first_pages
        table["first_page_of_chunk"] = self.first_pages[ranges.chunk.searchsorted(ranges.chunk)]
        table["first_kept_row"] = loaded.first_kept_rows
        table["end_kept_row"] = loaded.end_kept_rows
        table["end_row"] = loaded.expected_end_rows
        tables = arrays.address_of(table), arrays.address_of(stored), self.table
        KERNELS.run(
            work,
            "describe_pages",
            len(ranges),
            *tables,
            tile=_RANGES_A_BLOCK,
            threads=_RANGES_A_BLOCK,
        )

    def _check_verdicts(self, verdicts: Ints) -> None:
        if not verdicts.any():
            return
        page = np.flatnonzero(verdicts)[0]
        if verdicts[page] == WRONG_CHECKSUM:
            raise self._damage(page, "has a page whose checksum is wrong")
        raise self._damage(page, "has a page that cannot be decompressed")

    def _damage(self, page: int, fault: str) -> pa.ArrowInvalid:
        page_range = self.first_pages.searchsorted(page, "right") - 1
        return self.ranges.chunks.damage(int(self.ranges.chunk[page_range]), fault)
