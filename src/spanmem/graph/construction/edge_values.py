"""Makes weights or times for a graph that exists, for ``with_weights`` and ``with_times``."""

from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.construction.chunks import (
    arrays_in_budget,
    chunk_rows,
    local_rows,
    namespace_of,
    write_local_rows,
)
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.storage import validation
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.memory.owner import closed_on_error
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, DType
from spanmem.store.tensor import DistTensor


def values_by_position(
    ctx: Context, adjacency: Adjacency, role: str, given: Any, of: str
) -> tuple[DistTensor, DType]:
    """Return a new tensor of each edge's value, and the dtype in which the values were given.

    ``given`` is by edge id if ``of`` is "edges", and by node if it is "sources". The tensor is
    ordered and partitioned as the neighbours are. All ranks call this together.
    """

    def describe(checked: tuple[Any, DType]) -> str:
        _, dtype = checked
        return f"{role} of {of} in a {type(given).__name__} of {dtype}"

    ctx.runtime.activate()
    values, given_dtype = check_consistent(
        ctx, lambda: _check_values(ctx, adjacency, role, given, of), describe
    )
    neighbours = adjacency.neighbours
    own = neighbours.local_range
    counts, steps = zip(*all_gather((len(own), chunk_rows(ctx.runtime)), ctx), strict=True)
    step = min(steps)
    dtype = validation.stored_dtype(role, [given_dtype], role)
    keys = neighbours if of == "sources" else adjacency.edge_ids
    if keys is not None:
        keys.flush()

    def copy(tensor: DistTensor, start: int, stop: int) -> None:
        indices = np.arange(start, stop) if keys is None else local_rows(keys, start, stop)
        chunk = _take(ctx, values, indices)

        def write() -> None:
            if stop > start:
                write_local_rows(tensor, start, validation.checked_values(role, chunk, dtype, role))

        on_all_ranks(ctx, write)

    sharding = neighbours.backend.sharding
    options = GraphTensorOptions(ctx, sharding.layout, sharding.location)
    with closed_on_error(options.new_tensor(len(neighbours), dtype, partition=counts)) as tensor:
        with arrays_in_budget(ctx):
            # Each copy is collective, so every rank makes as many as the one with the most edges.
            for start in range(own.start, own.start + max(counts), step):
                copy(tensor, min(start, own.stop), min(start + step, own.stop))
        tensor.flush()
    return tensor, given_dtype


def _check_values(
    ctx: Context, adjacency: Adjacency, role: str, given: Any, of: str
) -> tuple[Any, DType]:
    """Return the values as a `DistTensor` or an array, and their dtype."""
    validation.check_tensor(ctx, adjacency.neighbours, "the graph")
    if of not in ("edges", "sources"):
        raise ValueError(f"of must be 'edges' or 'sources', not {of!r}")
    if isinstance(given, DistTensor):
        values = validation.check_tensor(ctx, given, role)
        dtype = given.numpy_dtype
        validation.check_kind(dtype, role, role)
        if len(given.shape) != 1:
            raise ValueError(f"{role} must have one dimension, not shape {given.shape}")
    else:
        values = validation.flat_array(given, role, role, ctx.runtime.gpu)
        dtype = values.dtype
    wanted = len(adjacency.neighbours) if of == "edges" else adjacency.num_sources
    if len(values) != wanted:
        raise ValueError(
            f"{role} has a length of {len(values):,}, but the graph has {wanted:,} {of}; give all "
            "of them on every rank, or a DistTensor"
        )
    return values, dtype


def _take(ctx: Context, values: Any, indices: Array) -> Array:
    """Return the items of a `DistTensor` or an array. All ranks call this together."""
    if isinstance(values, DistTensor):
        cast = FLOAT32 if values.numpy_dtype == BFLOAT16 else None
        return on_all_ranks(ctx, lambda: values.gather(indices, dtype=cast))
    if arrays.on_device(indices) and not arrays.on_device(values):
        indices = indices.get()
    return on_all_ranks(ctx, lambda: values[namespace_of(values, ctx.runtime).asarray(indices)])
