"""Tracks the free parts of an address space or a file."""

from bisect import bisect_left, bisect_right, insort


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


class FreeRanges:
    """Disjoint ranges that merge when they touch. The caller does the locking."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []

    def add(self, start: int, end: int) -> None:
        assert start < end
        if end in self._ends:
            end = self._drop(end)
        if (before := self.start_of_run(start)) != start:
            self._drop(before)
        self._insert(before, end)

    def start_of_run(self, position: int) -> int:
        """Return where the free bytes just before ``position`` begin, or else ``position``."""
        index = bisect_left(self._starts, position) - 1
        if index >= 0 and self._ends[self._starts[index]] >= position:
            return self._starts[index]
        return position

    def remove(self, start: int, end: int) -> None:
        """Take a range that is wholly free."""
        first = self._starts[bisect_right(self._starts, start) - 1]
        last = self._drop(first)
        self._insert(first, start)
        self._insert(end, last)

    def take(self, nbytes: int) -> int | None:
        """Take from the start of the smallest range that fits. Return that start, or None."""
        index = bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        self._insert(start + nbytes, self._drop(start))
        return start

    def _insert(self, start: int, end: int) -> None:
        if start < end:
            insort(self._starts, start)
            insort(self._by_size, (end - start, start))
            self._ends[start] = end

    def _drop(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[bisect_left(self._starts, start)]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
