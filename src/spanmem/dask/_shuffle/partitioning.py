"""Sends flat host arrays through the partition kernel, on the device of the process."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.config import Settings
from spanmem.device import host
from spanmem.errors import OutOfMemory
from spanmem.memory.budgets import Budgets
from spanmem.runtime import buffer_access, current
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.interop.importing import import_table
from spanmem.table.kernels.partition import cpu
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.ops.partition import describe_keys, partition_batch

HostArray = NDArray[Any]
_KEY_BATCH_BYTES = 16 << 20


class PackedColumns(NamedTuple):
    """The rows of one slot. ``data`` is new bytes, with the values of each column end to end."""

    rows: int
    data: HostArray


@dataclass(frozen=True)
class _PartitionedBytes:
    """One batch of the GPU kernel's output, copied to the host."""

    data: HostArray
    rows: list[int]
    """The number of rows in each slot."""
    starts: list[list[int]]
    """For each slot, the offset of each column in ``data``."""

    def column(self, slot: int, index: int, itemsize: int) -> HostArray:
        start = self.starts[slot][index]
        return self.data[start : start + self.rows[slot] * itemsize]


def route_for(total: int, starts: range) -> PartitionRoute:
    """Return a route with a slot for each range that begins at one of ``starts``.

    ``total`` is the number of partitions in the whole shuffle.
    """
    if len(starts) == total:
        return PartitionRoute(total, total)
    # No row belongs outside these ranges, but the kernel must have a slot for every partition.
    slots = ((np.arange(total) - starts.start) // starts.step).clip(0, len(starts) - 1)
    return PartitionRoute(total, len(starts), lookup=slots.astype(np.uint16))


def partition_columns(
    columns: Sequence[HostArray], keys: Sequence[Any], route: PartitionRoute
) -> list[PackedColumns]:
    """Divide rows among a route's slots, by the hash of ``keys``, which are Arrow arrays.

    The columns must not be empty, and their values have at most 8 bytes each.
    """
    runtime = current.installed()
    if runtime and runtime.gpu:
        # Dask lets a task's host inputs pass the budget, and then they leave us nothing.
        with contextlib.suppress(OutOfMemory):
            return _partition_on_gpu(runtime, columns, keys, route)
    return _partition_on_cpu(columns, keys, route)


def _partition_on_cpu(
    columns: Sequence[HostArray], keys: Sequence[Any], route: PartitionRoute
) -> list[PackedColumns]:
    """Write straight into each slot's own array, which saves a copy."""
    slot_of_row = np.empty(len(columns[0]), np.uint16)
    counts = np.zeros(route.slots, np.int64)
    runtime = _key_runtime()
    imported = import_table(runtime, _unnamed_table(keys), _KEY_BATCH_BYTES)
    first_row = 0
    for batch in imported.batches:
        with Work(runtime) as work:
            described = describe_keys(work, batch, range(len(keys)))
            cpu.assign(described, route, slot_of_row[first_row : first_row + batch.rows], counts)
        first_row += batch.rows

    row_bytes = sum(column.itemsize for column in columns)
    slots = [PackedColumns(rows, np.empty(rows * row_bytes, np.uint8)) for rows in counts.tolist()]
    cursors = np.array([slot.data.ctypes.data for slot in slots])
    for words in map(_as_words, columns):
        cpu.move_values(words.ctypes.data, words.itemsize, slot_of_row, cursors)
    return slots


def _partition_on_gpu(
    runtime: Runtime, columns: Sequence[HostArray], keys: Sequence[Any], route: PartitionRoute
) -> list[PackedColumns]:
    arrays = [pa.array(_as_words(column)) for column in columns]
    key_positions = [_add_key(key, arrays, len(columns)) for key in keys]
    table = _unnamed_table(arrays)
    batches = list(_partition_batches(runtime, table, key_positions, route, len(columns)))
    slots = []
    for slot in range(route.slots):
        parts = []
        for index, column in enumerate(columns):
            parts += [batch.column(slot, index, column.itemsize) for batch in batches]
        rows = sum(batch.rows[slot] for batch in batches)
        slots.append(PackedColumns(rows, np.concatenate(parts)))
    return slots


def _add_key(key: Any, arrays: list[Any], column_count: int) -> int:
    """Put a key among the arrays, and return its position.

    A key on the same memory as one of the first ``column_count`` takes that one's place, so that
    its values cross the bus only once.
    """
    if isinstance(key, pa.Array) and pa.types.is_integer(key.type) and not key.offset:
        for index, column in enumerate(arrays[:column_count]):
            same_bytes = column.buffers()[1].address == key.buffers()[1].address
            if same_bytes and column.type.bit_width == key.type.bit_width and not key.null_count:
                arrays[index] = key
                return index
    arrays.append(key)
    return len(arrays) - 1


def _partition_batches(
    runtime: Runtime, table: pa.Table, keys: list[int], route: PartitionRoute, column_count: int
) -> Iterator[_PartitionedBytes]:
    """Partition a table a batch at a time. Only the first ``column_count`` columns are located."""
    imported = import_table(runtime, table)
    layout = imported.layout
    value_buffers = [column.data for column in layout.columns[:column_count]]
    for batch in imported.batches:
        if not batch.rows:
            continue
        output = partition_batch(batch, keys, route)
        (buffer,) = output.buffers
        assert buffer is not None
        offsets_in_slot = layout.pack(output.counts, batch.widths)[0]
        starts = output.bounds[:-1, None] + offsets_in_slot[:, value_buffers]
        yield _PartitionedBytes(
            data=buffer_access.to_host_array(runtime, buffer),
            rows=output.counts[:, 0].tolist(),
            starts=starts.tolist(),
        )


def _as_words(column: HostArray) -> HostArray:
    return np.ascontiguousarray(column).view(f"u{column.itemsize}")


def _unnamed_table(arrays: Sequence[Any]) -> pa.Table:
    return pa.table(arrays, names=[""] * len(arrays))


@functools.cache
def _key_runtime() -> Runtime:
    """Return a small CPU runtime for hashing keys.

    The default runtime would claim most of a GPU on a worker that is not spanmem's.
    """
    budget = 4 * _KEY_BATCH_BYTES * max(host.core_count(), 4)
    return Runtime(Budgets(0, budget), None, Settings.resolve().spill_dir)
