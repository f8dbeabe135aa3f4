"""Edges in PyG's three layouts, and a graph's edges read back."""

from typing import Any

import torch
from torch_geometric.data import EdgeLayout

from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.dist_tensors import written
from spanmem.pyg._conversion.tensors import as_ids, as_tensor
from spanmem.store.tensor import DistTensor

Pair = tuple[torch.Tensor, torch.Tensor]
_POINTERS = {EdgeLayout.CSR: 0, EdgeLayout.CSC: 1}


def as_pair(given: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list):
        given = as_tensor(given, what)
        if given.dim() != 2 or len(given) != 2:
            raise ValueError(f"{what} must have shape (2, edges), not {tuple(given.shape)}")
    if len(given) != 2:
        raise ValueError(f"{what} must be a pair of tensors, not {len(given)} of them")
    return given[0], given[1]


def expanded(given: Any, layout: EdgeLayout) -> tuple[Pair, list[int]]:
    """Sources and targets, and the least number of nodes that each end has."""
    ends = [as_ids(end, "edge_index") for end in as_pair(given, "edge_index")]
    counts = [int(end.max()) + 1 if len(end) else 0 for end in ends]
    if (side := _POINTERS.get(layout)) is not None:
        pointers, edges = ends[side], len(ends[1 - side])
        if not len(pointers) or pointers[0] or pointers[-1] != edges or (pointers.diff() < 0).any():
            raise ValueError(
                f"the pointers of {layout.name} must rise from 0 to this rank's {edges:,} edges, "
                f"and be {'second' if side else 'first'} in the pair"
            )
        ends[side], counts[side] = torch.repeat_interleave(pointers.diff()), len(pointers) - 1
    return (ends[0], ends[1]), counts


def in_layout(graph: Graph, layout: EdgeLayout) -> Pair:
    """All of a graph's edges, on the host. All ranks call this together."""
    with by_edge_id(graph) as edges:
        ends = list(edges.gather(torch.arange(len(edges))).T.contiguous())
    if (side := _POINTERS.get(layout)) is not None:
        keys, order = ends[side].sort(stable=True)
        count = graph.num_targets if side else graph.num_sources
        ends[side] = torch.searchsorted(keys, torch.arange(count + 1))
        ends[1 - side] = ends[1 - side][order]
    return ends[0], ends[1]


def by_edge_id(graph: Graph) -> DistTensor:
    """A row of source and target for each edge. All ranks call this together."""
    own, ids = graph.neighbours.local_range, graph.adjacency.edge_ids
    places = torch.arange(own.start, own.stop)
    offsets = graph.offsets.gather(torch.arange(len(graph.offsets)))
    targets = torch.searchsorted(offsets, places, right=True) - 1
    rows = torch.stack([graph.neighbours.gather(places).long(), targets], dim=1)
    return written(graph.ctx, graph.num_edges, places if ids is None else ids.gather(places), rows)
