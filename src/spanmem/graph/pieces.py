"""Small runs of edges, as arrays and in a rank's own part of a tensor."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory import access, regions
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work
from spanmem.store.dtypes import DType
from spanmem.store.tensor import DistTensor
from spanmem.table.frame import Frame
from spanmem.table.vector import Vector

_ROW_BYTES = 16
_PIECES_IN_A_BATCH = 8
_LEAST_ROWS = 1024


def free_room(memory: Manager) -> int:
    """What `Manager.room_bytes` would be if the budgets were only what stores have left."""
    return max(min(regions.room(memory, tier) for tier in memory.pools) // 8, 1)


def piece_rows(memory: Manager) -> int:
    """So few that a piece can still be worked on once the graph's tensors fill the budget."""
    nbytes = min(memory.batch_bytes, free_room(memory)) // _PIECES_IN_A_BATCH
    return max(nbytes // _ROW_BYTES, _LEAST_ROWS)


def in_pieces(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Each can spill and come back by itself."""
    for frame in frames:
        parts = frame.pieces(most=piece_rows(frame.memory) * _ROW_BYTES)
        yield from (part.compact() for part in parts)


def in_budget(ctx: Context) -> ExitStack:
    """Inside it, CuPy works on the rank's device and takes its temporaries from the budget."""
    ctx._manager.activate()
    return Work(ctx._manager).arrays_in_budget()


def library_of(values: Array, memory: Manager) -> Array:
    return arrays.namespace(memory.gpu if arrays.on_device(values) else None)


def values_of(memory: Manager, vector: Vector, dtype: DType) -> Array:
    """A view on the rank's device, which holds its buffer there until it is collected."""
    buffer, start = vector.data
    return access.lend(memory, buffer)[start : start + vector.rows * dtype.itemsize].view(dtype)


def own_rows(tensor: DistTensor, start: int, stop: int) -> Array:
    """A view where they lie, past any cache. Take one for each piece, so that a file's pages go."""
    tensor._column().region.loosen()
    return tensor._raw(tensor._ctx.rank, range(start, stop))


def put(tensor: DistTensor, start: int, values: Array) -> None:
    """Into this rank's rows of a new tensor, on the current stream. Follow with its ``flush``."""
    target = own_rows(tensor, start, start + len(values))
    if arrays.on_device(target) == arrays.on_device(values):
        target[:] = values
    elif arrays.on_device(target):
        target.set(np.ascontiguousarray(values))
    else:
        values.get(out=target)
