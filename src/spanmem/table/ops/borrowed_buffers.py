"""Keeps track of the buffers that are views of a caller's memory, and copies rows out of them.

A `Table` may be such a view. A `Dataset` never is, since its rows are read long after the call that
gave them, when the caller may have filled the same array again.
"""

import weakref
from collections.abc import Collection

from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.table.ops.pack import pack_batches
from spanmem.table.record_batch import RecordBatch

_borrowed = weakref.WeakSet[Buffer]()


def borrow(runtime: Runtime, values: Array) -> Buffer:
    """Make a buffer over an array that its owner could still write to."""
    buffer = runtime.memory.borrow(values)
    _borrowed.add(buffer)
    return buffer


def copy_if_borrowed(batch: RecordBatch, trusted: Collection[Buffer] = ()) -> RecordBatch:
    """Copy a batch if any of its buffers is borrowed and not among the ``trusted``."""
    if any(buffer in _borrowed and buffer not in trusted for buffer in batch.buffers):
        return pack_batches([batch])
    return batch
