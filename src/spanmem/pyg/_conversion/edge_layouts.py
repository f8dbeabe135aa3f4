"""Converts edges between PyG's three layouts (COO, CSR and CSC) and spanmem's graphs."""

from typing import Any

import torch
from torch_geometric.data import EdgeLayout

from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.dist_tensors import dist_tensor_from_rows
from spanmem.pyg._conversion.tensors import as_ids, as_tensor
from spanmem.store.tensor import DistTensor

EdgePair = tuple[torch.Tensor, torch.Tensor]
"""Sources and targets. In CSR the first, and in CSC the second, is pointers into the other."""

_POINTER_SIDE = {EdgeLayout.CSR: 0, EdgeLayout.CSC: 1}


def as_pair(given: Any, what: str) -> tuple[Any, Any]:
    """Return the two rows of an edge index, which is a (2, edges) tensor or a pair."""
    if not isinstance(given, tuple | list):
        given = as_tensor(given, what)
        if given.dim() != 2 or len(given) != 2:
            raise ValueError(f"{what} must have shape (2, edges), not {tuple(given.shape)}")
    if len(given) != 2:
        raise ValueError(f"{what} must be a pair of tensors, not {len(given)} of them")
    return given[0], given[1]


def to_coo(given: Any, layout: EdgeLayout) -> tuple[EdgePair, list[int]]:
    """Return an edge index as sources and targets, and the fewest nodes that each end must have."""
    ends = [as_ids(end, "edge_index") for end in as_pair(given, "edge_index")]
    counts = [int(end.max()) + 1 if len(end) else 0 for end in ends]
    side = _POINTER_SIDE.get(layout)
    if side is not None:
        pointers = ends[side]
        edges = len(ends[1 - side])
        if not len(pointers) or pointers[0] or pointers[-1] != edges or (pointers.diff() < 0).any():
            raise ValueError(
                f"the pointers of {layout.name} must rise from 0 to this rank's {edges:,} edges, "
                f"and be {'second' if side else 'first'} in the pair"
            )
        ends[side] = torch.repeat_interleave(pointers.diff())
        counts[side] = len(pointers) - 1
    return (ends[0], ends[1]), counts


def gather_edges(graph: Graph, layout: EdgeLayout) -> EdgePair:
    """Return all of a graph's edges in a layout, on the host. All ranks call this together."""
    with edges_by_id(graph) as edges:
        ends = list(edges.gather(torch.arange(len(edges))).T.contiguous())
    side = _POINTER_SIDE.get(layout)
    if side is not None:
        sorted_nodes, order = ends[side].sort(stable=True)
        count = graph.num_targets if side else graph.num_sources
        ends[side] = torch.searchsorted(sorted_nodes, torch.arange(count + 1))
        ends[1 - side] = ends[1 - side][order]
    return ends[0], ends[1]


def edges_by_id(graph: Graph) -> DistTensor:
    """Return a new tensor whose row i is edge i's source and target. All ranks call this."""
    own = graph.neighbours.local_range
    positions = torch.arange(own.start, own.stop)
    offsets = graph.offsets.gather(torch.arange(len(graph.offsets)))
    targets = torch.searchsorted(offsets, positions, right=True) - 1
    rows = torch.stack([graph.neighbours.gather(positions).long(), targets], dim=1)
    edge_ids = graph.adjacency.edge_ids
    ids = positions if edge_ids is None else edge_ids.gather(positions)
    return dist_tensor_from_rows(graph.ctx, graph.num_edges, ids, rows)
