"""The row source that caches another."""

from typing import NamedTuple

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import read_words
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.rows import StridedRows, consecutive_ids, move, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.base import RowByteRange, RowSource

KERNELS = KernelModule(__file__)

# These are as in kernels.cu.
WAYS = 8
COUNTERS_PER_SLOT = 4
READ, WRITE_THROUGH, WRITE_BACK = range(3)

INDEX_BYTES_PER_SLOT = 8 + 4 + 4 * COUNTERS_PER_SLOT + 1
"""What a slot takes beside its row: its tag, its uses, its share of the sketch, and its flag."""

_READS_PER_SLOT_BEFORE_AGEING = 16
_SCRATCH_BYTES_PER_ID = 72
_CONCURRENT_SCRATCH_BYTES_PER_ID = 36
_STATS_BYTES = 256


class CacheSets(NamedTuple):
    """The addresses of a cache's index. Each set is `WAYS` consecutive slots."""

    tags: int
    """An int64 for each slot: its row's id plus 1, or 0."""
    uses: int
    """An int32 for each slot: how often its row was read."""
    sketch: int
    """Hashed int32 counters of how often ids have missed."""
    dirty: int
    """A byte for each slot: whether its row is newer than the backing source's."""
    stats: int
    """Two int64s: the hits and the misses so far."""
    set_count: int


class CachedRowSource:
    """A `RowSource` that keeps the most frequent rows of a ``backing`` source.

    Each read calls the backing source exactly once, so that may be a collective call.
    """

    direct = None

    def __init__(
        self, runtime: Runtime, backing: RowSource, width: int, rows: int, write_back: bool
    ) -> None:
        self._backing = backing
        self._width = width
        self._write_back = write_back
        self._stream = runtime.gpu and runtime.gpu.cupy.cuda.Stream(non_blocking=True)
        self._reads_since_ageing = 0
        self._may_have_rows = False
        self._may_be_dirty = False

        # One region has the index, the statistics, the rows, and a last row that stays zeros.
        slots = self._slots = round_up(max(rows, 1), WAYS)
        self._index_bytes = round_up(INDEX_BYTES_PER_SLOT * slots, 256)
        nbytes = self._index_bytes + _STATS_BYTES + (slots + 1) * width
        self._region = Region.private(runtime, "cuda" if runtime.gpu else "cpu", nbytes)
        tags = self._region.address
        uses = tags + 8 * slots
        sketch = uses + 4 * slots
        stats = tags + self._index_bytes
        self._sets = CacheSets(
            tags=tags,
            uses=uses,
            sketch=sketch,
            dirty=sketch + 4 * COUNTERS_PER_SLOT * slots,
            stats=stats,
            set_count=slots // WAYS,
        )
        self._rows = StridedRows.packed(stats + _STATS_BYTES, width=width, count=slots + 1)

    def read(
        self,
        scratch: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        byte_range: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        width = self._width
        whole_rows = out if byte_range.width == width else scratch_rows(scratch, count, width)
        scratch.preallocate(_SCRATCH_BYTES_PER_ID * count + (1 << 17))
        absent_slot = self._slots if fill else -1
        slots, misses = self._probe(scratch, count, ids, READ, absent_slot)

        other_bytes = _CONCURRENT_SCRATCH_BYTES_PER_ID * count + 1024
        with scratch.concurrent(self._stream, other_bytes) as other:
            self._backing.read(
                scratch, count, misses, whole_rows, RowByteRange(0, width), fill=False
            )
            # While the misses cross the bus, copy the hits and choose the misses to keep.
            move(other, count, self._rows, whole_rows, width, source_ids=slots)
            distinct_misses = DedupedIds(other, count, misses).mask_duplicates()
            claimed = other.take(16 * count)
            evicted = claimed + 8 * count
            KERNELS.run(other, "admit", count, distinct_misses, self._sets, claimed, evicted)

        try:
            if self._may_be_dirty:
                self._backing.write(scratch, count, evicted, self._rows, claimed)
        except BaseException:
            scratch.fill(self._sets.uses, 4 * self._slots, 0)  # which ends the claims
            raise
        move(scratch, count, whole_rows, self._rows, width, target_ids=claimed, sparse=True)
        KERNELS.run(scratch, "occupy", count, distinct_misses, self._sets, claimed)
        self._may_have_rows = True

        if whole_rows is not out:
            move(scratch, count, whole_rows.shifted(byte_range.offset), out, byte_range.width)
        self._age(scratch, count)

    def write(
        self, scratch: ScratchSpace, count: int, ids: int, rows: StridedRows, row_ids: int = 0
    ) -> None:
        if self._write_back and self._may_have_rows:
            self._may_be_dirty = True
        purpose = WRITE_BACK if self._write_back else WRITE_THROUGH
        slots, misses = self._probe(scratch, count, ids, purpose)
        move(scratch, count, rows, self._rows, self._width, source_ids=row_ids, target_ids=slots)
        self._backing.write(scratch, count, misses if self._write_back else ids, rows, row_ids)

    def flush(self, scratch: ScratchSpace, max_rows: int) -> None:
        """Write the dirty rows back, looking at ``max_rows`` slots at a time."""
        if not self._may_be_dirty:
            return
        for first in range(0, self._slots, max_rows):
            with scratch.inner() as inner:
                count = min(max_rows, self._slots - first)
                ids = inner.take(8 * count)
                KERNELS.run(inner, "list_dirty", count, first, self._sets, ids)
                slots = consecutive_ids(inner, first, count)
                self._backing.write(inner, count, ids, self._rows, slots)
        scratch.fill(self._sets.dirty, self._slots, 0)
        self._may_be_dirty = False

    def invalidate(self, scratch: ScratchSpace) -> None:
        """Forget all rows, dirty ones too."""
        if self._may_have_rows:
            scratch.fill(self._sets.tags, self._index_bytes, 0)
            self._may_have_rows = False
            self._may_be_dirty = False

    def hits_and_misses(self, scratch: ScratchSpace) -> list[int]:
        """Return the totals so far. This waits for the GPU."""
        return read_words(scratch, self._sets.stats, 2)

    def _probe(
        self, scratch: ScratchSpace, count: int, ids: int, purpose: int, absent_slot: int = -1
    ) -> tuple[int, int]:
        """Return the addresses of the slots of the hits, and of the ids of the misses."""
        slots = scratch.take(16 * count)
        misses = slots + 8 * count
        KERNELS.run(scratch, "probe", count, ids, self._sets, purpose, absent_slot, slots, misses)
        return slots, misses

    def _age(self, scratch: ScratchSpace, reads: int) -> None:
        """Halve all counts now and then, so that rows which were once frequent can leave."""
        self._reads_since_ageing += reads
        if self._reads_since_ageing >= _READS_PER_SLOT_BEFORE_AGEING * self._slots:
            self._reads_since_ageing = 0
            KERNELS.run(scratch, "age", (1 + COUNTERS_PER_SLOT) * self._slots, self._sets.uses)
