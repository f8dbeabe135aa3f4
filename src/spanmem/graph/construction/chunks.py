"""Moves edges in small chunks, between record batches, arrays and a rank's shard of a tensor.

A graph's tensors cannot spill, and may fill nearly the whole budget. So building works in chunks
that are sized by what stores have left.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.store.kernels.dtypes import DType
from spanmem.store.tensor import DistTensor
from spanmem.table.flat_column import FlatColumn
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

_TYPICAL_EDGE_BYTES = 16
_CHUNKS_PER_BATCH = 8
_MIN_CHUNK_ROWS = 1024


def operator_budget_left(runtime: Runtime) -> int:
    """Return `Runtime.operator_budget` without its floor: an eighth of what stores have left."""
    return max(min(map(runtime.unstored_bytes, runtime.memory.pools)) // 8, 1)


def chunk_rows(runtime: Runtime) -> int:
    """Return the edges in a chunk: so few that it still fits once tensors fill the budget."""
    nbytes = min(runtime.batch_bytes, operator_budget_left(runtime)) // _CHUNKS_PER_BATCH
    return max(nbytes // _TYPICAL_EDGE_BYTES, _MIN_CHUNK_ROWS)


def split_into_chunks(batches: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
    """Yield the rows as chunks with buffers of their own, so that each can spill by itself."""
    for batch in batches:
        for chunk in batch.slices(max_bytes=chunk_rows(batch.runtime) * _TYPICAL_EDGE_BYTES):
            yield compact(chunk)


def arrays_in_budget(ctx: Context) -> ExitStack:
    """Return a context in which CuPy uses the rank's device, and allocates from its budget."""
    ctx.runtime.activate()
    return Work(ctx.runtime).arrays_in_budget()


def namespace_of(values: Array, runtime: Runtime) -> Array:
    """Return NumPy or CuPy, whichever the array belongs to."""
    return arrays.namespace(runtime.gpu if arrays.on_device(values) else None)


def column_as_array(runtime: Runtime, column: FlatColumn, dtype: DType) -> Array:
    """Return a view on the rank's device, which pins the column's buffer until it is collected."""
    buffer, start = column.data
    stop = start + column.rows * dtype.itemsize
    return buffer_access.borrow_view(runtime, buffer)[start:stop].view(dtype)


def local_rows(tensor: DistTensor, start: int, stop: int) -> Array:
    """Return a view of some of this rank's rows where they lie, bypassing any cache.

    Take a new one for each chunk, since that drops the mapped pages of a tensor on the disk.
    """
    tensor.column().region.drop_mapped_pages()
    return tensor.raw_view(tensor.ctx.rank, range(start, stop))


def write_local_rows(tensor: DistTensor, start: int, values: Array) -> None:
    """Write to this rank's rows of a new tensor, on the current stream. ``flush`` it at the end."""
    target = local_rows(tensor, start, start + len(values))
    if arrays.on_device(target) == arrays.on_device(values):
        target[:] = values
    elif arrays.on_device(target):
        target.set(np.ascontiguousarray(values))
    else:
        values.get(out=target)
