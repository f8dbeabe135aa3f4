"""Gathers rows by their numbers, for every type. `RecordBatch.take` is the way to call it.

lists.py has the selection vectors that a filter gathers by, and the prefix sums for lists.
"""

from functools import lru_cache

import numpy as np

from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.scalars import DeviceScalars, allocate_filled, upload_words
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor, FlatColumn, ValueKind
from spanmem.table.kernels.levels import LevelPlan, levels_of
from spanmem.table.kernels.offsets import Offsets
from spanmem.table.kernels.take.lists import KERNELS, TILE, write_taken_offsets
from spanmem.table.kernels.take.structs import BufferMove
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout, offset_width

# As in kernels.cu.
_THREADS = 256
_GATHER_TILE = 1024


class TakeTooLarge(Exception):
    """The rows that were asked for would take more bytes than were allowed."""


@lru_cache(1024)
def _plan(
    layout: PhysicalLayout, source_widths: bytes, makes_nulls: bool
) -> tuple[list[int], dict[int, LevelPlan]]:
    """Return the widths of a gather's result if its offsets are narrow, and its levels."""
    widths = np.where(layout.is_offsets, layout.widths, np.frombuffer(source_widths, np.int64))
    if makes_nulls:
        for node in layout.columns:
            if node.mask >= 0:
                widths[node.mask] = 1
    return widths.tolist(), {level.number: level for level in levels_of(layout, widths)}


class Gather:
    """A Gather copies some rows of one batch's column buffers, which lie at ``sources``.

    After `run`, its attributes are the fields of the resulting `RecordBatch`. The column buffers
    of a level share one allocation, and the leaves under that level share another.
    """

    def __init__(
        self, work: Work, layout: PhysicalLayout, widths: Ints, sources: Ints, missing: int | None
    ) -> None:
        self._work = work
        self._sources: list[int] = sources.tolist()
        self._source_widths = widths
        self._missing = -1 if missing is None else missing
        self._child_levels: list[int] = layout.child_levels.tolist()
        self._bytes_left: int | None = None
        self._blocks: list[MemoryBlock] = []
        narrow_widths, self._levels = _plan(layout, widths.tobytes(), missing == -1)
        self.widths = narrow_widths.copy()
        self.counts = [0] * layout.level_count
        self.buffer_indices = [0] * len(self.widths)
        self.byte_offsets = [0] * len(self.widths)

    def run(self, index: FlatColumn | range, max_bytes: int | None) -> tuple[Buffer, ...]:
        """Queue the kernels, and return the result's buffers. A single row is never too large."""
        if isinstance(index, range):
            rows = len(index)
            descriptor = ColumnDescriptor(extra=index.start)  # With no data, it counts from there.
        else:
            rows = index.rows
            descriptor = index.descriptor(self._work)
        self._bytes_left = max_bytes if rows > 1 else None
        self._gather_level(self._levels[0], rows, descriptor, self._missing)
        return tuple(map(self._work.make_spillable, self._blocks))

    def _gather_level(
        self, level: LevelPlan, count: int, index: ColumnDescriptor, missing: int
    ) -> None:
        self.counts[level.number] = count
        lengths = dict.fromkeys(level.values, count) | dict.fromkeys(level.lists, count + 1)
        targets = self._allocate(lengths, zeroed=not count)
        moves = [
            BufferMove(source=self._sources[i], target=targets[i], width=self.widths[i])
            for i in level.values
        ]
        if moves:
            arguments = index, missing, upload_words(self._work, moves), len(moves)
            KERNELS.run(self._work, "gather", count, *arguments, tile=_GATHER_TILE)
        if level.lists:
            self._gather_lists(level, index, missing, targets)

    def _gather_lists(
        self, level: LevelPlan, index: ColumnDescriptor, missing: int, targets: dict[int, int]
    ) -> None:
        """Write a level's offsets, wait for the numbers of their elements, and gather those."""
        work, sources = self._work, self._sources
        count = self.counts[level.number]

        def old_and_new(offsets: int) -> tuple[Offsets, Offsets]:
            old = Offsets(data=sources[offsets], width=int(self._source_widths[offsets]))
            return old, Offsets(data=targets[offsets], width=self.widths[offsets])

        def write_offsets(lists: list[int]) -> dict[int, int]:
            scalars = DeviceScalars(work, len(lists))
            for position, offsets in enumerate(lists if count else ()):
                total = scalars.address + 8 * position
                write_taken_offsets(work, count, index, missing, *old_and_new(offsets), total)
            return dict(zip(lists, scalars.read(), strict=True))

        totals = write_offsets(level.lists)
        for offsets, total in totals.items():
            if offset_width(total) > self.widths[offsets]:  # They have wrapped.
                self.widths[offsets] = offset_width(total)
                targets |= self._allocate({offsets: count + 1})
                write_offsets([offsets])
        leaf_targets = self._allocate(
            {leaf: total for offsets, total in totals.items() for leaf in level.leaves[offsets]}
        )

        for offsets, total in totals.items():
            child_level = self._child_levels[offsets]
            self.counts[child_level] = total
            lists = index, missing, *old_and_new(offsets)
            if child_level in self._levels:
                self._gather_elements(self._levels[child_level], total, lists, count)
            elif total:
                lane_bits = (total // (4 * count)).bit_length()  # about 4 elements a thread
                grid = -(-(count << lane_bits) // _THREADS), 1
                for leaf in level.leaves[offsets]:
                    move = BufferMove(
                        source=sources[leaf], target=leaf_targets[leaf], width=self.widths[leaf]
                    )
                    KERNELS.run(work, "copy_lists", count, *lists, move, lane_bits, grid=grid)

    def _gather_elements(
        self,
        level: LevelPlan,
        total: int,
        lists: tuple[ColumnDescriptor, int, Offsets, Offsets],
        list_count: int,
    ) -> None:
        """Gather the elements of lists that hold lists, by each element's index in the source."""
        work = self._work
        self._charge(8 * total)
        indices = work.allocate(8 * total).address
        KERNELS.run(work, "list_elements", total, 0, *lists, list_count, indices, 0, tile=TILE)
        index = ColumnDescriptor(kind=int(ValueKind.SIGNED), width=8, data=indices)
        self._gather_level(level, total, index, missing=-1)

    def _charge(self, nbytes: int) -> None:
        if self._bytes_left is not None:
            self._bytes_left -= nbytes
            if self._bytes_left < 0:
                raise TakeTooLarge

    def _allocate(self, lengths: dict[int, int], zeroed: bool = False) -> dict[int, int]:
        """Allocate one block for column buffers of these lengths, and return their addresses."""
        if not lengths:
            return {}
        nbytes = 0
        for index, length in lengths.items():
            self.buffer_indices[index] = len(self._blocks)
            self.byte_offsets[index] = nbytes
            nbytes += round_up(length * self.widths[index], BUFFER_ALIGNMENT)
        self._charge(nbytes)
        block = allocate_filled(self._work, nbytes) if zeroed else self._work.allocate(nbytes)
        self._blocks.append(block)
        return {index: block.address + self.byte_offsets[index] for index in lengths}
