"""The one hash table, which serves join, group-by, distinct and ``is_in``.

`group` numbers the distinct keys of a batch. `build` keeps a table of them, in which `find` looks
other rows up. kernels.cu describes the slots, and bloom.py has a Bloom filter of the same keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled, read_words, upload_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import BOOL, INT32, FlatColumn, ValueKind, address
from spanmem.table.kernels.hashtable.structs import InsertProgress, KeyColumns, SlotArray

KERNELS = KernelModule(__file__)
TILE = 1024  # as in kernels.cu

_Result = TypeVar("_Result")
_SLOT_BYTES = 16
_SPARE_SLOTS = 3  # for a lone 0, a lone null, and the InsertProgress
_SAMPLE_ROWS = 1 << 18
_FEW_GROUPS = 1 << 12


@dataclass(frozen=True, eq=False)
class KeyGroups:
    """The rows of a batch grouped by their keys. On a GPU the groups are in no fixed order."""

    group_ids: FlatColumn
    """Each row's group."""
    first_rows: FlatColumn
    """One row of each group."""

    @property
    def count(self) -> int:
        return self.first_rows.rows


@dataclass(frozen=True, eq=False)
class HashTable:
    """A HashTable maps each distinct key to one row that has it, the key's *representative*.

    It holds row numbers rather than addresses, so all of it can spill.
    """

    keys: Sequence[FlatColumn]
    representatives: FlatColumn
    """The representative of each row's key."""
    unique: bool
    """Whether no two rows have the same key."""
    slots: Buffer
    capacity: int


@dataclass(slots=True)
class _FilledTable:
    """The result of inserting all rows. Its blocks go with the `Work` unless they are kept."""

    group_count: int
    capacity: int
    slots: MemoryBlock
    groups: FlatColumn
    first_rows: MemoryBlock


def group(runtime: Runtime, keys: Sequence[FlatColumn]) -> KeyGroups:
    """Group rows by their keys. Null is a key like any other. This waits for the groups' count."""

    def keep(work: Work, table: _FilledTable) -> KeyGroups:
        first_rows = work.make_spillable(table.first_rows), 0
        return KeyGroups(table.groups, FlatColumn(INT32, table.group_count, first_rows))

    return _insert(runtime, keys, keep, numbered=True)


def build(runtime: Runtime, keys: Sequence[FlatColumn]) -> HashTable:
    """Build a table for `find`. This waits for the number of distinct keys."""

    def keep(work: Work, table: _FilledTable) -> HashTable:
        return HashTable(
            keys=keys,
            representatives=table.groups,
            unique=table.group_count == table.groups.rows,
            slots=work.make_spillable(table.slots),
            capacity=table.capacity,
        )

    return _insert(runtime, keys, keep, numbered=False)


