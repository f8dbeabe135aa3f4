"""Lists the pages of column chunks, by having a kernel walk their headers."""

from collections.abc import Callable

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.decoder.chunks import ColumnChunks, concatenated_ranges
from spanmem.io.parquet.decoder.kernels import KERNELS
from spanmem.io.parquet.decoder.kernels.structs import CHUNK_WINDOW, PAGE_HEADER
from spanmem.io.parquet.decoder.page_index import MALFORMED_HEADER, PageIndex
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

LoadRanges = Callable[[Work, Ints, Ints], Ints]
"""A function that reads the file's ranges from some starts to some ends, and gives addresses."""
RunOperator = Callable[[Callable[[Work], None]], None]

_MIN_WINDOW_BYTES = 64 << 10
_MAX_HEADER_BYTES = 16 << 20  # pyarrow's limit too
_USUAL_PAGE_VALUES = 8192  # fewer than most have, for a guess at the number of pages
_USUAL_PAGE_BYTES = 128 << 10


class TooLarge(Exception):
    """The pages that were asked for would take more memory at once than was allowed."""


class PageLister:
    """Builds the page index of some chunks, from windows that move through each."""

    def __init__(self, chunks: ColumnChunks, max_table_bytes: int) -> None:
        self._chunks = chunks
        self._max_pages = max(max_table_bytes // PAGE_HEADER.itemsize, 1)
        self._positions = chunks.starts.copy()
        self._values_left = chunks.values.copy()
        self._found: list[Records] = []

    def list_whole(self, work: Work, addresses: Ints) -> PageIndex:
        """List chunks that have been loaded whole."""
        chunks = self._chunks
        self._list_windows(work, np.arange(len(chunks)), addresses, chunks.ends - chunks.starts)
        return self._finish()

    def list_in_windows(self, run: RunOperator, load: LoadRanges, max_bytes: int) -> PageIndex:
        """List chunks of any size, loading about ``max_bytes`` of them in each operator."""
        chunks = self._chunks
        window_bytes = np.full(len(chunks), max(max_bytes // len(chunks), _MIN_WINDOW_BYTES))
        while (self._values_left > 0).any():
            unfinished = np.flatnonzero(self._values_left > 0)
            bytes_left = chunks.ends[unfinished] - self._positions[unfinished]
            chunks.require(bytes_left > 0, MALFORMED_HEADER, unfinished)
            sizes = np.minimum(window_bytes[unfinished], bytes_left)
            count = max(int(sizes.cumsum().searchsorted(max_bytes, "right")), 1)
            chosen, sizes = unfinished[:count], sizes[:count]
            starts = self._positions[chosen]

            def operation(
                work: Work, chosen: Ints = chosen, starts: Ints = starts, sizes: Ints = sizes
            ) -> None:
                self._list_windows(work, chosen, load(work, starts, starts + sizes), sizes)

            run(operation)

            # Statistics can make a header longer than its window.
            is_stuck = self._positions[chosen] == starts
            can_grow = sizes < np.minimum(bytes_left[:count], _MAX_HEADER_BYTES)
            chunks.require(~is_stuck | can_grow, MALFORMED_HEADER, chosen)
            window_bytes[chosen[is_stuck]] *= 4
        return self._finish()

    def _list_windows(self, work: Work, chosen: Ints, addresses: Ints, sizes: Ints) -> None:
        """List the pages whose headers lie in a window of each ``chosen`` chunk, and move on."""
        values_left = self._values_left[chosen]
        by_values = np.minimum(values_left // _USUAL_PAGE_VALUES, sizes // 16)
        capacities = 3 + np.minimum(by_values + sizes // _USUAL_PAGE_BYTES, 1024)
        while True:
            if capacities.sum() > self._max_pages:
                raise TooLarge
            firsts = capacities.cumsum() - capacities
            headers = work.host_array(int(capacities.sum()), PAGE_HEADER)
            windows = work.host_array(len(chosen), CHUNK_WINDOW)
            windows["data"] = addresses
            windows["nbytes"] = sizes
            windows["values_left"] = values_left
            windows["headers"] = arrays.address_of(headers) + firsts * PAGE_HEADER.itemsize
            windows["capacity"] = capacities
            windows["page_count"] = windows["listed_bytes"] = 0
            table = arrays.address_of(windows)
            KERNELS.run(work, "list_pages", len(windows), table, tile=1, threads=1)
            work.synchronize()
            counts = windows["page_count"].copy()
            if (counts < capacities).all():
                break
            capacities = counts + 1

        found = headers.take(concatenated_ranges(firsts, counts))
        found["chunk"] = chosen.repeat(counts)
        found["position"] += self._positions[found["chunk"]]
        self._found.append(found)
        self._positions[chosen] += windows["listed_bytes"]
        self._values_left[chosen] = windows["values_left"]

    def _finish(self) -> PageIndex:
        self._chunks.require(self._values_left <= 0, MALFORMED_HEADER)
        self._chunks.require(self._values_left == 0, "has more values than its footer states")
        found = self._found[0]
        if len(self._found) > 1:
            found = np.concatenate(self._found)
            found = found.take(found["chunk"].argsort(kind="stable"))
        headers = np.ascontiguousarray(found.view(np.int64).reshape(len(found), -1).T)
        index = PageIndex(self._chunks, headers)
        index.check()
        return index
