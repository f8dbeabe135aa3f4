"""Numbers the distinct keys of a batch, and finds other rows among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled, read_words, upload_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import BOOL, INT32, FlatColumn, ValueKind, address

KERNELS = KernelModule(__file__)
TILE = 1024  # as in kernels.cu

_Result = TypeVar("_Result")
_SPARE_SLOTS = 3  # for a lone 0, a lone null, and the progress
_SAMPLE_ROWS = 1 << 18
_FEW_GROUPS = 1 << 12


@dataclass(frozen=True, eq=False)
class KeyGroups:
    """``numbers`` has each row's group, and ``firsts`` one row of each group.

    On a GPU the groups are in no fixed order.
    """

    group_ids: FlatColumn
    first_rows: FlatColumn

    @property
    def count(self) -> int:
        return self.first_rows.rows


@dataclass(frozen=True, eq=False)
class HashTable:
    """Here a group is named by one of its rows, its leader. All of it can spill."""

    keys: Sequence[FlatColumn]
    representatives: FlatColumn
    unique: bool
    slots: Buffer
    capacity: int


def group(runtime: Runtime, keys: Sequence[FlatColumn]) -> KeyGroups:
    """Null is a key like any other. This waits for the number of groups."""

    def result(
        work: Work, count: int, slots: Block, numbers: FlatColumn, firsts: Block
    ) -> KeyGroups:
        return KeyGroups(numbers, FlatColumn(INT32, count, (work.make_spillable(firsts), 0)))

    return _insert(runtime, keys, True, result)


def build(runtime: Runtime, keys: Sequence[FlatColumn]) -> HashTable:
    """The same, for `find`."""

    def result(work: Work, count: int, slots: Block, leaders: FlatColumn, _: Block) -> HashTable:
        capacity = slots.nbytes // 16 - _SPARE_SLOTS
        return HashTable(keys, leaders, count == leaders.rows, work.make_spillable(slots), capacity)

    return _insert(runtime, keys, False, result)


def _insert(
    runtime: Runtime,
    keys: Sequence[FlatColumn],
    numbered: bool,
    result: Callable[[Work, int, Block, FlatColumn, Block], _Result],
) -> _Result:
    rows = keys[0].rows

    def attempt(work: Work, guessing: bool) -> _Result | None:
        name, described = _describe(work, keys)
        most = _guess(work, rows, name, described) if guessing else rows
        # A small table stays in the cache even when it is sparse, and then is searched sooner.
        capacity = max(2 * most, min(8 * most, 1 << 17, runtime.batch_bytes // 64), 2)
        slots, groups = (
            allocate_filled(work, 16 * (capacity + _SPARE_SLOTS)),
            work.allocate(4 * rows),
        )
        firsts = work.allocate(4 * min(capacity + 2, rows) * numbered)
        progress, limit = slots.address + 16 * (capacity + 2), min(rows, capacity * 3 // 4)
        table = (slots.address, capacity), limit, 0
        results = progress, groups.address, firsts.address * numbered
        KERNELS.run(work, f"insert_{name}", rows, described, *table, *results, tile=TILE)
        count, overfull = read_words(work, progress, 2)
        if overfull:
            return None
        return result(
            work, count, slots, FlatColumn(INT32, rows, (work.make_spillable(groups), 0)), firsts
        )

    found = run_operator(runtime, lambda work: attempt(work, True))
    found = found or run_operator(runtime, lambda work: attempt(work, False))
    assert found is not None
    return found


def _describe(work: Work, keys: Sequence[FlatColumn]) -> tuple[str, tuple[int, ...]]:
    """Which kernels the keys need, and their ``Keys``."""
    first = keys[0].descriptor(work)
    if len(keys) == 1 and first[0] not in (ValueKind.WIDE, ValueKind.BYTES):
        return "words", (*first, 0, 1)
    return "rows", (*first, key_table(work, keys), len(keys))


def key_table(work: Work, keys: Sequence[FlatColumn]) -> int:
    return upload_words(work, [key.descriptor(work) for key in keys])


def _guess(work: Work, rows: int, name: str, keys: tuple[int, ...]) -> int:
    """How many groups to make room for. A table that fits the cache is several times faster."""
    if work.gpu is None:
        return min(rows, _FEW_GROUPS)
    if rows < 4 * _SAMPLE_ROWS:
        return rows
    size, capacity = _SAMPLE_ROWS, 2 * _SAMPLE_ROWS
    slots = allocate_filled(work, 16 * (capacity + _SPARE_SLOTS)).address
    progress = slots + 16 * (capacity + 2)
    sample = (slots, capacity), size, rows // size, progress, 0, 0
    KERNELS.run(work, f"insert_{name}", size, keys, *sample, tile=TILE)
    (seen,) = read_words(work, progress, 1)
    # The number of equally large groups of which such a sample would see so many.
    low, high = float(seen), float(rows)
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        expected = middle * (1 - (1 - size / rows) ** (rows / middle))
        low, high = (middle, high) if expected < seen else (low, middle)
    return min(int(high) + _FEW_GROUPS, rows)


def find(
    runtime: Runtime, table: HashTable, keys: Sequence[FlatColumn], nulls_equal: bool
) -> FlatColumn:
    """For each row, its key's leader or -1. The keys have the types of the table's."""

    def operation(work: Work) -> FlatColumn:
        count, slots = keys[0].rows, (work.read(table.slots), table.capacity)
        name, described = _describe(work, keys)
        stored = key_table(work, table.keys) if name == "rows" else 0
        found = work.allocate(4 * count)
        options = int(nulls_equal), found.address
        KERNELS.run(work, f"find_{name}", count, described, slots, stored, *options, tile=TILE)
        return FlatColumn(INT32, count, (work.make_spillable(found), 0))

    return run_operator(runtime, operation)


def members(runtime: Runtime, table: HashTable, offsets: FlatColumn) -> FlatColumn:
    """The table's rows by group, given where each leader's group begins."""

    def operation(work: Work) -> FlatColumn:
        rows, placed = (
            table.representatives.rows,
            allocate_filled(work, 4 * table.representatives.rows).address,
        )
        known = address(work, table.representatives.data), address(work, offsets.data)
        found = work.allocate(4 * rows)
        KERNELS.run(work, "list_members", rows, *known, placed, found.address)
        return FlatColumn(INT32, rows, (work.make_spillable(found), 0))

    return run_operator(runtime, operation)


def marked(runtime: Runtime, found: FlatColumn, count: int) -> FlatColumn:
    """For each of ``count`` numbers, whether it is among those ``found``."""

    def operation(work: Work) -> FlatColumn:
        flags = allocate_filled(work, count)
        KERNELS.run(work, "mark", found.rows, address(work, found.data), flags.address)
        return FlatColumn(BOOL, count, (work.make_spillable(flags), 0))

    return run_operator(runtime, operation)


def hashes(runtime: Runtime, keys: Sequence[FlatColumn]) -> FlatColumn:
    """As docs/formats.md defines them."""

    def operation(work: Work) -> FlatColumn:
        rows, table = keys[0].rows, key_table(work, keys)
        found = work.allocate(8 * rows)
        KERNELS.run(work, "write_hashes", rows, table, len(keys), 0, found.address, tile=TILE)
        return FlatColumn(pa.uint64(), rows, (work.make_spillable(found), 0))

    return run_operator(runtime, operation)
