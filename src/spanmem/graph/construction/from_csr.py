"""Checks a caller's own tensors, as far as that needs no look at their values."""

from collections.abc import Sequence
from typing import Any

from spanmem.context import Context
from spanmem.graph.construction.builder import node_count
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.attributes import check_tensor
from spanmem.store.kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from spanmem.store.tensor import DistTensor


def borrowed(offsets: Any, neighbours: Any, num_sources: Any, weights: Any) -> Adjacency:
    ctx = _flat(None, offsets, "offsets", [INT64]).ctx
    edges = len(_flat(ctx, neighbours, "neighbours", [INT32, INT64]))
    if not len(offsets):
        raise ValueError("offsets is empty; it needs an item for each node, and one more")
    if weights is not None and len(_flat(ctx, weights, "weights", [FLOAT32, FLOAT64])) != edges:
        raise ValueError(
            f"weights has a length of {len(weights):,}, but neighbours of {edges:,}; give one for "
            "each edge"
        )
    sources = len(offsets) - 1 if num_sources is None else node_count(num_sources, "num_sources")
    return Adjacency(offsets, neighbours, sources, weights=weights, aligned=False)


def _flat(ctx: Context | None, given: object, what: str, dtypes: Sequence[DType]) -> DistTensor:
    tensor = check_tensor(ctx, given, what)
    if tensor.numpy_dtype not in dtypes:
        raise TypeError(f"{what} must be {' or '.join(map(str, dtypes))}, not {tensor.numpy_dtype}")
    if len(tensor.shape) != 1:
        raise ValueError(f"{what} must have one dimension, not shape {tensor.shape}")
    return tensor
