"""The partition on a GPU. kernels.cu describes the steps.

All of them are queued at once: the device lays the pieces out itself, in a block whose size is
bounded beforehand, so it never idles while the host reads the counts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Argument, words_of
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import ALIGNMENT, MemoryBlock
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor
from spanmem.table.kernels.levels import LevelPlan, levels_of
from spanmem.table.kernels.offsets import NO_OFFSETS, Offsets
from spanmem.table.kernels.partition.plan import MAX_SLOTS, PartitionRoute, max_output_bytes
from spanmem.table.kernels.partition.structs import (
    ColumnBuffer,
    CopyPass,
    LeafBuffer,
    ListBuffer,
    TallySource,
)
from spanmem.table.layout import Ints, PhysicalLayout

KERNELS = KernelModule(__file__)
WIDE = ("WIDE_COUNTS",)
"""The macro that compiles the kernels with 64-bit counts and 16-bit slots."""
NARROW_BELOW = 1 << 32
"""With fewer items on every level, and at most 256 slots, the narrow kernels will do."""

# As in tile.cuh and kernels.cu.
_TILE = 4096
_THREADS = 512
_STAGE_BYTES = 32768
SCAN_COLUMNS = 8
SCAN_THREADS = 1024


def scatter(
    work: Work,
    layout: PhysicalLayout,
    counts: Ints,
    widths: Ints,
    sources: Ints,
    keys: Sequence[ColumnDescriptor],
    route: PartitionRoute,
) -> tuple[MemoryBlock, Ints]:
    """Partition a batch. This waits for the counts, and returns while the rows are still moving."""
    return _CudaScatter(work, layout, counts, widths, sources, route).run(keys)


@dataclass(slots=True)
class _LevelTables:
    """The offsets in the scratch block of a level's arrays of structs."""

    tally_sources: int
    passes: int
    pass_count: int
    lists: int
    leaves: int


