"""Weights or times for a graph that exists, put in the order of its places."""

from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.construction.chunks import in_budget, library_of, own_rows, piece_rows, put
from spanmem.graph.storage import validation
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.attributes import check_tensor
from spanmem.memory.owner import closed_on_error
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, DType
from spanmem.store.tensor import DistTensor


def by_place(
    ctx: Context, adjacency: Adjacency, role: str, given: Any, of: str
) -> tuple[DistTensor, DType]:
    """Make the column, partitioned as the neighbours are, and return it with the given dtype.

    All ranks call this together.
    """
    runtime, neighbours = ctx.runtime, adjacency.neighbours
    runtime.activate()
    source, dtype = check_consistent(
        ctx,
        lambda: _read(ctx, adjacency, role, given, of),
        lambda found: f"{role} of {of} in a {type(given).__name__} of {found[1]}",
    )
    keys, own = neighbours if of == "sources" else adjacency.edge_ids, neighbours.local_range
    counts, steps = zip(*all_gather((len(own), piece_rows(runtime)), ctx), strict=True)
    wishes, step = neighbours.backend.sharding, min(steps)
    kept = validation.kept_type(role, [dtype], role)
    if keys is not None:
        keys.flush()

    def copy(start: int, stop: int) -> None:
        ids = np.arange(start, stop) if keys is None else own_rows(keys, start, stop)
        found = _picked(ctx, source, ids)

        def keep() -> None:
            if stop > start:
                put(tensor, start, validation.checked(role, found, kept, role))

        on_all_ranks(ctx, keep)

    options: dict[str, Any] = {"layout": wishes.layout, "location": wishes.location, "ctx": ctx}
    with closed_on_error(DistTensor(len(neighbours), kept, partition=counts, **options)) as tensor:
        with in_budget(ctx):
            for start in range(own.start, own.start + max(counts), step):
                copy(min(start, own.stop), min(start + step, own.stop))
        tensor.flush()
    return tensor, dtype


def _read(ctx: Context, adjacency: Adjacency, role: str, given: Any, of: str) -> tuple[Any, Any]:
    check_tensor(ctx, adjacency.neighbours, "the graph")
    if of not in ("edges", "sources"):
        raise ValueError(f"of must be 'edges' or 'sources', not {of!r}")
    if isinstance(given, DistTensor):
        source, dtype = check_tensor(ctx, given, role), given.numpy_dtype
        validation.check_kind(dtype, role, role)
        if len(given.shape) != 1:
            raise ValueError(f"{role} must have one dimension, not shape {given.shape}")
    else:
        source = validation.flat_array(given, role, role, ctx.runtime.gpu)
        dtype = source.dtype
    if len(source) != (wanted := len(adjacency.neighbours) if of == "edges" else adjacency.sources):
        raise ValueError(
            f"{role} has a length of {len(source):,}, but the graph has {wanted:,} {of}; give all "
            "of them on every rank, or a DistTensor"
        )
    return source, dtype


def _picked(ctx: Context, source: Any, ids: Array) -> Array:
    """All ranks call this together."""
    if isinstance(source, DistTensor):
        cast = FLOAT32 if source.numpy_dtype == BFLOAT16 else None
        return on_all_ranks(ctx, lambda: source.gather(ids, dtype=cast))
    if arrays.on_device(ids) and not arrays.on_device(source):
        ids = ids.get()
    return on_all_ranks(ctx, lambda: source[library_of(source, ctx.runtime).asarray(ids)])
