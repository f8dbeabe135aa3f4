"""Decodes some columns of neighbouring row groups, in batches that keep to the memory limits.

Row groups that fit become one batch, for which they are read once. Otherwise their pages are
indexed first, and each batch takes a range of rows from just the pages that hold those.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder import dictionaries
from spanmem.io.parquet.decoder.chunks import ColumnChunks, Flags
from spanmem.io.parquet.decoder.costs import MAX_EXPANDED_BYTES, expansion_costs, range_costs
from spanmem.io.parquet.decoder.kernels.structs import IS_UNUSUAL
from spanmem.io.parquet.decoder.leaves import PagedColumn, leaf_table_of
from spanmem.io.parquet.decoder.measuring import LoadedPages
from spanmem.io.parquet.decoder.page_listing import PageLister, TooLarge
from spanmem.io.parquet.decoder.page_ranges import PageIndex, PageRanges
from spanmem.io.parquet.decoder.paged_file import PagedFile
from spanmem.io.parquet.decoder.row_ranges import measure_in_rounds, read_row_ranges
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints
from spanmem.table.record_batch import RecordBatch


@dataclass(frozen=True)
class PagedBand:
    """Some columns that the kernels decode together. ``read`` gives all of their rows."""

    names: list[str]
    row_bytes: float
    read: Callable[[], Generator[RecordBatch, None, None]]


def plan_bands(
    file: PagedFile, columns: Sequence[PagedColumn], groups: Sequence[int]
) -> tuple[list[PagedBand], dict[str, str]]:
    """Divide columns into bands. Also return those that are left to pyarrow, each with the reason.

    Row groups that fit one batch are decoded at once.
    """
    chunks = ColumnChunks(file.footer, file.size, leaf_table_of(tuple(columns)), groups)
    names = [column.name for column in columns]
    with suppress(TooLarge):
        decoded = [decode_whole(file, chunks)]
        row_bytes = decoded[0].stored_bytes / chunks.total_rows
        return [PagedBand(names, row_bytes, lambda: (decoded.pop() for _ in range(1)))], {}
    try:
        lister = PageLister(chunks, file.limits.host_bytes)
        index = lister.list_in_windows(file.run, file.load, file.limits.scratch_bytes // 2)
    except TooLarge:
        return [], dict.fromkeys(names, "too many pages")
    return _bands_by_pages(file, index)


def _may_fit(file: PagedFile, chunks: ColumnChunks) -> bool:
    """Say, from the footer, whether the chunks are worth trying as one batch."""
    stored_bytes = (chunks.ends - chunks.starts).sum(dtype=float)
    if stored_bytes + chunks.plain_bytes.sum(dtype=float) > file.limits.scratch_bytes:
        return False
    return chunks.decoded_bytes() <= 1.25 * file.limits.batch_bytes


def _declined_leaves(file: PagedFile, ranges: PageRanges) -> Flags:
    """Say which leaves have pages that the kernels do not take."""
    return ranges.leaves_with(IS_UNUSUAL) | dictionaries.unusable_categories(ranges, file.limits)


def decode_whole(file: PagedFile, chunks: ColumnChunks) -> RecordBatch:
    """Decode all rows as one batch. Raise `TooLarge` if they need the way by the page index."""
    if not _may_fit(file, chunks):
        raise TooLarge

    def load(work: Work) -> LoadedPages:
        addresses = file.load(work, chunks.starts, chunks.ends)
        lister = PageLister(chunks, file.limits.scratch_bytes // 4)
        ranges, headers = lister.list_whole(work, addresses)
        spare_bytes = file.limits.scratch_bytes - int(range_costs(ranges, file.limits).sum())
        if spare_bytes < 0 or _declined_leaves(file, ranges).any():
            raise TooLarge
        return LoadedPages(
            ranges=ranges,
            headers=headers,
            origins=addresses,
            expected_end_rows=chunks.end_rows,
            max_expanded_bytes=min(spare_bytes, MAX_EXPANDED_BYTES),
        )

    return file.decode(load, chunks.leaves, chunks.total_rows)


def _bands_by_pages(file: PagedFile, index: PageIndex) -> tuple[list[PagedBand], dict[str, str]]:
    """Make the fewest bands for which a page and a dictionary of each leaf fit the limit twice."""
    leaves = index.chunks.leaves
    is_declined = _declined_leaves(file, index)
    max_cost = file.limits.scratch_bytes // 2
    costs = range_costs(index, file.limits)
    can_be_measured = ~is_declined[index.leaf] & (costs <= max_cost)
    costs += expansion_costs(_expanded_bytes(file, index, can_be_measured), file.limits)
    largest_page = index.by_leaf(costs * ~index.is_dictionary, np.maximum)
    largest_dictionary = index.by_leaf(costs * index.is_dictionary, np.maximum)
    column_costs = np.bincount(leaves.column_of, largest_page + largest_dictionary).tolist()
    is_unusual = np.bincount(leaves.column_of, is_declined).tolist()

    declined: dict[str, str] = {}
    bands: list[list[int]] = []
    band_cost = max_cost
    for position, (column, cost) in enumerate(zip(leaves.columns, column_costs, strict=True)):
        if is_unusual[position]:
            declined[column.name] = "unusual pages"
        elif cost > max_cost:
            declined[column.name] = "pages too large for the budget"
        elif band_cost + cost > max_cost:
            bands.append([position])
            band_cost = cost
        else:
            bands[-1].append(position)
            band_cost += cost
    return [_band_of(file, index, costs, positions) for positions in bands], declined


def _expanded_bytes(file: PagedFile, index: PageIndex, can_be_measured: Flags) -> Ints:
    """Return each page's `structs.Page.expanded_bytes`. For shared prefixes no header tells."""
    encodings = index.headers["encoding"]
    expanded: Ints = index.headers["plain_bytes"] * (encodings == enums.BYTE_STREAM_SPLIT)
    numbers = np.flatnonzero(can_be_measured & (encodings == enums.DELTA_BYTE_ARRAY))
    (expanded[numbers],) = measure_in_rounds(file, index.take(numbers), ["expanded_bytes"])
    return expanded


def _band_of(file: PagedFile, index: PageIndex, costs: Ints, positions: list[int]) -> PagedBand:
    """Return the band of the columns at these positions, with its own part of the index."""
    chunks = index.chunks
    columns = [chunks.leaves.columns[position] for position in positions]
    own_chunks = ColumnChunks(file.footer, file.size, leaf_table_of(tuple(columns)), chunks.groups)
    is_own = np.isin(chunks.leaves.column_of, positions)[chunks.leaf_of]
    own_index = index.renumbered(own_chunks, np.where(is_own, is_own.cumsum() - 1, -1))
    names = [column.name for column in columns]
    row_bytes = own_chunks.decoded_bytes() / chunks.total_rows
    own_costs = costs[is_own[index.chunk]]
    return PagedBand(names, row_bytes, partial(read_row_ranges, file, own_index, own_costs))
