"""Sends flat host arrays through the partition kernel, on the device of the process."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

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
from spanmem.table.kernels.hash import describe_keys
from spanmem.table.kernels.partition import cpu, partition
from spanmem.table.kernels.partition.plan import PartitionRoute

Array = NDArray[Any]
_Batch = tuple[Array, list[int], list[list[int]]]
"""Partitioned bytes, and for each slot its rows and where its columns start."""
Slot = tuple[int, Array]
"""A number of rows, and new bytes with those of each column, end to end."""
_BATCH_BYTES = 16 << 20


def route_of(total: int, starts: range) -> PartitionRoute:
    """A slot for each run of partitions that begins at one of ``starts``, out of ``total``."""
    if len(starts) == total:
        return PartitionRoute(total, total)
    # No row belongs outside these runs, but the kernel must have a slot for every partition.
    slots = ((np.arange(total) - starts.start) // starts.step).clip(0, len(starts) - 1)
    return PartitionRoute(total, len(starts), lookup=slots.astype(np.uint16))


def distribute(columns: Sequence[Array], keys: Sequence[Any], route: PartitionRoute) -> list[Slot]:
    """The columns have rows, of at most 8 bytes each. ``keys`` are Arrow's."""
    if (runtime := current.installed()) and runtime.gpu:
        # Dask lets a task's host inputs pass the budget, and then they leave us nothing.
        with contextlib.suppress(OutOfMemory):
            return _on_the_gpu(runtime, columns, keys, route)
    return _on_the_cpu(columns, keys, route)


def _on_the_cpu(columns: Sequence[Array], keys: Sequence[Any], route: PartitionRoute) -> list[Slot]:
    """Straight into each slot's own array, which saves a copy."""
    slots, counts, done = np.empty(len(columns[0]), np.uint16), np.zeros(route.slots, np.int64), 0
    intake = import_table(_scratch(), pa.table(keys, names=[""] * len(keys)), _BATCH_BYTES)
    for batch in intake.batches:
        with Work(_scratch()) as work:
            described = describe_keys(work, intake.layout, batch, range(len(keys)))
            cpu.assign(described, route, slots[done : done + batch.rows], counts)
        done += batch.rows
    row_bytes = sum(column.itemsize for column in columns)
    found = [(rows, np.empty(rows * row_bytes, np.uint8)) for rows in counts.tolist()]
    cursors = np.array([data.ctypes.data for _, data in found])
    for words in map(_as_words, columns):
        cpu.move_values(words.ctypes.data, words.itemsize, slots, cursors)
    return found


def _on_the_gpu(
    runtime: Runtime, columns: Sequence[Array], keys: Sequence[Any], route: PartitionRoute
) -> list[Slot]:
    words, count = [pa.array(_as_words(column)) for column in columns], len(columns)
    positions = [_place(key, words, count) for key in keys]
    table = pa.table(words, names=[""] * len(words))
    batches = list(_batches(runtime, table, positions, route, count))
    widths, found = [column.itemsize for column in columns], []
    for slot in range(route.slots):
        runs = [
            data[starts[slot][index] : starts[slot][index] + counts[slot] * width]
            for index, width in enumerate(widths)
            for data, counts, starts in batches
        ]
        found.append((sum(counts[slot] for _, counts, _ in batches), np.concatenate(runs)))
    return found


def _as_words(column: Array) -> Array:
    return np.ascontiguousarray(column).view(f"u{column.itemsize}")


def _place(key: Any, columns: list[Any], count: int) -> int:
    """Put a key among the columns: if it is one of the first ``count``, then in place of that."""
    if isinstance(key, pa.Array) and pa.types.is_integer(key.type) and not key.offset:
        for index, column in enumerate(columns[:count]):
            same_bytes = column.buffers()[1].address == key.buffers()[1].address
            if same_bytes and column.type.bit_width == key.type.bit_width and not key.null_count:
                columns[index] = key
                return index
    columns.append(key)
    return len(columns) - 1


def _batches(
    runtime: Runtime, table: pa.Table, keys: list[int], route: PartitionRoute, count: int
) -> Iterator[_Batch]:
    intake = import_table(runtime, table)
    strips = [column.data for column in intake.layout.columns[:count]]
    for batch in intake.batches:
        if batch.rows:
            parted = partition(runtime, intake.layout, batch, keys, route)
            (buffer,), offsets = parted.buffers, intake.layout.pack(parted.counts, batch.widths)[0]
            assert buffer is not None
            starts = parted.bounds[:-1, None] + offsets[:, strips]
            yield (
                buffer_access.to_host_array(runtime, buffer),
                parted.counts[:, 0].tolist(),
                starts.tolist(),
            )


@functools.cache
def _scratch() -> Runtime:
    """For keys alone. The default one would claim most of a GPU on a worker that is not ours."""
    budget = 4 * _BATCH_BYTES * max(host.core_count(), 4)
    return Runtime(Budgets(0, budget), None, Settings.resolve().spill_dir)
