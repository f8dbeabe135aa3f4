"""The memory that a batch may take while it is decoded, and what its pages take of that."""

from dataclasses import dataclass

import numpy as np

from spanmem.io.parquet.compression.structs import STORED_PAGE
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.io.parquet.decoder.leaves import LeafTable
from spanmem.io.parquet.decoder.page_ranges import PageRanges
from spanmem.table.layout import Ints

MAX_EXPANDED_BYTES = (1 << 31) - 1
"""The most that a page's values may expand to, since a view reaches no further."""
_TABLE_BYTES_A_PAGE = structs.PAGE.itemsize + STORED_PAGE.itemsize + structs.PAGE_HEADER.itemsize


@dataclass(frozen=True)
class DecodingLimits:
    """The memory that one batch may take while it is decoded."""

    batch_bytes: int
    scratch_bytes: int
    """For its pages, as stored and decompressed, and all else in the compute tier."""
    host_bytes: int
    """For the tables of its pages, and for those that a GPU leaves to the host to decompress."""


def slot_bytes(leaves: LeafTable) -> Ints:
    """Return the scratch space for a value of each leaf: its slot, and a text's address."""
    sizes: Ints = 4 + 8 * (leaves.records["conversion"] == structs.TEXT)
    return sizes


def range_costs(ranges: PageRanges, limits: DecodingLimits) -> Ints:
    """Return each range's part of the scratch limit, as far as its headers tell.

    Some of its tables lie on the host. So they count as no less a share of the scratch limit than
    they would of the host's.
    """
    table_cost = _TABLE_BYTES_A_PAGE * -(-limits.scratch_bytes // limits.host_bytes)
    costs: Ints = ranges.stored_bytes + ranges.scratch_bytes + ranges.page_counts * table_cost
    costs += ranges.data_values * slot_bytes(ranges.chunks.leaves)[ranges.leaf]
    return costs


def expansion_costs(expanded_bytes: Ints, limits: DecodingLimits) -> Ints:
    """Return what pages add to `range_costs`, where their encoding stores each value in pieces."""
    return np.where(expanded_bytes <= MAX_EXPANDED_BYTES, expanded_bytes, limits.scratch_bytes + 1)
