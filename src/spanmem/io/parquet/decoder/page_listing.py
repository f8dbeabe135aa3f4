"""Lists the pages of column chunks, by having a kernel walk and check their headers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.decoder.chunks import ColumnChunks, concatenated_ranges
from spanmem.io.parquet.decoder.faults import FAULTS
from spanmem.io.parquet.decoder.kernels import KERNELS
from spanmem.io.parquet.decoder.kernels.structs import BAD_HEADER, CHUNK_WINDOW, LEAF, PAGE_HEADER
from spanmem.io.parquet.decoder.page_ranges import PageIndex, PageRanges
from spanmem.io.parquet.scratch import copied_table, starts_of, zeroed_table
from spanmem.memory.buffer import Tier
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

LoadRanges = Callable[[Work, Ints, Ints], Ints]
"""A function that reads the file's ranges from some starts to some ends, and gives addresses."""
RunOperator = Callable[[Callable[[Work], None]], None]

_MIN_WINDOW_BYTES = 64 << 10
_MAX_HEADER_BYTES = 16 << 20  # pyarrow's limit too
_USUAL_PAGE_VALUES = 8192  # fewer than most have, for a guess at the number of pages
_USUAL_PAGE_BYTES = 128 << 10
_LARGE_PAGE_BYTES = 64 << 20


class TooLarge(Exception):
    """The pages that were asked for would take more memory at once than was allowed."""


