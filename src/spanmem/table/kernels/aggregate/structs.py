"""The struct that the reductions' kernels take. kernels.cu has the same fields."""

from typing import NamedTuple

from spanmem.table.flat_column import ColumnDescriptor


class Reduction(NamedTuple):
    """One column to reduce by group. A *cell* is one group's place in the result."""

    values: ColumnDescriptor
    groups: int
    """The address of each row's group as an int32, or 0 if all rows are in one."""
    group_count: int
    copies: int
    """How many copies of the cells a CUDA block keeps in shared memory, if any."""
    cells: int
    seen: int
    """The address of a byte for each group, which is set once the group has a value, or 0."""
    sign: int
    """Which row is wanted: -1 for that of the least value, 1 the greatest, and 0 the first."""
