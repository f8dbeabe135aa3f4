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
from spanmem.memory import access, process
from spanmem.memory.budgets import Budgets
from spanmem.memory.manager import Manager
from spanmem.table.intake import take_in
from spanmem.table.partition import partition
from spanmem.table.partition.plan import Route

Array = NDArray[Any]
_Batch = tuple[Array, list[int], list[list[int]]]
"""Partitioned bytes, and for each slot its rows and where its columns start."""
_BATCH_BYTES = 16 << 20


def route_of(total: int, starts: range) -> Route:
    """A slot for each run of partitions that begins at one of ``starts``, out of ``total``."""
    if len(starts) == total:
        return Route(total, total)
    # Joining floats with huge integers rounds those, and the kernel must not stray if it does.
    slots = ((np.arange(total) - starts.start) // starts.step).clip(0, len(starts) - 1)
    return Route(total, len(starts), lookup=slots.astype(np.uint16))


def distribute(
    columns: Sequence[Array], keys: Sequence[Any], route: Route
) -> Iterator[tuple[int, Array]]:
    """For each slot its number of rows, and new bytes with those of each column, end to end.

    The columns have rows, of at most 8 bytes each. ``keys`` are Arrow's.
    """
    words, count = [pa.array(_as_words(column)) for column in columns], len(columns)
    positions = [_place(key, words, count) for key in keys]
    batches = _partitioned(pa.table(words, names=[""] * len(words)), positions, route, count)
    widths = [column.itemsize for column in columns]
    for slot in range(route.slots):
        runs = [
            data[starts[slot][index] : starts[slot][index] + counts[slot] * width]
            for index, width in enumerate(widths)
            for data, counts, starts in batches
        ]
        yield sum(counts[slot] for _, counts, _ in batches), np.concatenate(runs)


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


def _partitioned(table: pa.Table, keys: list[int], route: Route, count: int) -> list[_Batch]:
    if (memory := process.installed()) is None:
        return list(_batches(_scratch(), table, keys, route, count))
    with contextlib.suppress(OutOfMemory):
        return list(_batches(memory, table, keys, route, count))
    # Dask lets a task's host inputs pass the budget, and then they leave us nothing.
    try:
        return list(_batches(_scratch(), table, keys, route, count))
    finally:
        _scratch().trim()


def _batches(
    memory: Manager, table: pa.Table, keys: list[int], route: Route, count: int
) -> Iterator[_Batch]:
    intake = take_in(memory, table, None if memory.gpu else min(memory.batch_bytes, _BATCH_BYTES))
    strips = [column.data for column in intake.form.columns[:count]]
    for batch in intake.batches:
        if batch.rows:
            parted = partition(memory, intake.form, batch, keys, route)
            (buffer,), offsets = parted.buffers, intake.form.pack(parted.counts, batch.widths)[0]
            assert buffer is not None
            starts = parted.bounds[:-1, None] + offsets[:, strips]
            yield access.give(memory, buffer), parted.counts[:, 0].tolist(), starts.tolist()


@functools.cache
def _scratch() -> Manager:
    """Not the default manager, which on a worker that is not ours would claim most of a GPU."""
    budget = 4 * _BATCH_BYTES * max(host.core_count(), 4)
    return Manager(Budgets(0, budget), None, Settings.resolve().spill_dir)
