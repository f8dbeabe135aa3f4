"""The structs that the hash table's kernels take and write. kernels.cu has the same fields."""

from typing import NamedTuple

from spanmem.table.flat_column import ColumnDescriptor


class KeyColumns(NamedTuple):
    """The key columns of the rows to insert or to find."""

    first: ColumnDescriptor
    descriptors: int
    """The address of all the keys' descriptors, or 0 for a lone key that fits a word."""
    key_count: int


class SlotArray(NamedTuple):
    """The memory of a hash table."""

    slots: int
    capacity: int


class InsertProgress(NamedTuple):
    """What an insert reports to the host."""

    groups: int
    overfull: int
    """It is 1 if the table was too small, and the insert gave up."""
