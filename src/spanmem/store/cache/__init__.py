"""A cache in the compute tier, in front of any source. kernels.cu says what it keeps."""

from typing import NamedTuple

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import read_words
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.rows import StridedRows, consecutive_ids, move, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.local import RowByteRange, RowSource

WAYS, SKETCH = 8, 4
BYTES_A_SLOT = 8 + 4 + 4 * SKETCH + 1
_READS_BEFORE_AGEING = 16  # for each slot
_SCRATCH_BYTES, _SCRATCH_ASIDE = 72, 36  # for each id
_READ, _WRITE_THROUGH, _WRITE_BACK = range(3)
_KERNELS = KernelModule(__file__)


class CacheSets(NamedTuple):
    tags: int
    uses: int
    heat: int
    dirty: int
    tally: int
    length: int


class CachedRowSource:
    """A `RowSource`. Each read calls the one ``behind`` it once, which may therefore be collective."""

    direct = None

    def __init__(
        self, runtime: Runtime, behind: RowSource, width: int, rows: int, write_back: bool
    ) -> None:
        self.behind, self._width, self._write_back = behind, width, write_back
        self._slots = slots = round_up(max(rows, 1), WAYS)
        self._index_bytes = round_up(BYTES_A_SLOT * slots, 256)
        location, nbytes = (
            "cuda" if runtime.gpu else "cpu",
            self._index_bytes + 256 + (slots + 1) * width,
        )
        self._region = Region.private(runtime, location, nbytes)
        tags = self._region.address
        heat, tally = tags + 12 * slots, tags + self._index_bytes
        self._sets = CacheSets(
            tags, tags + 8 * slots, heat, heat + 4 * SKETCH * slots, tally, slots // WAYS
        )
        self._rows = StridedRows(tally + 256, width, 0, slots + 1)  # the last stays zeros
        self._stream = runtime.gpu and runtime.gpu.cupy.cuda.Stream(non_blocking=True)
        self._reads, self._used, self._dirty = 0, False, False

    def read(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        span: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        width = self._width
        whole = out if span.width == width else scratch_rows(step, count, width)
        step.expect(_SCRATCH_BYTES * count + (1 << 17))
        slots, misses = self._probe(step, count, ids, _READ, self._slots if fill else -1)
        with step.aside(self._stream, _SCRATCH_ASIDE * count + 1024) as aside:
            self.behind.read(step, count, misses, whole, RowByteRange(0, width), fill=False)
            # While those cross the bus:
            move(aside, count, (self._rows, slots), (whole, 0), width)
            wanted, claims = DedupedIds(aside, count, misses).distinct(), aside.take(16 * count)
            evicted = claims + 8 * count
            _KERNELS.run(aside, "admit", count, wanted, self._sets, claims, evicted)
        try:
            if self._dirty:
                self.behind.write(step, count, evicted, self._rows, claims)
        except BaseException:
            step.fill(self._sets.uses, 4 * self._slots, 0)  # which ends the claims
            raise
        move(step, count, (whole, 0), (self._rows, claims), width, sparse=True)
        _KERNELS.run(step, "occupy", count, wanted, self._sets, claims)
        if whole is not out:
            move(step, count, (whole.shifted(span.offset), 0), (out, 0), span.width)
        self._used, self._reads = True, self._reads + count
        if self._reads >= _READS_BEFORE_AGEING * self._slots:
            self._reads = 0
            _KERNELS.run(step, "age", (1 + SKETCH) * self._slots, self._sets.uses)

    def write(
        self, step: ScratchSpace, count: int, ids: int, rows: StridedRows, picks: int = 0
    ) -> None:
        self._dirty |= self._write_back and self._used
        purpose = _WRITE_BACK if self._write_back else _WRITE_THROUGH
        slots, misses = self._probe(step, count, ids, purpose)
        move(step, count, (rows, picks), (self._rows, slots), self._width)
        self.behind.write(step, count, misses if self._write_back else ids, rows, picks)

    def flush(self, step: ScratchSpace, most: int) -> None:
        """Write dirty rows back, ``most`` slots at a time."""
        for first in range(0, self._slots if self._dirty else 0, most):
            with step.inner() as part:
                count = min(most, self._slots - first)
                _KERNELS.run(
                    part, "list_dirty", count, first, self._sets, ids := part.take(8 * count)
                )
                self.behind.write(part, count, ids, self._rows, consecutive_ids(part, first, count))
        if self._dirty:
            step.fill(self._sets.dirty, self._slots, 0)
            self._dirty = False

    def drop(self, step: ScratchSpace) -> None:
        """Forget all rows, dirty ones too."""
        if self._used:
            step.fill(self._sets.tags, self._index_bytes, 0)
            self._used = self._dirty = False

    def counts(self, step: ScratchSpace) -> list[int]:
        """Hits and misses so far."""
        return read_words(step, self._sets.tally, 2)

    def _probe(
        self, step: ScratchSpace, count: int, ids: int, purpose: int, blank: int = -1
    ) -> tuple[int, int]:
        slots = step.take(16 * count)
        _KERNELS.run(
            step, "probe", count, ids, self._sets, purpose, blank, slots, slots + 8 * count
        )
        return slots, slots + 8 * count