class PageLister:
    """Lists the pages of some chunks once, from windows that move through each."""

    def __init__(self, chunks: ColumnChunks, max_table_bytes: int) -> None:
        self._chunks = chunks
        self._max_pages = max(max_table_bytes // PAGE_HEADER.itemsize, 1)
        self._positions = chunks.starts.copy()
        self._values_left = chunks.values.copy()
        self._page_counts = np.zeros(len(chunks), np.int64)
        # Some writers state a chunk's size loosely, so that counts only against a large page.
        self._max_plain_bytes = chunks.plain_bytes.clip(_LARGE_PAGE_BYTES, (1 << 31) - 1)

    def list_whole(self, work: Work, addresses: Ints) -> tuple[PageRanges, Ints]:
        """List chunks that have been loaded whole, as a range each.

        Also return the address of each range's headers, which stay in the compute tier.
        """
        chunks = self._chunks
        every, sizes = np.arange(len(chunks)), chunks.ends - chunks.starts
        windows = self._list_windows(work, every, addresses, sizes, work.memory.compute_tier)
        self._check_values()
        ranges = PageRanges(
            chunks=chunks,
            chunk=every,
            page_counts=self._page_counts,
            stored_bytes=sizes,
            scratch_bytes=windows["scratch_bytes"],
            data_values=chunks.values,
            dictionary_entries=windows["dictionary_entries"],
            dictionary_bytes=windows["dictionary_bytes"],
            traits=windows["traits"],
        )
        return ranges, windows["headers"]

    def list_in_windows(self, run: RunOperator, load: LoadRanges, max_bytes: int) -> PageIndex:
        """Index chunks of any size, loading about ``max_bytes`` of them in each operator."""
        chunks = self._chunks
        found_headers: list[Records] = []
        found_chunks: list[Ints] = []

        def operation(chosen: Ints, starts: Ints, sizes: Ints, work: Work) -> None:
            addresses = load(work, starts, starts + sizes)
            windows = self._list_windows(work, chosen, addresses, sizes, Tier.HOST)
            headers = _headers_of(windows)
            headers["position"] += starts.repeat(windows["page_count"])
            found_headers.append(headers)
            found_chunks.append(chosen.repeat(windows["page_count"]))

        window_bytes = np.full(len(chunks), max(max_bytes // len(chunks), _MIN_WINDOW_BYTES))
        while (self._values_left > 0).any():
            unfinished = np.flatnonzero(self._values_left > 0)
            bytes_left = chunks.ends[unfinished] - self._positions[unfinished]
            chunks.require(bytes_left > 0, FAULTS[BAD_HEADER], unfinished)
            sizes = np.minimum(window_bytes[unfinished], bytes_left)
            count = max(int(sizes.cumsum().searchsorted(max_bytes, "right")), 1)
            chosen, sizes = unfinished[:count], sizes[:count]
            starts = self._positions[chosen]
            run(partial(operation, chosen, starts, sizes))

            # Statistics can make a header longer than its window.
            is_stuck = self._positions[chosen] == starts
            can_grow = sizes < np.minimum(bytes_left[:count], _MAX_HEADER_BYTES)
            chunks.require(~is_stuck | can_grow, FAULTS[BAD_HEADER], chosen)
            window_bytes[chosen[is_stuck]] *= 4
        self._check_values()
        owners = np.concatenate(found_chunks)
        order = owners.argsort(kind="stable")
        return PageIndex(chunks, owners[order], np.concatenate(found_headers).take(order))

    def _list_windows(
        self, work: Work, chosen: Ints, addresses: Ints, sizes: Ints, tier: Tier
    ) -> Records:
        """List the pages whose headers lie in a window of each ``chosen`` chunk, and move on.

        Return the windows. The headers that those point to lie in ``tier``, until the work ends.
        """
        by_values = np.minimum(self._values_left[chosen] // _USUAL_PAGE_VALUES, sizes // 16)
        capacities = 3 + np.minimum(by_values + sizes // _USUAL_PAGE_BYTES, 1024)
        while True:
            total_capacity = int(capacities.sum())
            if total_capacity > self._max_pages:
                raise TooLarge
            headers = work.allocate(total_capacity * PAGE_HEADER.itemsize, tier)
            windows = self._windows(work, chosen, addresses, sizes)
            windows["headers"] = headers.address + starts_of(capacities) * PAGE_HEADER.itemsize
            windows["capacity"] = capacities
            table = arrays.address_of(windows)
            KERNELS.run(work, "list_pages", len(windows), table, tile=1, threads=1)
            work.synchronize()
            if (windows["page_count"] < capacities).all():
                break
            capacities = windows["page_count"] + 1

        if fault := int(windows["fault"].max()):
            self._chunks.require(windows["fault"] != fault, FAULTS[fault], chosen)
        self._positions[chosen] += windows["listed_bytes"]
        self._values_left[chosen] = windows["values_left"]
        self._page_counts[chosen] += windows["page_count"]
        return windows

    def _windows(self, work: Work, chosen: Ints, addresses: Ints, sizes: Ints) -> Records:
        """Return the next window of each ``chosen`` chunk, with no room for its headers yet."""
        chunks = self._chunks
        leaves = copied_table(work, chunks.leaves.records)
        windows = zeroed_table(work, len(chosen), CHUNK_WINDOW)
        windows["leaf"] = arrays.address_of(leaves) + chunks.leaf_of[chosen] * LEAF.itemsize
        windows["data"] = addresses
        windows["nbytes"] = sizes
        windows["chunk_bytes"] = chunks.ends[chosen] - self._positions[chosen]
        windows["chunk_values"] = chunks.values[chosen]
        windows["codec"] = chunks.codecs[chosen]
        windows["max_plain_bytes"] = self._max_plain_bytes[chosen]
        windows["earlier_pages"] = self._page_counts[chosen]
        windows["values_left"] = self._values_left[chosen]
        return windows

    def _check_values(self) -> None:
        self._chunks.require(self._values_left <= 0, FAULTS[BAD_HEADER])
        self._chunks.require(self._values_left == 0, "has more values than its footer states")


def _headers_of(windows: Records) -> Records:
    """Return a copy of the headers that some windows have listed into host memory."""
    capacities = windows["capacity"]
    nbytes = int(capacities.sum()) * PAGE_HEADER.itemsize
    table = arrays.view(int(windows["headers"][0]), nbytes).view(PAGE_HEADER)
    headers: Records = table.take(concatenated_ranges(starts_of(capacities), windows["page_count"]))
    return headers
