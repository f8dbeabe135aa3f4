"""Rows of one rank's that grow in number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from spanmem.errors import OutOfMemory
from spanmem.memory import regions
from spanmem.memory.manager import Manager
from spanmem.memory.regions import Region
from spanmem.store.dtypes import Form
from spanmem.store.rows import numbered, scratch_rows
from spanmem.store.sources import Source, Span, source_over
from spanmem.store.step import Step

_Made = TypeVar("_Made")
_LEAST_BYTES = 64 << 10


class Option(NamedTuple):
    """Where to make something, of which ``size``, and the ``nbytes`` that this would take."""

    location: str
    size: int
    nbytes: int


def at_first_with_room(
    memory: Manager, options: Sequence[Option], make: Callable[[str, int], _Made]
) -> _Made:
    """Only the last option may take the room to work in."""
    *others, last = options
    for option in others:
        if regions.fits(memory, option.location, option.nbytes):
            try:
                return make(option.location, option.size)
            except OutOfMemory:
                pass
    return make(last.location, last.size)


class Shelf:
    """It grows by a chunk at a time, with no copy. Where its location has no more room, it moves to
    the next of ``locations``. New rows are zeros.
    """

    def __init__(self, memory: Manager, form: Form, locations: Sequence[str], rows: int) -> None:
        self.form, self._memory, self._locations = form, memory, list(locations)
        self.capacity, self._regions, self._pieces = 0, list[Region](), list[tuple[int, int]]()
        self.shard: Source
        self.grow(None, max(rows, 1), 0)

    @property
    def location(self) -> str:
        return self._locations[0]

    def grow(self, step: Step | None, rows: int, most: int) -> None:
        """Have ``rows`` or more, or raise with no change. A move copies ``most`` at a time."""
        if rows <= self.capacity:
            return
        width, had = self.form.nbytes, self.capacity
        sizes = [max(rows, had + had // share, _LEAST_BYTES // width) for share in (2, 16)]
        options = [
            Option(location, size, width * (size - had * (location == self.location)))
            for location in self._locations
            for size in sizes
        ]

        def extend(location: str, size: int) -> None:
            stays = location == self.location
            first, memory = had * stays, self._memory
            added = Region.private(memory, location, (size - first) * width, rmm=memory.rmm)
            kept = [*self._regions * stays, added]
            pieces = [*self._pieces * stays, (first, added.address)]
            shard = source_over(memory, kept, pieces, width, range(size))
            if step and not stays:
                self._copy_to(step, shard, most)
            self.shard, self.capacity, self._regions, self._pieces = shard, size, kept, pieces
            del self._locations[: self._locations.index(location)]

        at_first_with_room(self._memory, options, extend)

    def _copy_to(self, step: Step, target: Source, most: int) -> None:
        width = self.form.nbytes
        for first in range(0, self.capacity, most):
            with step.inner() as part:
                count = min(most, self.capacity - first)
                ids, rows = numbered(part, first, count), scratch_rows(part, count, width)
                self.shard.read(part, count, ids, rows, Span(0, width))
                target.write(part, count, ids, rows)
