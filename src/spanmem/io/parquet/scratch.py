"""Allocates the tables and the scratch space of the kernels that decode and encode pages."""

import numpy as np

from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.compression.structs import SLACK_BYTES
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

_ALIGNMENT = 16


def zeroed_table(work: Work, count: int, dtype: np.dtype[np.void]) -> Records:
    """Return a table of structs that kernels can reach."""
    table: Records = work.host_array(max(count, 1), dtype)[:count]
    table.view(np.uint8).fill(0)
    return table


def copied_table(work: Work, records: Records) -> Records:
    """Return a copy of a table of structs that kernels can reach."""
    table: Records = work.host_array(len(records), records.dtype)
    table.view(np.uint8)[:] = records.view(np.uint8)
    return table


def padded_sizes(sizes: Ints) -> Ints:
    """Return the room that parts of these sizes take, with slack after each, and aligned."""
    padded: Ints = ((sizes + SLACK_BYTES + _ALIGNMENT - 1) & -_ALIGNMENT) * (sizes > 0)
    return padded


def allocate_parts(work: Work, sizes: Ints) -> Ints:
    """Allocate scratch space of many sizes at once, and return the addresses; 0 for no bytes."""
    padded = padded_sizes(sizes)
    base = work.allocate(int(padded.sum())).address if padded.any() else 0
    offsets = padded.cumsum().reshape(sizes.shape) - padded
    addresses: Ints = (base + offsets) * (sizes > 0)
    return addresses


def starts_of(sizes: Ints) -> Ints:
    """Return where each of some ranges starts, when they lie end to end."""
    starts: Ints = sizes.cumsum() - sizes
    return starts
