"""The rows of the tables that the partition's CUDA kernels read. kernels.cu has the same fields.

A field named ``buffer`` is a column buffer's number.
"""

from typing import NamedTuple

from spanmem.table.kernels.offsets import Offsets


class ColumnBuffer(NamedTuple):
    """What decides the size of one column buffer in a piece."""

    level: int
    width: int
    is_offsets: int
    """It is 1 for offsets, of which there is one more than the level has items."""


class TallySource(NamedTuple):
    """What a tally counts: the elements of some lists, or the items of a level."""

    offsets: Offsets
    """The lists' offsets, or `NO_OFFSETS` to count the items themselves."""
    level: int


class CopyPass(NamedTuple):
    """As much of a tile of one column buffer as fits a stage of shared memory."""

    source: int
    width: int
    buffer: int
    first: int
    """The first item of the tile that this pass copies."""


class ListBuffer(NamedTuple):
    """The offsets of one list column, and which `LeafBuffer`s hold its elements."""

    offsets: Offsets
    buffer: int
    first_leaf: int
    leaf_count: int
    lane_bits: int
    """2 ** ``lane_bits`` lanes copy each list together."""


class LeafBuffer(NamedTuple):
    """A column buffer of list elements that has no lists inside it."""

    source: int
    width: int
    buffer: int
