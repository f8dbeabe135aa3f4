"""Which items of an Arrow array to import: a run of them, or any list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from spanmem.device.arrays import Array


@dataclass(frozen=True)
class ItemSelection:
    """An ItemSelection is ``count`` items from ``start`` on, or those at ``start + listed()``.

    A list is made only when it is needed, so that its size can be judged first. ``xp`` in the
    methods is NumPy or CuPy.
    """

    start: int
    count: int
    listed: Callable[[], Array] | None = None

    @classmethod
    def at(cls, index: Array) -> "ItemSelection":
        """Select the items at these positions."""
        return cls(0, len(index), lambda: index)

    @classmethod
    def runs(cls, xp: Any, starts: Array, offsets: Array) -> "ItemSelection":
        """Select runs. Run i begins at ``starts[i]``, and becomes items ``offsets[i:i + 2]``."""
        count = int(offsets[-1])

        def expand() -> Array:
            items = xp.arange(count)
            shifts = starts - offsets[:-1]
            return items + shifts[xp.searchsorted(offsets, items, side="right") - 1]

        return cls(0, count, cache(expand))

    def shifted(self, by: int) -> "ItemSelection":
        return ItemSelection(self.start + by, self.count, self.listed)

    def index(self, xp: Any) -> Array:
        """Return the items' positions."""
        return self.start + (self.listed() if self.listed else xp.arange(self.count))

    def of(self, values: Array) -> Array:
        """Return these items of an array: a view for a run, and else a copy."""
        if self.listed:
            return values[self.start :][self.listed()]
        return values[self.start : self.start + self.count]
