"""The sort on a GPU. kernels.cu describes it."""

from collections.abc import Sequence

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import Block
from spanmem.runtime.scalars import allocate_filled, read_words, upload_words
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor, FlatColumn, ValueKind
from spanmem.table.kernels.partition.cuda import KERNELS as PARTITION_KERNELS

_KERNELS = KernelModule(__file__)
_TILE, _THREADS, _DIGITS, _NULLS, _LENGTH = 4096, 512, 256, -1, -2
_MOST_RADIX_TEXT = 64
_WORD = (1 << 64) - 1


def order(work: Work, keys: Sequence[FlatColumn], signs: Sequence[int]) -> Block:
    sort, described = _CudaSort(work, keys[0].rows), [key.descriptor(work) for key in keys]
    if keys[0].rows <= _TILE or not sort.by_radix(described, signs):
        sort.by_merging(described, signs)
    return sort.orders[0]


class _CudaSort:
    def __init__(self, work: Work, rows: int) -> None:
        self._work, self._rows = work, rows
        self.orders = [work.allocate(4 * rows), work.allocate(4 * rows)]
        _KERNELS.run(work, "number_rows", rows, self.orders[0].address)

    def by_merging(self, keys: list[ColumnDescriptor], signs: Sequence[int]) -> None:
        """What `by_radix` has done keeps equal rows in their order, so it does no harm."""
        work, run = self._work, 1
        table = upload_words(work, [*keys, signs])
        while run < self._rows:
            orders = (block.address for block in self.orders)
            arguments = table, len(keys), table + 40 * len(keys), run, *orders
            _KERNELS.run(work, "merge_runs", self._rows, *arguments)
            self.orders.reverse()
            run *= 2

    def by_radix(self, keys: list[ColumnDescriptor], signs: Sequence[int]) -> bool:
        """False if it gave up at a long text."""
        work, rows = self._work, self._rows
        self._words = [work.allocate(8 * rows).address, work.allocate(8 * rows).address]
        self._tiles = -(-rows // _TILE)
        self._totals = work.allocate(8 * _DIGITS + 4 * _DIGITS * self._tiles).address
        self._sums = upload_words(work, [(0, 0)])
        for key, sign in reversed(list(zip(keys, signs, strict=True))):
            parts: Sequence[int] = range(max(key[1] // 8, 1))
            if key[0] == ValueKind.BYTES:
                spread = self._extract(key, _LENGTH, sign)
                longest = spread[0 if sign < 0 else 1]
                if longest > _MOST_RADIX_TEXT:
                    return False
                self._sort_words(*spread)
                parts = range(-(-longest // 8))[::-1]
            for part in [*parts, _NULLS] if key[3] else parts:
                self._sort_words(*self._extract(key, part, sign))
        return True

    def _extract(self, key: ColumnDescriptor, part: int, sign: int) -> list[int]:
        spread = allocate_filled(self._work, 32).address
        arguments = key, part, -(sign < 0), self.orders[0].address, self._words[0], spread
        self._run("extract_words", *arguments)
        return [word & _WORD for word in read_words(self._work, spread, 4)]

    def _sort_words(self, not_least: int, greatest: int, ones: int, zeros: int) -> None:
        if not (varying := ones & zeros):
            return
        gpu, totals, tallies = self._work.gpu, self._totals, self._totals + 8 * _DIGITS
        assert gpu is not None
        least = not_least ^ _WORD
        shifts = range((varying & -varying).bit_length() - 1, (greatest - least).bit_length(), 8)
        for shift in shifts:
            digit = least - (least >> 63 << 64), shift
            self._run("tally_digits", self._words[0], digit, tallies)
            scan = tallies, self._tiles, _DIGITS, _DIGITS, self._sums, totals
            PARTITION_KERNELS.launch(
                self._work, "scan_tallies", *scan, grid=(_DIGITS // 8, 1), threads=1024
            )
            old = self._words[0], self.orders[0].address
            new = self._words[1] * (shift != shifts[-1]), self.orders[1].address
            self._run("move_by_digit", *old, digit, tallies, totals, *new, shared_bytes=12 * _TILE)
            self._words.reverse()
            self.orders.reverse()

    def _run(self, name: str, *arguments: int | tuple[int, ...], shared_bytes: int = 0) -> None:
        options = {"tile": _TILE, "threads": _THREADS, "shared_bytes": shared_bytes}
        _KERNELS.run(self._work, name, self._rows, *arguments, grid=None, **options)
