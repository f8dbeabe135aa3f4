"""Small runs of edges, as arrays and in a rank's own part of a tensor."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.runtime import buffer_access, regions
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.store.kernels.dtypes import DType
from spanmem.store.tensor import DistTensor
from spanmem.table.flat_column import FlatColumn
from spanmem.table.record_batch import RecordBatch

_ROW_BYTES = 16
_PIECES_IN_A_BATCH = 8
_LEAST_ROWS = 1024


def free_room(runtime: Runtime) -> int:
    """What `Runtime.room_bytes` would be if the budgets were only what stores have left."""
    return max(min(regions.unstored_bytes(runtime, tier) for tier in runtime.memory.pools) // 8, 1)


def piece_rows(runtime: Runtime) -> int:
    """So few that a piece can still be worked on once the graph's tensors fill the budget."""
    nbytes = min(runtime.batch_bytes, free_room(runtime)) // _PIECES_IN_A_BATCH
    return max(nbytes // _ROW_BYTES, _LEAST_ROWS)


def in_pieces(frames: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
    """Each can spill and come back by itself."""
    for frame in frames:
        parts = frame.slices(most=piece_rows(frame.runtime) * _ROW_BYTES)
        yield from (part.compact() for part in parts)


def in_budget(ctx: Context) -> ExitStack:
    """Inside it, CuPy works on the rank's device and takes its temporaries from the budget."""
    ctx.runtime.activate()
    return Work(ctx.runtime).arrays_in_budget()


def library_of(values: Array, runtime: Runtime) -> Array:
    return arrays.namespace(runtime.gpu if arrays.on_device(values) else None)


def values_of(runtime: Runtime, vector: FlatColumn, dtype: DType) -> Array:
    """A view on the rank's device, which holds its buffer there until it is collected."""
    buffer, start = vector.data
    return buffer_access.borrow_view(runtime, buffer)[
        start : start + vector.rows * dtype.itemsize
    ].view(dtype)


def own_rows(tensor: DistTensor, start: int, stop: int) -> Array:
    """A view where they lie, past any cache. Take one for each piece, so that a file's pages go."""
    tensor._column().region.drop_mapped_pages()
    return tensor._raw(tensor.ctx.rank, range(start, stop))


def put(tensor: DistTensor, start: int, values: Array) -> None:
    """Into this rank's rows of a new tensor, on the current stream. Follow with its ``flush``."""
    target = own_rows(tensor, start, start + len(values))
    if arrays.on_device(target) == arrays.on_device(values):
        target[:] = values
    elif arrays.on_device(target):
        target.set(np.ascontiguousarray(values))
    else:
        values.get(out=target)