class _CudaScatter:
    """A _CudaScatter queues the kernels that partition one batch.

    They share one scratch block: first the arrays that they write, and then the tables that they
    read. Places in it are kept as offsets, because it is allocated only once its size is known.
    """

    def __init__(
        self,
        work: Work,
        layout: PhysicalLayout,
        counts: Ints,
        widths: Ints,
        sources: Ints,
        route: PartitionRoute,
    ) -> None:
        self._work = work
        self._layout = layout
        self._route = route
        self._sources: list[int] = sources.tolist()
        self._widths: list[int] = widths.tolist()
        self._counts: list[int] = counts.tolist()
        self._child_levels: list[int] = layout.child_levels.tolist()
        self._levels = levels_of(layout, widths)
        self._count_array, self._width_array = counts, widths
        is_narrow = max(self._counts) < NARROW_BELOW and route.slots <= 256
        self._tally_bytes = 4 if is_narrow else 8
        self._defines = () if is_narrow else WIDE
        slot_bytes = 1 if is_narrow else 2

        self._scratch = 0  # the block's address, once it is allocated
        self._scratch_bytes = 0
        self._table_words: list[int] = []
        self._totals = self._reserve(8 * layout.level_count * route.slots)
        self._targets = self._reserve(8 * len(self._widths) * route.slots)
        self._slots: dict[int, int] = {}
        self._tallies: dict[int, int] = {}
        for level in self._levels:
            self._slots[level.number] = self._reserve(slot_bytes * self._counts[level.number])
        for level in self._levels:
            tally_count = self._tiles(level) * self._tallies_per_tile(level)
            self._tallies[level.number] = self._reserve(self._tally_bytes * tally_count)

    def run(self, keys: Sequence[ColumnDescriptor]) -> tuple[MemoryBlock, Ints]:
        layout, work, slot_count = self._layout, self._work, self._route.slots
        assert work.gpu is not None
        key_table = self._add_table(keys)
        buffer_table = self._add_buffer_table()
        level_tables = [self._add_level_tables(level) for level in self._levels]
        lookup_table = self._add_table([])  # `_upload_tables` puts the route's lookup last
        scratch = self._scratch = self._upload_tables()

        for level, tables in zip(self._levels, level_tables, strict=True):
            if level.parent < 0:
                self._assign_slots(level, scratch + key_table, len(keys), scratch + lookup_table)
            else:
                self._inherit_slots(level)
            self._tally(level, scratch + tables.tally_sources)

        nbytes = max_output_bytes(layout, self._count_array, self._width_array, slot_count)
        output = work.allocate(nbytes)
        totals_on_host = work.host_array(layout.level_count * slot_count, np.int64)
        arguments = (
            scratch + buffer_table,
            len(self._widths),
            layout.level_count,
            slot_count,
            scratch + self._totals,
            output.address,
            scratch + self._targets,
            arrays.address_of(totals_on_host),
        )
        self._launch("lay_out", (1, 1), arguments, threads=MAX_SLOTS)
        counted = work.gpu.record(work.stream)

        for level, tables in zip(self._levels, level_tables, strict=True):
            self._move(level, tables)
        counted.synchronize()
        return output, totals_on_host.reshape(layout.level_count, slot_count).T.copy()

    def _reserve(self, nbytes: int) -> int:
        """Set scratch space aside, and return its offset. Call this before `_add_table`."""
        offset = self._scratch_bytes
        self._scratch_bytes += round_up(nbytes, ALIGNMENT)
        return offset

    def _add_table(self, rows: Iterable[tuple[Argument, ...]]) -> int:
        """Add an array of structs for kernels to read, and return its offset."""
        offset = self._scratch_bytes + 8 * len(self._table_words)
        for row in rows:
            self._table_words += words_of(row)
        return offset

    def _upload_tables(self) -> int:
        """Allocate the scratch block, fill its tables, and return its address.

        A kernel uploads them, since a copy would queue behind any spilled data that is coming back.
        """
        words, lookup = self._table_words, self._route.lookup
        lookup_words = 0 if lookup is None else -(-len(lookup) // 4)
        count = len(words) + lookup_words
        staged = self._work.host_array(count, np.int64)
        staged[: len(words)] = words
        if lookup is not None:
            staged[len(words) :].view(np.uint16)[: len(lookup)] = lookup
        scratch = self._work.allocate(self._scratch_bytes + 8 * count).address
        arguments = arrays.address_of(staged), count, scratch + self._scratch_bytes
        self._launch("upload", (-(-count // _THREADS), 1), arguments)
        return scratch

    def _offsets(self, column_buffer: int) -> Offsets:
        return Offsets(data=self._sources[column_buffer], width=self._widths[column_buffer])

    def _tiles(self, level: LevelPlan) -> int:
        return -(-self._counts[level.number] // _TILE)

    def _tallies_per_tile(self, level: LevelPlan) -> int:
        """Count a tile's tallies: for each slot its items, and the elements of each list."""
        return (1 + len(level.lists)) * self._route.slots

    def _add_buffer_table(self) -> int:
        levels, is_offsets = self._layout.levels.tolist(), self._layout.is_offsets.tolist()
        return self._add_table(
            ColumnBuffer(level=levels[i], width=width, is_offsets=is_offsets[i])
            for i, width in enumerate(self._widths)
        )

    def _add_level_tables(self, level: LevelPlan) -> _LevelTables:
        sources, widths, child_levels = self._sources, self._widths, self._child_levels
        tally_sources = [TallySource(offsets=NO_OFFSETS, level=level.number)]
        tally_sources += [
            TallySource(offsets=self._offsets(offsets), level=child_levels[offsets])
            for offsets in level.lists
        ]
        passes = [
            CopyPass(source=sources[values], width=widths[values], buffer=values, first=first_item)
            for values in level.values
            for first_item in range(0, _TILE, _STAGE_BYTES // widths[values])
        ]
        lists: list[ListBuffer] = []
        leaves: list[LeafBuffer] = []
        for offsets in level.lists:
            own_leaves = level.leaves[offsets]
            mean_length = self._counts[child_levels[offsets]] / max(self._counts[level.number], 1)
            # Up to a warp copies one list, at about four elements a lane.
            lane_bits = min(max(int(mean_length - 0.01) // 4, 0).bit_length(), 5)
            lists.append(
                ListBuffer(
                    offsets=self._offsets(offsets),
                    buffer=offsets,
                    first_leaf=len(leaves),
                    leaf_count=len(own_leaves),
                    lane_bits=lane_bits,
                )
            )
            leaves += [
                LeafBuffer(source=sources[leaf], width=widths[leaf], buffer=leaf)
                for leaf in own_leaves
            ]
        return _LevelTables(
            tally_sources=self._add_table(tally_sources),
            passes=self._add_table(passes),
            pass_count=len(passes),
            lists=self._add_table(lists),
            leaves=self._add_table(leaves),
        )

    def _level_arguments(self, level: LevelPlan) -> tuple[int, ...]:
        """Return the five arguments with which most of the kernels begin."""
        return (
            self._scratch + self._slots[level.number],
            self._counts[level.number],
            self._route.slots,
            self._scratch + self._tallies[level.number],
            self._tallies_per_tile(level),
        )

    def _assign_slots(self, level: LevelPlan, keys: int, key_count: int, lookup: int) -> None:
        route = self._route
        arguments = (
            *self._level_arguments(level),
            keys,
            key_count,
            route.partitions,
            route.first,
            route.step,
            0 if route.lookup is None else lookup,
            route.seed,
        )
        self._launch("assign_slots", (self._tiles(level), 1), arguments)

    def _inherit_slots(self, level: LevelPlan) -> None:
        count = self._counts[level.number]
        parent_level = int(self._layout.levels[level.parent])
        arguments = (
            self._scratch + self._slots[level.number],
            count,
            self._offsets(level.parent),
            self._scratch + self._slots[parent_level],
            self._counts[parent_level],
        )
        self._launch("inherit_slots", (-(-count // _THREADS), 1), arguments)

    def _tally(self, level: LevelPlan, tally_sources: int) -> None:
        """Count each tile's items and list elements by slot, and scan the counts down the tiles."""
        tiles, per_tile = self._tiles(level), self._tallies_per_tile(level)
        first_source = int(level.parent < 0)  # assign_slots has counted the rows already
        grid = tiles, 1 + len(level.lists) - first_source
        self._launch("tally", grid, (*self._level_arguments(level), tally_sources, first_source))
        tallies = self._scratch + self._tallies[level.number]
        arguments = (
            tallies,
            tiles,
            per_tile,
            self._route.slots,
            tally_sources,
            self._scratch + self._totals,
        )
        grid = -(-per_tile // SCAN_COLUMNS), 1
        self._launch("scan_tallies", grid, arguments, threads=SCAN_THREADS)

    def _move(self, level: LevelPlan, tables: _LevelTables) -> None:
        scratch, tiles, tally_bytes = self._scratch, self._tiles(level), self._tally_bytes
        common = *self._level_arguments(level), scratch + self._targets
        # The shared memory of tile.cuh's SortedTile, and what its sort needs besides.
        padded_slots = round_up(self._route.slots, 8)
        sorted_tile_bytes = 4 * _TILE + (tally_bytes + 2) * padded_slots
        counter_bytes = _THREADS // 16 * padded_slots
        if level.values:
            stage_bytes = _STAGE_BYTES + 16
            shared_bytes = stage_bytes + max(stage_bytes, sorted_tile_bytes + counter_bytes)
            arguments = *common, scratch + tables.passes, tables.pass_count
            self._launch("move_values", (tiles, 1), arguments, shared_bytes=shared_bytes)
        if level.lists:
            # Few rows with long lists would leave most of the GPU idle.
            elements = max(self._counts[self._child_levels[offsets]] for offsets in level.lists)
            blocks_per_tile = min(max((elements // max(tiles, 1)) >> 18, 1), 256)
            offset_bytes = tally_bytes * (2 * (_TILE + 4) + padded_slots)
            shared_bytes = sorted_tile_bytes + max(counter_bytes, offset_bytes)
            arguments = *common, scratch + tables.lists, len(level.lists), scratch + tables.leaves
            grid = tiles, blocks_per_tile
            self._launch("move_lists", grid, arguments, shared_bytes=shared_bytes)

    def _launch(
        self,
        name: str,
        grid: tuple[int, int],
        arguments: tuple[Argument, ...],
        *,
        threads: int = _THREADS,
        shared_bytes: int = 0,
    ) -> None:
        if all(grid):
            KERNELS.launch(
                self._work,
                name,
                *arguments,
                grid=grid,
                threads=threads,
                shared_bytes=shared_bytes,
                defines=self._defines,
            )
