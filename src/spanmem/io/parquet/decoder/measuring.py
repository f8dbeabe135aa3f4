"""Decompresses the pages of a batch, and finds how many rows, slots and values each has."""

from dataclasses import dataclass

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.compression import decompression
from spanmem.io.parquet.compression.structs import SOUND, STORED_PAGE, WRONG_CHECKSUM
from spanmem.io.parquet.decoder.kernels import KERNELS, structs
from spanmem.io.parquet.decoder.page_index import PageIndex
from spanmem.io.parquet.scratch import allocate_parts, zeroed_table
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

ALL_ROWS = -1, 1 << 62
"""The first and the end row that keep all of a page."""
_TABLE_BYTES_A_PAGE = structs.PAGE.itemsize + STORED_PAGE.itemsize + structs.PAGE_HEADER.itemsize
"""The host memory that describes a page."""
_FAULTS = {
    structs.BAD_LEVELS: "has a page whose levels are malformed or cut off",
    structs.BAD_VALUES: "has a page whose values are malformed or cut off",
    structs.BAD_CODE: "has a code that lies outside its dictionary",
    structs.WIDE_DECIMAL: "has a decimal with more digits than its type allows",
    structs.BAD_LIST_SIZE: "has a list of another size than its type states",
}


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
    """A batch's pages after `measure_pages`.

    ``table`` has a `structs.Page` for each, and ``leaf_table`` the `structs.Leaf` that those point
    to. Both lie in host memory that kernels reach, until the work ends.
    """

    index: PageIndex
    table: Records
    leaf_table: Records

    def check_faults(self) -> None:
        """Raise if a kernel has found a fault in a page."""
        faults = self.table["fault"]
        if fault := int(faults.max()):
            self.index.require(faults != fault, _FAULTS[fault])


def page_costs(index: PageIndex, limits: DecodingLimits) -> Ints:
    """Return each page's part of the scratch limit, as far as its header tells.

    Its tables lie on the host, and count as the same share of the scratch limit as of the host's.
    """
    is_text = index.chunks.leaves.records["conversion"] == structs.TEXT
    slot_bytes = 4 + 8 * is_text  # a slot's number, and its text's address
    table_cost = _TABLE_BYTES_A_PAGE * -(-limits.scratch_bytes // limits.host_bytes)
    costs: Ints = index.stored_bytes + index.scratch_sizes.sum(axis=0) + table_cost
    costs += index.data_values * slot_bytes[index.leaf]
    return costs


def expansion_costs(expanded_bytes: Ints, limits: DecodingLimits) -> Ints:
    """Return what the values of pages add to `page_costs`, where they are stored in pieces.

    A view cannot reach beyond 2 GiB, so a page that expands further fits no limit.
    """
    return np.where(expanded_bytes < 1 << 31, expanded_bytes, limits.scratch_bytes + 1)


def measure_pages(
    work: Work,
    index: PageIndex,
    addresses: Ints,
    kept_rows: tuple[Ints | int, Ints | int],
    limits: DecodingLimits,
) -> MeasuredPages:
    """Decompress and measure pages whose bodies lie at ``addresses``. Raise if one is damaged.

    ``kept_rows`` has the first row and the end of those to keep, counted within each page.
    """
    targets, repetitions, definitions, views = allocate_parts(work, index.scratch_sizes)
    data_bytes = index.plain_bytes - index.level_bytes
    stored = zeroed_table(work, len(index), STORED_PAGE)
    stored["stored"] = addresses
    stored["stored_bytes"] = index.stored_bytes
    stored["level_bytes"] = index.level_bytes
    stored["checksum"] = index.checksum
    stored["codec"] = index.codec
    stored["target"] = targets
    stored["target_bytes"] = data_bytes
    verdicts = decompression.decompress(work, stored, limits.scratch_bytes // 2, limits.host_bytes)

    leaves = index.chunks.leaves
    leaf_table = work.host_array(len(leaves), structs.LEAF)
    leaf_table[:] = leaves.records
    table = zeroed_table(work, len(index), structs.PAGE)
    table["leaf"] = arrays.address_of(leaf_table) + index.leaf * structs.LEAF.itemsize
    table["kind"] = index.kind
    table["encoding"] = index.encoding
    table["values"] = index.values
    table["data"] = np.where(targets, targets, addresses + index.level_bytes)
    table["data_bytes"] = data_bytes
    table["stored_levels"] = addresses
    table["repetition_bytes"] = index.repetition_bytes
    table["definition_bytes"] = index.definition_bytes
    table["first_kept_row"], table["end_kept_row"] = kept_rows
    table["repetitions"] = repetitions
    table["definitions"] = definitions
    table["views"] = views
    table["present"] = index.values - index.data_values  # A dictionary has no levels to measure.
    KERNELS.run(work, "measure_pages", len(table), arrays.address_of(table), tile=1)
    work.synchronize()

    found = verdicts()
    if found.any():
        index.require(found != WRONG_CHECKSUM, "has a page whose checksum is wrong")
        index.require(found == SOUND, "has a page that cannot be decompressed")
    pages = MeasuredPages(index, table, leaf_table)
    pages.check_faults()
    return pages


def check_rows(index: PageIndex, rows: Ints, continues_row: Ints) -> None:
    """Raise unless whole chunks, in whose pages so many ``rows`` begin, have the footer's."""
    chunks = index.chunks
    firsts = index.chunk.searchsorted(np.arange(len(chunks)))
    first_data_pages = firsts + index.is_dictionary[firsts]
    chunks.require(continues_row[first_data_pages] == 0, "begins within a list")
    has_its_rows = np.add.reduceat(rows, firsts) == chunks.rows
    chunks.require(has_its_rows, "does not have the rows that its footer states")
