"""Which items of an Arrow array to take: a run of them, or any list."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from spanmem.device.arrays import Array


@dataclass(frozen=True)
class ItemSelection:
    """``count`` items from ``start`` on, or if ``listed`` is set those at ``start + listed()``.

    A list is made only when it is needed, so that its size can be judged first.
    """

    start: int
    count: int
    listed: Callable[[], Array] | None = None

    @classmethod
    def at(cls, index: Array) -> "ItemSelection":
        return cls(0, len(index), lambda: index)

    @classmethod
    def runs(cls, xp: Any, starts: Array, offsets: Array) -> "ItemSelection":
        """Run i begins at ``starts[i]``, and is items ``offsets[i:i + 2]`` of the result."""
        count = int(offsets[-1])

        def expand() -> Array:
            item = xp.arange(count)
            return item + (starts - offsets[:-1])[xp.searchsorted(offsets, item, side="right") - 1]

        return cls(0, count, cache(expand))

    def shifted(self, by: int) -> "ItemSelection":
        return ItemSelection(self.start + by, self.count, self.listed)

    def index(self, xp: Any) -> Array:
        return self.start + (self.listed() if self.listed else xp.arange(self.count))

    def of(self, values: Array) -> Array:
        """These items of an array: a view for a run, else a copy."""
        if self.listed:
            return values[self.start :][self.listed()]
        return values[self.start : self.start + self.count]
