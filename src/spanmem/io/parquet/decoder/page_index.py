"""Lists the pages of column chunks, and checks their headers before anything is allocated for them.

A *page index* is a table of `structs.PageHeader`, sorted by chunk and position.
"""

from collections.abc import Callable

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.device.kernels.module import KernelModule
from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder.chunks import ColumnChunks, Flags, concatenated_ranges
from spanmem.io.parquet.decoder.structs import CHUNK_WINDOW, PAGE_HEADER
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

KERNELS = KernelModule(__file__)

LoadRanges = Callable[[Work, Ints, Ints], Ints]
"""A function that reads the file's ranges from some starts to some ends, and gives addresses."""
RunOperator = Callable[[Callable[[Work], None]], None]

_MIN_WINDOW_BYTES = 64 << 10
_MAX_HEADER_BYTES = 16 << 20  # pyarrow's limit too
_USUAL_PAGE_VALUES = 8192  # fewer than most have, for a guess at the number of pages
_USUAL_PAGE_BYTES = 128 << 10
_LARGE_PAGE_BYTES = 64 << 20
_NO_PAGES = "has a page header that is malformed or cut off"

# The most bytes that a stored byte can stand for, by codec.
_MAX_RATIOS = np.ones(enums.LZ4_RAW + 1, np.int64)
_MAX_RATIOS[[enums.SNAPPY, enums.GZIP, enums.ZSTD]] = 22, 1032, 32768


def _valid_encodings() -> Flags:
    """Say, by physical type and encoding, which pairs the format allows."""
    valid = np.zeros((len(enums.PHYSICAL_TYPE_NAMES), enums.BYTE_STREAM_SPLIT + 1), np.bool_)
    integers, floats = [enums.INT32, enums.INT64], [enums.FLOAT, enums.DOUBLE]
    valid[:, [enums.PLAIN, enums.PLAIN_DICTIONARY, enums.RLE_DICTIONARY]] = True
    valid[enums.BOOLEAN, enums.RLE] = True
    valid[integers, enums.DELTA_BINARY_PACKED] = True
    valid[enums.BYTE_ARRAY, enums.DELTA_LENGTH_BYTE_ARRAY] = True
    valid[[enums.BYTE_ARRAY, enums.FIXED_LEN_BYTE_ARRAY], enums.DELTA_BYTE_ARRAY] = True
    valid[[*integers, *floats, enums.FIXED_LEN_BYTE_ARRAY], enums.BYTE_STREAM_SPLIT] = True
    return valid


