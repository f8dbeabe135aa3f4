"""Decodes column chunks that are too large for one batch, a range of rows at a time.

A batch reads just the pages that hold its rows, and their dictionaries. So a page that two batches
share is decoded twice, and the kernels keep a different part of it each time.
"""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from spanmem.device import arrays
from spanmem.io.parquet.decoder.chunks import concatenated_ranges
from spanmem.io.parquet.decoder.costs import range_costs
from spanmem.io.parquet.decoder.faults import FAULTS
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.io.parquet.decoder.measuring import BatchPages, LoadedPages
from spanmem.io.parquet.decoder.page_listing import TooLarge
from spanmem.io.parquet.decoder.page_ranges import PageIndex
from spanmem.io.parquet.decoder.paged_file import PagedFile
from spanmem.io.parquet.scratch import copied_table
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints
from spanmem.table.record_batch import RecordBatch

_USUAL_SHARE = 0.9
"""The part of the batch limit that a range is planned for, since its size is only estimated."""


def read_row_ranges(
    file: PagedFile, index: PageIndex, costs: Ints
) -> Generator[RecordBatch, None, None]:
    """Yield all rows of some chunks, given their pages and the scratch space that each takes."""
    pages = _PagesByRow(file, index, costs)
    total_rows, max_bytes = index.chunks.total_rows, file.limits.batch_bytes
    start, max_rows, share = 0, total_rows, _USUAL_SHARE
    while start < total_rows:
        end = pages.end_of_range(start, max_rows, share * max_bytes)
        while not (taken := pages.try_range(start, end)):
            # A dictionary's entries have made more text than the headers state. Expect that again.
            end = start + (end - start) // 2
            share = pages.estimated_bytes(start, end) / max_bytes
        if taken[0].stored_bytes < max_bytes // 4:
            share = min(2 * share, _USUAL_SHARE)
        start, max_rows = end, 8 * (end - start)
        yield taken.pop()  # so that no local keeps the batch alive meanwhile


def _load(work: Work, file: PagedFile, index: PageIndex) -> LoadedPages:
    """Read the bodies of some pages, and put their headers where the kernels reach them."""
    positions = index.headers["position"]
    bodies = file.load(work, positions, positions + index.stored_bytes)
    first_header = arrays.address_of(copied_table(work, index.headers))
    headers = first_header + np.arange(len(index)) * structs.PAGE_HEADER.itemsize
    return LoadedPages(index, headers, origins=bodies - positions)


def measure_in_rounds(file: PagedFile, index: PageIndex, fields: list[str]) -> Ints:
    """Measure any number of pages within the limits. Return a row for each of these ``fields``."""
    found = np.zeros((len(fields), len(index)), np.int64)
    if not len(index):
        return found

    def measure(numbers: Ints, work: Work) -> None:
        pages = BatchPages(work, _load(work, file, index.take(numbers)), file.limits)
        pages.wait_for_totals()
        table = pages.fetch()
        found[:, numbers] = [table[name] for name in fields]

    costs = range_costs(index, file.limits)
    rounds = (costs.cumsum() - costs) // (file.limits.scratch_bytes // 2)
    for numbers in np.split(np.arange(len(index)), np.flatnonzero(np.diff(rounds)) + 1):
        file.run(partial(measure, numbers))
    return found


def _count_rows(file: PagedFile, index: PageIndex) -> tuple[Ints, Ints]:
    """Return how many rows begin in each page, and whether it first continues an earlier row.

    The header of a page of lists does not say, so those pages are measured.
    """
    rows, continues_row = index.data_values.copy(), np.zeros(len(index), np.int64)
    chunks = index.chunks
    is_list = chunks.leaves.records["max_repetition"] > 0
    numbers = np.flatnonzero(is_list[index.leaf] & ~index.is_dictionary)
    found = measure_in_rounds(file, index.take(numbers), ["rows", "continues_row"])
    rows[numbers], continues_row[numbers] = found
    chunk_rows = np.add.reduceat(rows, index.chunk.searchsorted(np.arange(len(chunks))))
    chunks.require(chunk_rows == chunks.rows, FAULTS[structs.BAD_ROW_COUNT])
    return rows, continues_row


class _PagesByRow:
    """Finds the pages that hold a range of rows, and decodes that range."""

    def __init__(self, file: PagedFile, index: PageIndex, costs: Ints) -> None:
        self._file = file
        self._index = index
        chunks = index.chunks
        self._rows, continues_row = _count_rows(file, index)
        self._first_rows = index.before_in_leaf(self._rows)
        self._costs = costs
        values, plain_bytes = index.headers["values"], index.headers["plain_bytes"]
        self._sizes = chunks.leaves.decoded_bytes(index.leaf, values, plain_bytes)

        # With each leaf's rows numbered after those of the leaf before, one search serves all.
        self._data_pages = np.flatnonzero(~index.is_dictionary)
        self._leaf_bases = np.arange(len(chunks.leaves)) * chunks.total_rows
        first_keys = self._leaf_bases[index.leaf] + self._first_rows
        self._start_keys = (first_keys - continues_row)[self._data_pages]
        self._end_keys = (first_keys + self._rows)[self._data_pages]

        first_of_chunk = index.chunk.searchsorted(index.chunk)
        has_dictionary = index.have(structs.HOLDS_CODES) & index.is_dictionary[first_of_chunk]
        self._dictionaries = np.where(has_dictionary, first_of_chunk, np.arange(len(index)))
        """The number of each page's dictionary page, or else its own."""

    def _pages_of(self, start: int, end: int) -> Ints:
        """Return the numbers of the pages that hold some rows, and of their dictionaries."""
        firsts = self._end_keys.searchsorted(self._leaf_bases + start, "right")
        ends = self._start_keys.searchsorted(self._leaf_bases + end, "left")
        numbers = self._data_pages[concatenated_ranges(firsts, ends - firsts)]
        return np.union1d(numbers, self._dictionaries[numbers])

    def estimated_bytes(self, start: int, end: int) -> float:
        """Estimate the decoded size of some rows, as their share of each page's."""
        numbers = self._pages_of(start, end)
        rows, first_rows = self._rows[numbers], self._first_rows[numbers]
        kept = np.minimum(first_rows + rows, end) - np.maximum(first_rows, start)
        return float((self._sizes[numbers] * np.maximum(kept, 0) / np.maximum(rows, 1)).sum())

    def end_of_range(self, start: int, max_rows: int, max_bytes: float) -> int:
        """Return, to within a tenth, where the rows from ``start`` must end to keep the limits."""
        low, high = start + 1, min(start + max_rows, self._index.chunks.total_rows)
        end = high
        while high - low > (low - start) // 10:
            cost = self._costs[self._pages_of(start, end)].sum()
            fits = cost <= self._file.limits.scratch_bytes
            if fits and self.estimated_bytes(start, end) <= max_bytes:
                low = end
            else:
                high = end - 1
            end = (low + high + 1) // 2
        return low

    def try_range(self, start: int, end: int) -> list[RecordBatch]:
        """Return a list of the batch of some rows, or an empty one if that is too large."""
        numbers = self._pages_of(start, end)
        first_rows = self._first_rows[numbers]
        end_rows = (first_rows + self._rows[numbers]).clip(start, end)

        def load(work: Work) -> LoadedPages:
            return replace(
                _load(work, self._file, self._index.take(numbers)),
                expected_end_rows=end_rows - start,
                first_kept_rows=start - first_rows,
                end_kept_rows=end - first_rows,
            )

        try:
            return [self._file.decode(load, self._index.chunks.leaves, end - start)]
        except TooLarge:
            return []