def _insert(
    runtime: Runtime,
    keys: Sequence[FlatColumn],
    keep: Callable[[Work, _FilledTable], _Result],
    *,
    numbered: bool,
) -> _Result:
    """Insert all rows into a table of a guessed size, or if that overflows into a larger one.

    If ``numbered``, the groups are numbered from 0. Otherwise each is named by its representative.
    """
    rows = keys[0].rows

    def attempt(work: Work, guessing: bool) -> _Result | None:
        variant, key_columns = _describe_keys(work, keys)
        expected = _estimate_groups(work, rows, variant, key_columns) if guessing else rows
        # A small table stays in the cache even when it is sparse, and then is searched sooner.
        sparse_capacity = min(8 * expected, 1 << 17, runtime.batch_bytes // 64)
        capacity = max(2 * expected, sparse_capacity, 2)
        slots, progress = _allocate_slots(work, capacity)
        groups = work.allocate(4 * rows)
        first_rows = work.allocate(4 * min(capacity + 2, rows) if numbered else 0)
        arguments = (
            key_columns,
            SlotArray(slots=slots.address, capacity=capacity),
            min(rows, capacity * 3 // 4),  # max_groups
            0,  # stride: this is no sample
            progress,
            groups.address,
            first_rows.address if numbered else 0,
        )
        KERNELS.run(work, f"insert_{variant}", rows, *arguments, tile=TILE)
        inserted = _read_progress(work, progress)
        if inserted.overfull:
            return None
        table = _FilledTable(
            group_count=inserted.groups,
            capacity=capacity,
            slots=slots,
            groups=FlatColumn(INT32, rows, (work.make_spillable(groups), 0)),
            first_rows=first_rows,
        )
        return keep(work, table)

    result = run_operator(runtime, lambda work: attempt(work, guessing=True))
    if result is None:
        result = run_operator(runtime, lambda work: attempt(work, guessing=False))
    assert result is not None
    return result


def _allocate_slots(work: Work, capacity: int) -> tuple[MemoryBlock, int]:
    """Allocate an empty table. Also return the address of its last slot, for `InsertProgress`."""
    slots = allocate_filled(work, _SLOT_BYTES * (capacity + _SPARE_SLOTS))
    return slots, slots.address + _SLOT_BYTES * (capacity + _SPARE_SLOTS - 1)


def _read_progress(work: Work, progress: int) -> InsertProgress:
    """Wait for an insert, and return its report."""
    return InsertProgress(*read_words(work, progress, len(InsertProgress._fields)))


def _describe_keys(work: Work, keys: Sequence[FlatColumn]) -> tuple[str, KeyColumns]:
    """Return the variant of the kernels that the keys need, and the keys as those read them.

    The variant is "words" for a lone key that fits a word, and else "rows".
    """
    first = keys[0].descriptor(work)
    if len(keys) == 1 and first.kind not in (ValueKind.WIDE, ValueKind.BYTES):
        return "words", KeyColumns(first=first, descriptors=0, key_count=1)
    descriptors = upload_descriptors(work, keys)
    return "rows", KeyColumns(first=first, descriptors=descriptors, key_count=len(keys))


def upload_descriptors(work: Work, keys: Sequence[FlatColumn]) -> int:
    """Return the address of an array of the keys' descriptors, valid during ``work``."""
    return upload_words(work, [key.descriptor(work) for key in keys])


def _estimate_groups(work: Work, rows: int, variant: str, key_columns: KeyColumns) -> int:
    """Guess how many groups to make room for. A table that fits L2 is several times faster."""
    if work.gpu is None:
        return min(rows, _FEW_GROUPS)  # A CPU can afford to fill a small table first.
    if rows < 4 * _SAMPLE_ROWS:
        return rows
    capacity = 2 * _SAMPLE_ROWS
    slots, progress = _allocate_slots(work, capacity)
    arguments = (
        key_columns,
        SlotArray(slots=slots.address, capacity=capacity),
        _SAMPLE_ROWS,  # max_groups
        rows // _SAMPLE_ROWS,  # stride
        progress,
        0,  # groups
        0,  # firsts
    )
    KERNELS.run(work, f"insert_{variant}", _SAMPLE_ROWS, *arguments, tile=TILE)
    seen = _read_progress(work, progress).groups

    # Bisect for the number of equally large groups of which such a sample would see so many.
    low, high = float(seen), float(rows)
    while high > 1.02 * low:
        middle = math.sqrt(low * high)
        would_see = middle * (1 - (1 - _SAMPLE_ROWS / rows) ** (rows / middle))
        if would_see < seen:
            low = middle
        else:
            high = middle
    return min(int(high) + _FEW_GROUPS, rows)


def find(
    runtime: Runtime, table: HashTable, keys: Sequence[FlatColumn], nulls_equal: bool
) -> FlatColumn:
    """Return each row's representative, or -1. The keys must have the types of the table's."""

    def operation(work: Work) -> FlatColumn:
        rows = keys[0].rows
        slots = SlotArray(slots=work.read(table.slots), capacity=table.capacity)
        variant, key_columns = _describe_keys(work, keys)
        stored_keys = upload_descriptors(work, table.keys) if variant == "rows" else 0
        found = work.allocate(4 * rows)
        arguments = key_columns, slots, stored_keys, int(nulls_equal), found.address
        KERNELS.run(work, f"find_{variant}", rows, *arguments, tile=TILE)
        return FlatColumn(INT32, rows, (work.make_spillable(found), 0))

    return run_operator(runtime, operation)


def members(runtime: Runtime, table: HashTable, offsets: FlatColumn) -> FlatColumn:
    """List the table's rows key by key. Each representative's list begins at its offset."""

    def operation(work: Work) -> FlatColumn:
        rows = table.representatives.rows
        placed = allocate_filled(work, 4 * rows).address
        inputs = address(work, table.representatives.data), address(work, offsets.data)
        result = work.allocate(4 * rows)
        KERNELS.run(work, "list_members", rows, *inputs, placed, result.address)
        return FlatColumn(INT32, rows, (work.make_spillable(result), 0))

    return run_operator(runtime, operation)


def marked(runtime: Runtime, found: FlatColumn, count: int) -> FlatColumn:
    """Say of each of ``count`` row numbers whether it is among those ``found``."""

    def operation(work: Work) -> FlatColumn:
        flags = allocate_filled(work, count)
        KERNELS.run(work, "mark", found.rows, address(work, found.data), flags.address)
        return FlatColumn(BOOL, count, (work.make_spillable(flags), 0))

    return run_operator(runtime, operation)


def hashes(runtime: Runtime, keys: Sequence[FlatColumn]) -> FlatColumn:
    """Return the uint64 hash of each row's keys, as docs/formats.md defines it."""

    def operation(work: Work) -> FlatColumn:
        rows, seed = keys[0].rows, 0
        descriptors = upload_descriptors(work, keys)
        result = work.allocate(8 * rows)
        arguments = descriptors, len(keys), seed, result.address
        KERNELS.run(work, "write_hashes", rows, *arguments, tile=TILE)
        return FlatColumn(pa.uint64(), rows, (work.make_spillable(result), 0))

    return run_operator(runtime, operation)
