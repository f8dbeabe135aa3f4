"""Rows of one rank's that grow in number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from spanmem.errors import OutOfMemory
from spanmem.runtime import regions
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import consecutive_ids, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.local import RowByteRange, RowSource, source_over

_Made = TypeVar("_Made")
_LEAST_BYTES = 64 << 10


class LocationChoice(NamedTuple):
    """Where to make something, of which ``size``, and the ``nbytes`` that this would take."""

    location: str
    size: int
    nbytes: int


def at_first_with_room(
    runtime: Runtime, options: Sequence[LocationChoice], make: Callable[[str, int], _Made]
) -> _Made:
    """Only the last option may take the room to work in."""
    *others, last = options
    for option in others:
        if regions.fits(runtime, option.location, option.nbytes):
            try:
                return make(option.location, option.size)
            except OutOfMemory:
                pass
    return make(last.location, last.size)


class GrowableColumn:
    """It grows by a chunk at a time, with no copy. Where its location has no more room, it moves to
    the next of ``locations``. New rows are zeros.
    """

    def __init__(
        self, runtime: Runtime, form: RowType, locations: Sequence[str], rows: int
    ) -> None:
        self.form, self._runtime, self._locations = form, runtime, list(locations)
        self.capacity, self._regions, self._pieces = 0, list[Region](), list[tuple[int, int]]()
        self.shard: RowSource
        self.grow(None, max(rows, 1), 0)

    @property
    def location(self) -> str:
        return self._locations[0]

    def grow(self, step: ScratchSpace | None, rows: int, most: int) -> None:
        """Have ``rows`` or more, or raise with no change. A move copies ``most`` at a time."""
        if rows <= self.capacity:
            return
        width, had = self.form.nbytes, self.capacity
        sizes = [max(rows, had + had // share, _LEAST_BYTES // width) for share in (2, 16)]
        options = [
            LocationChoice(location, size, width * (size - had * (location == self.location)))
            for location in self._locations
            for size in sizes
        ]

        def extend(location: str, size: int) -> None:
            stays = location == self.location
            first, runtime = had * stays, self._runtime
            added = Region.private(
                runtime, location, (size - first) * width, rmm=runtime.memory.rmm
            )
            kept = [*self._regions * stays, added]
            pieces = [*self._pieces * stays, (first, added.address)]
            shard = source_over(runtime, kept, pieces, width, range(size))
            if step and not stays:
                self._copy_to(step, shard, most)
            self.shard, self.capacity, self._regions, self._pieces = shard, size, kept, pieces
            del self._locations[: self._locations.index(location)]

        at_first_with_room(self._runtime, options, extend)

    def _copy_to(self, step: ScratchSpace, target: RowSource, most: int) -> None:
        width = self.form.nbytes
        for first in range(0, self.capacity, most):
            with step.inner() as part:
                count = min(most, self.capacity - first)
                ids, rows = consecutive_ids(part, first, count), scratch_rows(part, count, width)
                self.shard.read(part, count, ids, rows, RowByteRange(0, width))
                target.write(part, count, ids, rows)
