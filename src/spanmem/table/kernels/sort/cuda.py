"""The sort on a GPU. kernels.cu describes it."""

from collections.abc import Sequence
from typing import NamedTuple

from spanmem.device.kernels.arguments import Argument, words_of
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.scalars import allocate_filled, read_words, upload_words
from spanmem.runtime.work import Work
from spanmem.table.flat_column import DESCRIPTOR_BYTES, ColumnDescriptor, FlatColumn, ValueKind
from spanmem.table.kernels.offsets import NO_OFFSETS
from spanmem.table.kernels.partition import cuda as partition
from spanmem.table.kernels.partition.structs import TallySource

KERNELS = KernelModule(__file__)
_MAX_RADIX_TEXT_BYTES = 64
_ALL_BITS = (1 << 64) - 1

# As in kernels.cu.
_TILE = 4096
_THREADS = 512
_DIGITS = 256
_NULLS = -1  # the part of a key that says whether it is null
_LENGTH = -2  # the part that is a text's length


def order(work: Work, keys: Sequence[FlatColumn], signs: Sequence[int]) -> MemoryBlock:
    """Return a block with the row numbers in sorted order."""
    rows = keys[0].rows
    sort = _CudaSort(work, rows)
    descriptors = [key.descriptor(work) for key in keys]
    if rows <= _TILE or not sort.by_radix(descriptors, signs):
        sort.by_merging(descriptors, signs)
    return sort.orders[0]


class _WordSpread(NamedTuple):
    """The ``WordSpread`` struct of kernels.cu: how the words of one pass are distributed."""

    not_least: int
    """The least word, with its bits inverted."""
    greatest: int
    ones: int
    """The bits that are 1 in any word."""
    zeros: int
    """The bits that are 0 in any word."""


class _Digit(NamedTuple):
    """The ``Digit`` struct of kernels.cu: the byte at bit ``shift`` of a word minus ``least``."""

    least: int
    shift: int


class _CudaSort:
    """A _CudaSort reorders row numbers in passes, each of which reads ``orders[0]``.

    A pass writes ``orders[1]``, and then the two change places.
    """

    def __init__(self, work: Work, rows: int) -> None:
        self._work = work
        self._rows = rows
        self.orders = [work.allocate(4 * rows), work.allocate(4 * rows)]
        KERNELS.run(work, "number_rows", rows, self.orders[0].address)

    def by_merging(self, keys: list[ColumnDescriptor], signs: Sequence[int]) -> None:
        """Merge sort. What `by_radix` has done before does no harm, since that is stable too."""
        key_table = upload_words(self._work, [*keys, signs])
        sign_table = key_table + DESCRIPTOR_BYTES * len(keys)
        run = 1
        while run < self._rows:
            old, new = self.orders
            arguments = key_table, len(keys), sign_table, run, old.address, new.address
            KERNELS.run(self._work, "merge_runs", self._rows, *arguments)
            self.orders.reverse()
            run *= 2

    def by_radix(self, keys: list[ColumnDescriptor], signs: Sequence[int]) -> bool:
        """Radix sort, from the last key to the first. Return False on giving up at a long text."""
        work, rows = self._work, self._rows
        self._words = [work.allocate(8 * rows).address, work.allocate(8 * rows).address]
        self._tiles = -(-rows // _TILE)
        self._totals = work.allocate(8 * _DIGITS + 4 * _DIGITS * self._tiles).address
        self._tallies = self._totals + 8 * _DIGITS
        count_items = TallySource(offsets=NO_OFFSETS, level=0)
        self._tally_source = upload_words(work, [words_of(count_items)])
        for key, sign in reversed(list(zip(keys, signs, strict=True))):
            if key.kind == ValueKind.BYTES:
                lengths = self._extract_words(key, _LENGTH, sign)
                # The words of a descending key are inverted.
                longest = lengths.not_least if sign < 0 else lengths.greatest
                if longest > _MAX_RADIX_TEXT_BYTES:
                    return False
                self._sort_words(lengths)
                parts = list(reversed(range(-(-longest // 8))))
            else:
                parts = list(range(max(key.width // 8, 1)))
            if key.mask:
                parts.append(_NULLS)
            for part in parts:
                self._sort_words(self._extract_words(key, part, sign))
        return True

    def _extract_words(self, key: ColumnDescriptor, part: int, sign: int) -> _WordSpread:
        """Write one word of each row's key, in the present order, and wait for their spread."""
        spread = allocate_filled(self._work, 32).address
        is_inverted = abs(sign) == 2 if part == _NULLS else sign < 0
        flip = -1 if is_inverted else 0
        self._run("extract_words", key, part, flip, self.orders[0].address, self._words[0], spread)
        return _WordSpread(*(word & _ALL_BITS for word in read_words(self._work, spread, 4)))

    def _sort_words(self, spread: _WordSpread) -> None:
        """Sort by each word's distance from the least, over only the bytes in which those vary."""
        varying = spread.ones & spread.zeros
        if not varying:
            return
        least = spread.not_least ^ _ALL_BITS
        signed_least = least - ((least >> 63) << 64)
        lowest_varying_bit = (varying & -varying).bit_length() - 1
        shifts = range(lowest_varying_bit, (spread.greatest - least).bit_length(), 8)
        for shift in shifts:
            digit = _Digit(least=signed_least, shift=shift)
            self._run("tally_digits", self._words[0], digit, self._tallies)
            self._scan_tallies()
            arguments = (
                self._words[0],
                self.orders[0].address,
                digit,
                self._tallies,
                self._totals,
                0 if shift == shifts[-1] else self._words[1],  # the last pass moves no words
                self.orders[1].address,
            )
            self._run("move_by_digit", *arguments, shared_bytes=12 * _TILE)
            self._words.reverse()
            self.orders.reverse()

    def _scan_tallies(self) -> None:
        """Scan the tallies down the tiles, by the partition's kernel with a slot for each digit."""
        arguments = self._tallies, self._tiles, _DIGITS, _DIGITS, self._tally_source, self._totals
        grid = _DIGITS // partition.SCAN_COLUMNS, 1
        partition.KERNELS.launch(
            self._work, "scan_tallies", *arguments, grid=grid, threads=partition.SCAN_THREADS
        )

    def _run(self, name: str, *arguments: Argument, shared_bytes: int = 0) -> None:
        KERNELS.run(
            self._work,
            name,
            self._rows,
            *arguments,
            tile=_TILE,
            threads=_THREADS,
            shared_bytes=shared_bytes,
        )
