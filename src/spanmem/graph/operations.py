"""Small operations on plain arrays of nodes and edges. No other rank takes part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from spanmem.context import Context, resolve
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.graph.sampling.inputs.seeds import flat_ids
from spanmem.graph.sampling.kernels.unique import append_new_nodes
from spanmem.runtime.runtime import Runtime
from spanmem.store.backend.operands import InputArray, as_library
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.dtypes import RowType, to_torch
from spanmem.store.kernels.scratch import ScratchSpace


def append_unique(targets: Any, neighbours: Any, ctx: Context | None = None) -> tuple[Any, Any]:
    """Return the ``targets`` followed by each new neighbour once, and each neighbour's index there.

    New ones come in order of first appearance. Both results are of the targets' library and on
    their device; the nodes have the wider of the two dtypes, and the indices are int64.
    """
    runtime = resolve(ctx).runtime
    with _scratch_on_stream_of(runtime, targets, neighbours) as scratch:
        known = flat_ids(targets, runtime.gpu, "targets")
        candidates = flat_ids(neighbours, runtime.gpu, "neighbours")
        nodes, indices = append_new_nodes(scratch, known, candidates)
        dtype = np.promote_types(known.dtype, candidates.dtype) if candidates.size else known.dtype
        if dtype.kind == "f" or dtype == np.int64:  # uint64 and a signed type promote to a float
            return nodes, indices
        nodes = nodes.to(to_torch(dtype)) if known.library == "torch" else nodes.astype(dtype)
        return nodes, indices


def add_self_loops(offsets: Any, neighbours: Any, ctx: Context | None = None) -> tuple[Any, Any]:
    """Return CSR arrays in which row i starts with i. Loops that exist already are not noticed.

    Each result has its argument's library, device and dtype.
    """
    runtime = resolve(ctx).runtime
    with _scratch_on_stream_of(runtime, offsets, neighbours):
        given_offsets = flat_ids(offsets, runtime.gpu, "offsets")
        given_neighbours = flat_ids(neighbours, runtime.gpu, "neighbours")
        if given_offsets.on_device != given_neighbours.on_device:
            raise ValueError("offsets and neighbours must both lie on the GPU, or both on the host")
        gpu = runtime.gpu if given_offsets.on_device else None
        xp = arrays.namespace(gpu)
        old_offsets = _as_array(given_offsets, gpu)
        old_neighbours = _as_array(given_neighbours, gpu)
        _check_csr(old_offsets, old_neighbours)

        row_count = len(old_offsets) - 1
        rows = xp.arange(row_count + 1, dtype=old_offsets.dtype)
        new_offsets = old_offsets + rows
        loop_positions = new_offsets[:-1]
        is_old_edge = xp.ones(len(old_neighbours) + row_count, bool)
        is_old_edge[loop_positions] = False
        new_neighbours = xp.empty(len(is_old_edge), old_neighbours.dtype)
        new_neighbours[loop_positions] = rows[:-1]
        new_neighbours[is_old_edge] = old_neighbours
        return _like(given_offsets, new_offsets), _like(given_neighbours, new_neighbours)


def _check_csr(offsets: Array, neighbours: Array) -> None:
    """Check that the offsets span the neighbours, and that both dtypes have room for the loops."""
    row_count = len(offsets) - 1
    edge_count = len(neighbours)
    spans_all = row_count >= 0 and offsets[0] == 0 and offsets[-1] == edge_count
    if not spans_all or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"offsets must rise from 0 to {edge_count:,}, the neighbours' number")
    for dtype, largest in (
        (offsets.dtype, edge_count + row_count),
        (neighbours.dtype, row_count - 1),
    ):
        if largest > np.iinfo(dtype).max:
            raise ValueError(f"{largest:,} does not fit {dtype}; cast the arrays to int64")


def _as_array(given: InputArray, gpu: Gpu | None) -> Array:
    """Return a NumPy or CuPy view of a caller's array."""
    nbytes = given.size * given.dtype.itemsize
    return arrays.view(given.address, nbytes, given, gpu).view(given.dtype)


def _like(given: InputArray, values: Array) -> Any:
    """Return a NumPy or CuPy array as one of the library of ``given``."""
    return as_library(values.view(np.uint8), RowType(given.dtype, ()), len(values), given.library)


@contextlib.contextmanager
def _scratch_on_stream_of(
    runtime: Runtime, first: object, second: object
) -> Iterator[ScratchSpace]:
    """Make the first array's stream current, after what is queued on the second's."""
    runtime.activate()
    with contextlib.ExitStack() as stack:
        stream = None
        if gpu := runtime.gpu:
            stream = stack.enter_context(streams_of(gpu, (first,))[0])
            for other in streams_of(gpu, (first, second)):
                stream.wait_event(gpu.record(other))
        yield stack.enter_context(ScratchSpace(runtime, stream))
