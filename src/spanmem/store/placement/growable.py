"""A column of a `KVStore`: rows of one rank's that grow in number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from spanmem.errors import OutOfMemory
from spanmem.runtime import regions
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import RowChunk, consecutive_ids, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.base import RowByteRange, RowSource
from spanmem.store.sources.local import source_over

_Allocated = TypeVar("_Allocated")
_MIN_BYTES = 64 << 10


@dataclass(frozen=True)
class LocationChoice:
    """One way to allocate something: where, for how many rows or slots, and the bytes needed."""

    location: str
    capacity: int
    nbytes: int


def allocate_first_that_fits(
    runtime: Runtime,
    choices: Sequence[LocationChoice],
    allocate: Callable[[LocationChoice], _Allocated],
) -> _Allocated:
    """Try the choices in order. Only the last may use the memory that operators need to run."""
    *others, last = choices
    for choice in others:
        if regions.fits(runtime, choice.location, choice.nbytes):
            try:
                return allocate(choice)
            except OutOfMemory:
                pass
    return allocate(last)


class GrowableColumn:
    """A GrowableColumn grows by a chunk of zeros at a time, with no copy.

    When its location has no more room, all its rows move to the next of ``locations``.
    """

    shard: RowSource
    """The rows. It is replaced whenever the column grows."""

    def __init__(
        self, runtime: Runtime, row_type: RowType, locations: Sequence[str], rows: int
    ) -> None:
        self.row_type = row_type
        self.capacity = 0
        self._runtime = runtime
        self._locations = list(locations)
        self._regions: list[Region] = []
        self._chunks: list[RowChunk] = []
        self.grow(None, max(rows, 1), 0)

    @property
    def location(self) -> str:
        return self._locations[0]

    def grow(self, scratch: ScratchSpace | None, rows: int, rows_per_copy: int) -> None:
        """Make room for at least ``rows``, or raise and change nothing.

        ``scratch`` and ``rows_per_copy`` are used if the rows must move.
        """
        if rows <= self.capacity:
            return
        width = self.row_type.nbytes
        choices = []
        for location in self._locations:
            kept_rows = self.capacity if location == self.location else 0
            for growth in (self.capacity // 2, self.capacity // 16):
                capacity = max(rows, self.capacity + growth, _MIN_BYTES // width)
                nbytes = width * (capacity - kept_rows)
                choices.append(LocationChoice(location=location, capacity=capacity, nbytes=nbytes))
        allocate_first_that_fits(
            self._runtime, choices, lambda choice: self._extend(choice, scratch, rows_per_copy)
        )

    def _extend(
        self, choice: LocationChoice, scratch: ScratchSpace | None, rows_per_copy: int
    ) -> None:
        runtime = self._runtime
        width = self.row_type.nbytes
        added = Region.private(runtime, choice.location, choice.nbytes, rmm=runtime.memory.rmm)
        moves = choice.location != self.location
        if moves:
            new_regions = [added]
            chunks = [RowChunk.at(added.address, first=0, stride=width)]
        else:
            new_regions = [*self._regions, added]
            chunks = [*self._chunks, RowChunk.at(added.address, first=self.capacity, stride=width)]
        shard = source_over(runtime, new_regions, chunks, width, range(choice.capacity))
        if scratch and moves:
            self._copy_to(scratch, shard, rows_per_copy)

        self.shard = shard
        self.capacity = choice.capacity
        self._regions = new_regions
        self._chunks = chunks
        del self._locations[: self._locations.index(choice.location)]

    def _copy_to(self, scratch: ScratchSpace, target: RowSource, rows_per_copy: int) -> None:
        width = self.row_type.nbytes
        for first in range(0, self.capacity, rows_per_copy):
            with scratch.inner() as inner:
                count = min(rows_per_copy, self.capacity - first)
                ids = consecutive_ids(inner, first, count)
                rows = scratch_rows(inner, count, width)
                self.shard.read(inner, count, ids, rows, RowByteRange(0, width))
                target.write(inner, count, ids, rows)
