"""Decompresses the pages of a batch, and finds how many rows, slots and values each has."""

from dataclasses import dataclass

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet import enums
from spanmem.io.parquet.compression import decompression
from spanmem.io.parquet.compression.structs import STORED_PAGE, WRONG_CHECKSUM
from spanmem.io.parquet.decoder import structs
from spanmem.io.parquet.decoder.chunks import ColumnChunks, sums_by
from spanmem.io.parquet.decoder.page_index import (
    KERNELS,
    TooLarge,
    codecs_of,
    holds_codes,
    level_bytes,
)
from spanmem.io.parquet.scratch import allocate_parts, zeroed_table
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

ALL_ROWS = -1, 1 << 62
"""The first and the end row that keep all of a page."""
_TABLE_BYTES_A_PAGE = structs.PAGE.itemsize + STORED_PAGE.itemsize + structs.PAGE_HEADER.itemsize
"""The host memory that describes a page."""


@dataclass(frozen=True)
class DecodingLimits:
    """The memory that one batch may take while it is decoded."""

    batch_bytes: int
    scratch_bytes: int
    """For its pages, as stored and decompressed, and all else in the compute tier."""
    host_bytes: int
    """For the tables of its pages, and for those that a GPU leaves to the host to decompress."""


@dataclass(frozen=True)
class MeasuredPages:
    """A batch's pages after `measure_pages`. Each array has an entry a page.

    ``table`` has a `structs.Page` for each, and ``leaf_table`` the `structs.Leaf` that those point
    to. Both lie in host memory that kernels reach, until the work ends.
    """

    chunks: ColumnChunks
    index: Records
    leaf_of: Ints
    table: Records
    leaf_table: Records


def _scratch_sizes(chunks: ColumnChunks, index: Records) -> Ints:
    """Return, in four rows, each page's bytes decompressed, of its two levels, and of its views."""
    leaves = chunks.leaves.records
    leaf_of = chunks.leaf_of[index["chunk"]]
    values, encodings = index["values"], index["encoding"]
    is_compressed = codecs_of(chunks, index) != enums.UNCOMPRESSED
    levels = values * (index["kind"] != enums.DICTIONARY_PAGE)
    has_views = (leaves["physical_type"][leaf_of] == enums.BYTE_ARRAY) & ~holds_codes(index)
    view_count = values * np.where(encodings == enums.DELTA_BYTE_ARRAY, 2, has_views)
    return np.stack(
        [
            np.maximum(index["plain_bytes"] - level_bytes(index), 1) * is_compressed,
            levels * leaves["max_repetition"][leaf_of],
            levels * (leaves["max_definition"][leaf_of] > 0),
            view_count * structs.VIEW_BYTES,
        ]
    )


def page_costs(chunks: ColumnChunks, index: Records, limits: DecodingLimits) -> Ints:
    """Return each page's part of the scratch limit. Its tables count as their share of theirs."""
    is_text = chunks.leaves.records["conversion"][chunks.leaf_of[index["chunk"]]] == structs.TEXT
    slots = index["values"] * (index["kind"] != enums.DICTIONARY_PAGE)
    slot_bytes = slots * (4 + 8 * is_text)  # a slot's number, and its text's address
    table_cost = _TABLE_BYTES_A_PAGE * -(-limits.scratch_bytes // limits.host_bytes)
    costs: Ints = index["stored_bytes"] + _scratch_sizes(chunks, index).sum(axis=0) + slot_bytes
    return costs + table_cost


def measure_pages(
    work: Work,
    chunks: ColumnChunks,
    index: Records,
    addresses: Ints,
    kept_rows: tuple[Ints | int, Ints | int],
    limits: DecodingLimits,
) -> MeasuredPages:
    """Decompress and measure pages whose bodies lie at ``addresses``. Raise if one is damaged.

    ``kept_rows`` has the first row and the end of those to keep, counted within each page.
    """
    targets, repetitions, definitions, views = allocate_parts(work, _scratch_sizes(chunks, index))
    levels = level_bytes(index)
    data_bytes = index["plain_bytes"] - levels

    stored = zeroed_table(work, len(index), STORED_PAGE)
    stored["stored"] = addresses
    stored["stored_bytes"] = index["stored_bytes"]
    stored["level_bytes"] = levels
    stored["checksum"] = index["checksum"]
    stored["codec"] = codecs_of(chunks, index)
    stored["target"] = targets
    stored["target_bytes"] = data_bytes
    verdicts = decompression.decompress(work, stored, limits.scratch_bytes // 2, limits.host_bytes)

    leaf_of = chunks.leaf_of[index["chunk"]]
    leaf_table = work.host_array(len(chunks.leaves), structs.LEAF)
    leaf_table[:] = chunks.leaves.records
    table = zeroed_table(work, len(index), structs.PAGE)
    table["leaf"] = arrays.address_of(leaf_table) + leaf_of * structs.LEAF.itemsize
    for name in ("kind", "encoding", "values", "repetition_bytes", "definition_bytes"):
        table[name] = index[name]
    table["present"] = index["values"] * (index["kind"] == enums.DICTIONARY_PAGE)
    table["data"] = np.where(targets, targets, addresses + levels)
    table["data_bytes"] = data_bytes
    table["stored_levels"] = addresses
    table["first_kept_row"], table["end_kept_row"] = kept_rows
    table["repetitions"] = repetitions
    table["definitions"] = definitions
    table["views"] = views
    KERNELS.run(work, "measure_pages", len(table), arrays.address_of(table), tile=1)
    work.synchronize()

    owners, found = index["chunk"], verdicts()
    if found.any():
        chunks.require(found != WRONG_CHECKSUM, "has a page whose checksum is wrong", owners)
        chunks.require(found == 0, "has a page that cannot be decompressed", owners)
    chunks.require_no_faults(table["fault"], owners)
    chunks.require(table["expanded_bytes"] < 1 << 31, "has a page of 2 GiB or more", owners)
    return MeasuredPages(chunks, index, leaf_of, table, leaf_table)


def check_rows(chunks: ColumnChunks, index: Records, rows: Ints, continues_row: Ints) -> None:
    """Raise unless the pages of whole chunks, which begin so many ``rows``, have the footer's."""
    is_data = index["kind"] != enums.DICTIONARY_PAGE
    owners = index["chunk"][is_data]
    first_pages = owners.searchsorted(np.arange(len(chunks)))
    chunks.require(continues_row[is_data][first_pages] == 0, "begins within a list")
    found = sums_by(owners, rows[is_data], len(chunks))
    chunks.require(found == chunks.rows, "does not have the rows that its footer states")


def check_expansion(pages: MeasuredPages, limits: DecodingLimits) -> None:
    """Raise `TooLarge` if shared prefixes swell beyond the limit, and fewer pages would help."""
    expanded = pages.table["expanded_bytes"]
    can_be_fewer = np.count_nonzero(expanded) > 2 * len(pages.leaf_table)
    if can_be_fewer and expanded.sum() > limits.scratch_bytes:
        raise TooLarge
