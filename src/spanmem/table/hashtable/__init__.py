"""Numbers the distinct keys of a batch, and finds other rows among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.hash import Kind
from spanmem.table.twins import Twins, fetch, filled, upload
from spanmem.table.vector import BOOL, INT32, Vector, address

TWINS = Twins(__name__, __file__)
TILE = 1024  # as in kernels.cu

_Result = TypeVar("_Result")
_SPARE_SLOTS = 3  # for a lone 0, a lone null, and the progress
_SAMPLE_ROWS = 1 << 18
_FEW_GROUPS = 1 << 12


@dataclass(frozen=True, eq=False)
class Groups:
    """``numbers`` has each row's group, and ``firsts`` one row of each group.

    On a GPU the groups are in no fixed order.
    """

    numbers: Vector
    firsts: Vector

    @property
    def count(self) -> int:
        return self.firsts.rows


@dataclass(frozen=True, eq=False)
class HashTable:
    """Here a group is named by one of its rows, its leader. All of it can spill."""

    keys: Sequence[Vector]
    leaders: Vector
    unique: bool
    slots: Buffer
    capacity: int


def group(memory: Manager, keys: Sequence[Vector]) -> Groups:
    """Null is a key like any other. This waits for the number of groups."""

    def result(work: Work, count: int, slots: Block, numbers: Vector, firsts: Block) -> Groups:
        return Groups(numbers, Vector(INT32, count, (work.publish(firsts), 0)))

    return _insert(memory, keys, True, result)


def build(memory: Manager, keys: Sequence[Vector]) -> HashTable:
    """The same, for `find`."""

    def result(work: Work, count: int, slots: Block, leaders: Vector, _: Block) -> HashTable:
        capacity = slots.nbytes // 16 - _SPARE_SLOTS
        return HashTable(keys, leaders, count == leaders.rows, work.publish(slots), capacity)

    return _insert(memory, keys, False, result)


def _insert(
    memory: Manager,
    keys: Sequence[Vector],
    numbered: bool,
    result: Callable[[Work, int, Block, Vector, Block], _Result],
) -> _Result:
    rows = keys[0].rows

    def attempt(work: Work, guessing: bool) -> _Result | None:
        name, described = _describe(work, keys)
        most = _guess(work, rows, name, described) if guessing else rows
        # A small table stays in the cache even when it is sparse, and then is searched sooner.
        capacity = max(2 * most, min(8 * most, 1 << 17, memory.batch_bytes // 64), 2)
        slots, groups = filled(work, 16 * (capacity + _SPARE_SLOTS)), work.allocate(4 * rows)
        firsts = work.allocate(4 * min(capacity + 2, rows) * numbered)
        progress, limit = slots.address + 16 * (capacity + 2), min(rows, capacity * 3 // 4)
        table = (slots.address, capacity), limit, 0
        results = progress, groups.address, firsts.address * numbered
        TWINS.run(work, f"insert_{name}", rows, described, *table, *results, tile=TILE)
        count, overfull = fetch(work, progress, 2)
        if overfull:
            return None
        return result(work, count, slots, Vector(INT32, rows, (work.publish(groups), 0)), firsts)

    found = perform(memory, lambda work: attempt(work, True))
    found = found or perform(memory, lambda work: attempt(work, False))
    assert found is not None
    return found


def _describe(work: Work, keys: Sequence[Vector]) -> tuple[str, tuple[int, ...]]:
    """Which kernels the keys need, and their ``Keys``."""
    first = keys[0].key(work)
    if len(keys) == 1 and first[0] not in (Kind.WIDE, Kind.BYTES):
        return "words", (*first, 0, 1)
    return "rows", (*first, key_table(work, keys), len(keys))


def key_table(work: Work, keys: Sequence[Vector]) -> int:
    return upload(work, [key.key(work) for key in keys])


def _guess(work: Work, rows: int, name: str, keys: tuple[int, ...]) -> int:
    """How many groups to make room for. A table that fits the cache is several times faster."""
    if work.gpu is None:
        return min(rows, _FEW_GROUPS)
    if rows < 4 * _SAMPLE_ROWS:
        return rows
    size, capacity = _SAMPLE_ROWS, 2 * _SAMPLE_ROWS
    slots = filled(work, 16 * (capacity + _SPARE_SLOTS)).address
    progress = slots + 16 * (capacity + 2)
    sample = (slots, capacity), size, rows // size, progress, 0, 0
    TWINS.run(work, f"insert_{name}", size, keys, *sample, tile=TILE)
    (seen,) = fetch(work, progress, 1)
    # The number of equally large groups of which such a sample would see so many.
    low, high = float(seen), float(rows)
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        expected = middle * (1 - (1 - size / rows) ** (rows / middle))
        low, high = (middle, high) if expected < seen else (low, middle)
    return min(int(high) + _FEW_GROUPS, rows)


def find(memory: Manager, table: HashTable, keys: Sequence[Vector], nulls_equal: bool) -> Vector:
    """For each row, its key's leader or -1. The keys have the types of the table's."""

    def operation(work: Work) -> Vector:
        count, slots = keys[0].rows, (work.read(table.slots), table.capacity)
        name, described = _describe(work, keys)
        stored = key_table(work, table.keys) if name == "rows" else 0
        found = work.allocate(4 * count)
        options = int(nulls_equal), found.address
        TWINS.run(work, f"find_{name}", count, described, slots, stored, *options, tile=TILE)
        return Vector(INT32, count, (work.publish(found), 0))

    return perform(memory, operation)


def members(memory: Manager, table: HashTable, offsets: Vector) -> Vector:
    """The table's rows by group, given where each leader's group begins."""

    def operation(work: Work) -> Vector:
        rows, placed = table.leaders.rows, filled(work, 4 * table.leaders.rows).address
        known = address(work, table.leaders.data), address(work, offsets.data)
        found = work.allocate(4 * rows)
        TWINS.run(work, "list_members", rows, *known, placed, found.address)
        return Vector(INT32, rows, (work.publish(found), 0))

    return perform(memory, operation)


def marked(memory: Manager, found: Vector, count: int) -> Vector:
    """For each of ``count`` numbers, whether it is among those ``found``."""

    def operation(work: Work) -> Vector:
        flags = filled(work, count)
        TWINS.run(work, "mark", found.rows, address(work, found.data), flags.address)
        return Vector(BOOL, count, (work.publish(flags), 0))

    return perform(memory, operation)


def hashes(memory: Manager, keys: Sequence[Vector]) -> Vector:
    """As docs/formats.md defines them."""

    def operation(work: Work) -> Vector:
        rows, table = keys[0].rows, key_table(work, keys)
        found = work.allocate(8 * rows)
        TWINS.run(work, "write_hashes", rows, table, len(keys), 0, found.address, tile=TILE)
        return Vector(pa.uint64(), rows, (work.publish(found), 0))

    return perform(memory, operation)
