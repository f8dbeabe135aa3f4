"""What a join has learned of its build side's keys, as a scan on its other side can use it."""

from dataclasses import dataclass

from spanmem.table.kernels.key_index import KeyIndex


@dataclass(frozen=True)
class KeyFilter:
    """A runtime filter on one column of a scan. Rows that fail it can match nothing.

    ``low`` and ``high`` bound the keys, as the integers that the column's type stores. If there are
    no keys, ``low`` is the greater. A null never passes.
    """

    column: str
    low: int
    high: int
    index: KeyIndex | None = None
    """Has exactly the keys. None if it would drop too few rows that lie within the bounds."""
