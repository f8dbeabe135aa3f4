"""The sort on a GPU. kernels.cu describes it."""

from collections.abc import Sequence

from spanmem.memory.block import Block
from spanmem.memory.work import Work
from spanmem.table.hash import Kind
from spanmem.table.partition.cuda import SOURCE as PARTITION
from spanmem.table.twins import Twins, fetch, filled, upload
from spanmem.table.vector import Key, Vector

_TWINS = Twins("spanmem.table.sort", __file__)
_TILE, _THREADS, _DIGITS, _NULLS, _LENGTH = 4096, 512, 256, -1, -2
_MOST_RADIX_TEXT = 64
_WORD = (1 << 64) - 1


def order(work: Work, keys: Sequence[Vector], signs: Sequence[int]) -> Block:
    sort, described = _Sort(work, keys[0].rows), [key.key(work) for key in keys]
    if keys[0].rows <= _TILE or not sort.by_radix(described, signs):
        sort.by_merging(described, signs)
    return sort.orders[0]


class _Sort:
    def __init__(self, work: Work, rows: int) -> None:
        self._work, self._rows = work, rows
        self.orders = [work.allocate(4 * rows), work.allocate(4 * rows)]
        _TWINS.run(work, "number_rows", rows, self.orders[0].address)

    def by_merging(self, keys: list[Key], signs: Sequence[int]) -> None:
        """What `by_radix` has done keeps equal rows in their order, so it does no harm."""
        work, run = self._work, 1
        table = upload(work, [*keys, signs])
        while run < self._rows:
            orders = (block.address for block in self.orders)
            arguments = table, len(keys), table + 40 * len(keys), run, *orders
            _TWINS.run(work, "merge_runs", self._rows, *arguments)
            self.orders.reverse()
            run *= 2

    def by_radix(self, keys: list[Key], signs: Sequence[int]) -> bool:
        """False if it gave up at a long text."""
        work, rows = self._work, self._rows
        self._words = [work.allocate(8 * rows).address, work.allocate(8 * rows).address]
        self._tiles = -(-rows // _TILE)
        self._totals = work.allocate(8 * _DIGITS + 4 * _DIGITS * self._tiles).address
        self._sums = upload(work, [(0, 0)])
        for key, sign in reversed(list(zip(keys, signs, strict=True))):
            parts: Sequence[int] = range(max(key[1] // 8, 1))
            if key[0] == Kind.BYTES:
                spread = self._extract(key, _LENGTH, sign)
                longest = spread[0 if sign < 0 else 1]
                if longest > _MOST_RADIX_TEXT:
                    return False
                self._sort_words(*spread)
                parts = range(-(-longest // 8))[::-1]
            for part in [*parts, _NULLS] if key[3] else parts:
                self._sort_words(*self._extract(key, part, sign))
        return True

    def _extract(self, key: Key, part: int, sign: int) -> list[int]:
        spread = filled(self._work, 32).address
        arguments = key, part, -(sign < 0), self.orders[0].address, self._words[0], spread
        self._run("extract_words", *arguments)
        return [word & _WORD for word in fetch(self._work, spread, 4)]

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
            gpu.launch(PARTITION, "scan_tallies", (_DIGITS // 8, 1), 1024, scan, self._work.stream)
            old = self._words[0], self.orders[0].address
            new = self._words[1] * (shift != shifts[-1]), self.orders[1].address
            self._run("move_by_digit", *old, digit, tallies, totals, *new, shared=12 * _TILE)
            self._words.reverse()
            self.orders.reverse()

    def _run(self, name: str, *arguments: int | tuple[int, ...], shared: int = 0) -> None:
        options = {"tile": _TILE, "threads": _THREADS, "shared": shared}
        _TWINS.run(self._work, name, self._rows, *arguments, grid=None, **options)