_VALID_ENCODINGS = _valid_encodings()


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

    def list_whole(self, work: Work, addresses: Ints) -> Records:
        """List chunks that have been loaded whole."""
        chunks = self._chunks
        self._list_windows(work, np.arange(len(chunks)), addresses, chunks.ends - chunks.starts)
        return self._finish()

    def list_in_windows(self, run: RunOperator, load: LoadRanges, max_bytes: int) -> Records:
        """List chunks of any size, loading about ``max_bytes`` of them in each operator."""
        chunks = self._chunks
        window_bytes = np.full(len(chunks), max(max_bytes // len(chunks), _MIN_WINDOW_BYTES))
        while (self._values_left > 0).any():
            unfinished = np.flatnonzero(self._values_left > 0)
            bytes_left = chunks.ends[unfinished] - self._positions[unfinished]
            chunks.require(bytes_left > 0, _NO_PAGES, unfinished)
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
            chunks.require(~is_stuck | can_grow, _NO_PAGES, chosen)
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

    def _finish(self) -> Records:
        self._chunks.require(self._values_left <= 0, _NO_PAGES)
        self._chunks.require(self._values_left == 0, "has more values than its footer states")
        index = self._found[0]
        if len(self._found) > 1:
            index = np.concatenate(self._found)
            index = index[index["chunk"].argsort(kind="stable")]
        _check(self._chunks, index)
        return index


def level_bytes(index: Records) -> Ints:
    """Return the bytes of levels with which each page begins, outside its compressed part."""
    nbytes: Ints = index["repetition_bytes"] + index["definition_bytes"]
    return nbytes


def codecs_of(chunks: ColumnChunks, index: Records) -> Ints:
    """Return each page's codec. A V2 page may do without its chunk's, and one with no body does."""
    is_compressed = (index["is_compressed"] != 0) & (index["stored_bytes"] > level_bytes(index))
    return np.where(is_compressed, chunks.codecs[index["chunk"]], enums.UNCOMPRESSED)


def holds_codes(index: Records) -> Flags:
    """Say which pages are data pages that hold codes into their chunk's dictionary."""
    encodings = index["encoding"]
    is_coded = (encodings == enums.RLE_DICTIONARY) | (encodings == enums.PLAIN_DICTIONARY)
    flags: Flags = is_coded & (index["kind"] != enums.DICTIONARY_PAGE)
    return flags


def _check(chunks: ColumnChunks, index: Records) -> None:
    """Raise unless each header's sizes and encoding are possible."""
    owners = index["chunk"]
    leaves = chunks.leaves.records
    physical_types = leaves["physical_type"][chunks.leaf_of[owners]]
    stored, plain, levels = index["stored_bytes"], index["plain_bytes"], level_bytes(index)

    def require(is_sound: Flags, fault: str) -> None:
        chunks.require(is_sound, fault, owners)

    require(index["position"] + stored <= chunks.ends[owners], "has a page that is cut off")
    for name in ("repetition_bytes", "definition_bytes"):
        require((index[name] >= 0) & (index[name] <= stored), _NO_PAGES)
    require((levels <= np.minimum(stored, plain)) & (index["encoding"] >= 0), _NO_PAGES)
    require((index["kind"] == enums.DATA_PAGE_V2) | (levels == 0), _NO_PAGES)

    # Some writers state a chunk's size loosely, so that counts only against a large page.
    max_plain = stored * _MAX_RATIOS[chunks.codecs[owners]]
    max_plain = np.minimum(max_plain, np.maximum(chunks.plain_bytes[owners], _LARGE_PAGE_BYTES))
    require((plain <= max_plain) & (plain < 1 << 31), "has a page that states an impossible size")

    is_dictionary = index["kind"] == enums.DICTIONARY_PAGE
    is_first = np.append(True, owners[1:] != owners[:-1])
    require(~is_dictionary | is_first, "has a dictionary page that is not its first")
    value_bytes = leaves["value_bytes"][chunks.leaf_of[owners]]
    entry_bytes = np.where(physical_types == enums.BYTE_ARRAY, 4, value_bytes)
    has_room = index["values"] * entry_bytes <= plain
    require(~is_dictionary | has_room, "has a dictionary with fewer entries than it states")

    encodings = index["encoding"]
    is_known = encodings <= enums.BYTE_STREAM_SPLIT
    is_valid = _VALID_ENCODINGS[physical_types, encodings * is_known]
    is_valid &= ~is_dictionary | (encodings == enums.PLAIN) | (encodings == enums.PLAIN_DICTIONARY)
    require(is_valid, "has a page whose encoding does not suit its type")


def unusual_pages(chunks: ColumnChunks, index: Records) -> Flags:
    """Say which pages may be valid, but are not for the kernels."""
    leaves = chunks.leaves.records
    leaf_of = chunks.leaf_of[index["chunk"]]
    is_unusual: Flags = index["encoding"] > enums.BYTE_STREAM_SPLIT
    for level in ("definition", "repetition"):  # BIT_PACKED is deprecated.
        is_unusual |= (index[f"{level}_encoding"] != enums.RLE) & (
            leaves[f"max_{level}"][leaf_of] > 0
        )
    is_unusual |= holds_codes(index) & (leaves["physical_type"][leaf_of] == enums.BOOLEAN)

    # Arrow 2 and earlier compressed V2 pages that they marked as not compressed.
    is_as_stored = index["stored_bytes"] == index["plain_bytes"]
    is_unusual |= (codecs_of(chunks, index) == enums.UNCOMPRESSED) & ~is_as_stored
    return is_unusual
