"""What a join has learned of its build side's keys, as a scan on its other side can use it."""

from collections.abc import Callable
from dataclasses import dataclass

from spanmem.table.flat_column import FlatColumn


@dataclass(frozen=True)
class KeyFilter:
    """A runtime filter on one column of a scan. Rows that fail it can match nothing.

    ``low`` and ``high`` bound the keys, as the integers that the column's type stores. If there are
    no keys, ``low`` is the greater. A null never passes.
    """

    column: str
    low: int
    high: int
    may_match: Callable[[FlatColumn], FlatColumn] | None
    """Flags each value that may be a key, with no nulls. Any thread may call it."""
