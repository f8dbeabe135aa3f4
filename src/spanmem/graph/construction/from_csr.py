"""Checks a caller's own CSR tensors, as far as that needs no look at their values."""

from collections.abc import Sequence
from typing import Any

from spanmem.context import Context
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.validation import check_node_count, check_tensor
from spanmem.store.kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from spanmem.store.tensor import DistTensor


def borrow_adjacency(offsets: Any, neighbours: Any, num_sources: Any, weights: Any) -> Adjacency:
    """Return an adjacency of the caller's tensors, which the caller still owns."""
    ctx = _check_flat(None, offsets, "offsets", [INT64]).ctx
    _check_flat(ctx, neighbours, "neighbours", [INT32, INT64])
    if not len(offsets):
        raise ValueError("offsets is empty; it needs an item for each node, and one more")
    if weights is not None:
        _check_flat(ctx, weights, "weights", [FLOAT32, FLOAT64])
        if len(weights) != len(neighbours):
            raise ValueError(
                f"weights has a length of {len(weights):,}, but neighbours of "
                f"{len(neighbours):,}; give one for each edge"
            )
    if num_sources is None:
        num_sources = len(offsets) - 1
    else:
        num_sources = check_node_count(num_sources, "num_sources")
    return Adjacency(offsets, neighbours, num_sources, weights=weights, aligned=False)


def _check_flat(
    ctx: Context | None, given: object, what: str, dtypes: Sequence[DType]
) -> DistTensor:
    tensor = check_tensor(ctx, given, what)
    if tensor.numpy_dtype not in dtypes:
        raise TypeError(f"{what} must be {' or '.join(map(str, dtypes))}, not {tensor.numpy_dtype}")
    if len(tensor.shape) != 1:
        raise ValueError(f"{what} must have one dimension, not shape {tensor.shape}")
    return tensor
