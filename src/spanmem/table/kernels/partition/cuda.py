"""The partition on a GPU. kernels.cu describes the steps.

All of them are queued at once: the device lays the pieces out itself, in a block whose size is
bounded beforehand, so it never idles while the host reads the counts.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import ALIGNMENT, Block
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.work import Work
from spanmem.table.batch_data import BatchData
from spanmem.table.kernels.partition.plan import (
    MAX_SLOTS,
    LevelPlan,
    PartitionRoute,
    levels_of,
    max_output_bytes,
)
from spanmem.table.layout import Ints, PhysicalLayout

KERNELS = KernelModule(__file__)
WIDE = ("WIDE_COUNTS",)
NARROW_BELOW = 1 << 32  # with fewer items a level, and at most 256 slots, narrow words will do

# As in tile.cuh and kernels.cu.
_TILE, _THREADS, _STAGE_BYTES, _SCAN_COLUMNS = 4096, 512, 32768, 8


def scatter(
    work: Work, form: PhysicalLayout, batch: BatchData, keys: Ints, route: PartitionRoute
) -> tuple[Block, Ints]:
    return _CudaScatter(work, form, batch, route).run(keys)


class _CudaScatter:
    def __init__(
        self, work: Work, form: PhysicalLayout, batch: BatchData, route: PartitionRoute
    ) -> None:
        assert work.gpu is not None
        self._work, self._gpu, self._form, self._route = work, work.gpu, form, route
        self._batch = batch
        self._sources: list[int] = batch.addresses(work).tolist()
        self._widths: list[int] = batch.widths.tolist()
        self._counts: list[int] = batch.counts.tolist()
        self._opens: list[int] = form.child_levels.tolist()
        self._levels = levels_of(form, batch.widths)
        self._extent = 4 if max(self._counts) < NARROW_BELOW and route.slots <= 256 else 8
        self._words: list[int] = []

        # Scratch space, as offsets until it is allocated.
        self._size = 0
        self._totals = self._room(8 * form.level_count * route.slots)
        self._targets = self._room(8 * len(self._widths) * route.slots)
        slot_bytes = self._extent // 4
        self._slots = {
            n.number: self._room(slot_bytes * self._counts[n.number]) for n in self._levels
        }
        self._tallies = {
            n.number: self._room(self._extent * self._tiles(n) * self._row(n)) for n in self._levels
        }

    def run(self, keys: Ints) -> tuple[Block, Ints]:
        form, route, work = self._form, self._route, self._work
        key_table = self._table(keys.tolist())
        strips = self._table(
            zip(form.levels.tolist(), self._widths, form.is_offsets.tolist(), strict=True)
        )
        tables = [self._level_tables(level) for level in self._levels]
        lookup = self._table([])
        base = self._upload()

        for level, (sums, _, _, _) in zip(self._levels, tables, strict=True):
            self._count(level, base, (base + key_table, len(keys), base + lookup), base + sums)
        output = work.allocate(
            max_output_bytes(form, self._batch.counts, self._batch.widths, route.slots)
        )
        totals = work.host_array(form.level_count * route.slots, np.int64)
        layout = (base + strips, len(self._widths), form.level_count, route.slots)
        places = (base + self._totals, output.address, base + self._targets)
        self._launch("lay_out", (1, 1), (*layout, *places, arrays.address_of(totals)), MAX_SLOTS)
        counted = self._gpu.record(work.stream)
        for level, (_, passes, lists, leaves) in zip(self._levels, tables, strict=True):
            self._move(level, base, passes, base + lists, base + leaves)
        counted.synchronize()
        return output, totals.reshape(form.level_count, route.slots).T.copy()

    def _room(self, nbytes: int) -> int:
        start, self._size = self._size, self._size + round_up(nbytes, ALIGNMENT)
        return start

    def _table(self, rows: Iterable[Sequence[int]]) -> int:
        """Add to the tables that kernels read, which follow the scratch space."""
        start = self._size + 8 * len(self._words)
        for row in rows:
            self._words += row
        return start

    def _upload(self) -> int:
        """By a kernel, since a copy would queue behind any spilled data that is coming back."""
        lookup = self._route.lookup
        count = len(self._words) + (0 if lookup is None else -(-len(lookup) // 4))
        staged = self._work.host_array(count, np.int64)
        staged[: len(self._words)] = self._words
        if lookup is not None:
            staged[len(self._words) :].view(np.uint16)[: len(lookup)] = lookup
        base = self._work.allocate(self._size + 8 * count).address
        arguments = (arrays.address_of(staged), count, base + self._size)
        self._launch("upload", (-(-count // _THREADS), 1), arguments)
        return base

    def _tiles(self, level: LevelPlan) -> int:
        return -(-self._counts[level.number] // _TILE)

    def _row(self, level: LevelPlan) -> int:
        """The tallies of a tile: for each slot its items, and the elements of each list."""
        return (1 + len(level.lists)) * self._route.slots

    def _level_tables(self, level: LevelPlan) -> tuple[int, tuple[int, int], int, int]:
        """The level's tables of Sum, Pass (with their number), List and Leaf."""
        sources, widths = self._sources, self._widths
        sums = [(0, level.number), *((sources[s], self._opens[s]) for s in level.lists)]
        passes = [
            (sources[s], widths[s], s, first)
            for s in level.values
            for first in range(0, _TILE, _STAGE_BYTES // widths[s])
        ]
        lists: list[tuple[int, ...]] = []
        leaves: list[tuple[int, ...]] = []
        for strip in level.lists:
            mean = self._counts[self._opens[strip]] / max(self._counts[level.number], 1)
            lane_bits = min(max(int(mean - 0.01) // 4, 0).bit_length(), 5)
            lists.append((sources[strip], strip, len(leaves), len(level.leaves[strip]), lane_bits))
            leaves += [(sources[s], widths[s], s) for s in level.leaves[strip]]
        table = self._table
        return table(sums), (table(passes), len(passes)), table(lists), table(leaves)

    def _count(self, level: LevelPlan, base: int, keys: tuple[int, int, int], sums: int) -> None:
        route, count, tiles = self._route, self._counts[level.number], self._tiles(level)
        slots, tallies = base + self._slots[level.number], base + self._tallies[level.number]
        common = (slots, count, route.slots, tallies, self._row(level))
        if level.parent < 0:
            lookup = 0 if route.lookup is None else keys[2]
            routing = (route.partitions, route.first, route.step, lookup, route.seed)
            self._launch("assign_slots", (tiles, 1), (*common, *keys[:2], *routing))
        else:
            above = int(self._form.levels[level.parent])
            parents = (self._sources[level.parent], base + self._slots[above], self._counts[above])
            self._launch("inherit_slots", (-(-count // _THREADS), 1), (slots, count, *parents))
        first = int(level.parent < 0)
        self._launch("tally", (tiles, 1 + len(level.lists) - first), (*common, sums, first))
        arguments = (tallies, tiles, self._row(level), route.slots, sums, base + self._totals)
        self._launch("scan_tallies", (-(-self._row(level) // _SCAN_COLUMNS), 1), arguments, 1024)

    def _move(
        self, level: LevelPlan, base: int, passes: tuple[int, int], lists: int, leaves: int
    ) -> None:
        slots, tiles, extent = self._route.slots, self._tiles(level), self._extent
        common = (
            *(base + self._slots[level.number], self._counts[level.number], slots),
            *(base + self._tallies[level.number], self._row(level), base + self._targets),
        )
        even = round_up(slots, 8)
        sorted_bytes, counter_bytes = 4 * _TILE + (extent + 2) * even, _THREADS // 16 * even
        if level.values:
            stage = _STAGE_BYTES + 16
            shared = stage + max(stage, sorted_bytes + counter_bytes)
            arguments = (*common, base + passes[0], passes[1])
            self._launch("move_values", (tiles, 1), arguments, shared=shared)
        if level.lists:
            # Few rows with long lists would leave most of the GPU idle.
            longest = max(self._counts[self._opens[s]] for s in level.lists)
            shares = min(max(longest // max(tiles, 1) >> 18, 1), 256)
            shared = sorted_bytes + max(counter_bytes, extent * (2 * (_TILE + 4) + even))
            tables = (lists, len(level.lists), leaves)
            self._launch("move_lists", (tiles, shares), (*common, *tables), shared=shared)

    def _launch(
        self,
        name: str,
        grid: tuple[int, int],
        arguments: tuple[int, ...],
        threads: int = _THREADS,
        shared: int = 0,
    ) -> None:
        if all(grid):
            defines = WIDE if self._extent == 8 else ()
            KERNELS.launch(
                self._work,
                name,
                *arguments,
                grid=grid,
                threads=threads,
                shared_bytes=shared,
                defines=defines,
            )
