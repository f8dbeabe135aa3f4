"""Finds all the edges among a sample's nodes, for an induced subgraph."""

import torch
from torch import Tensor

from spanmem.collectives.values import all_gather
from spanmem.graph.graph import Graph

_EDGES_AT_ONCE = 1 << 20


def edges_among(graph: Graph, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``edge_index`` and the ids of all edges from ``sources`` to ``targets``.

    Ranks call this together if they must sample together. The targets' in-edges are read a piece at
    a time, so a node with very many needs no memory for them all.
    """
    csr = graph.adjacency
    starts, stops = csr.offsets.gather(torch.stack([targets, targets + 1]), check=False)
    # The targets' in-edges are numbered consecutively, and each target's end at its cumulative sum.
    cumulative_degrees = (stops - starts).cumsum(0)
    total = int(cumulative_degrees[-1]) if len(targets) and len(sources) else 0
    # Ranks that gather together must all make as many calls.
    largest_total = (
        total if graph.sampler.needs_no_other_rank else max(all_gather(total, graph.ctx))
    )
    sorted_sources, source_order = sources.sort(stable=True)

    pieces = [targets.new_empty(3, 0)]
    for first in range(0, largest_total, _EDGES_AT_ONCE):
        stop = min(first + _EDGES_AT_ONCE, total)
        edge_numbers = torch.arange(min(first, stop), stop, device=targets.device)
        cols = torch.searchsorted(cumulative_degrees, edge_numbers, right=True)
        csr_positions = edge_numbers + (stops - cumulative_degrees)[cols]
        neighbours = csr.neighbours.gather(csr_positions, check=False).long()
        candidates = torch.searchsorted(sorted_sources[:-1], neighbours)
        kept = (sorted_sources[candidates] == neighbours).nonzero().view(-1)
        rows = source_order[candidates[kept]]
        pieces.append(torch.stack([rows, cols[kept], csr_positions[kept]]))

    found = torch.cat(pieces, dim=1)
    edge_index, csr_positions = found[:2], found[2]
    if csr.edge_ids is None:
        return edge_index, csr_positions
    return edge_index, csr.edge_ids.gather(csr_positions, check=False).long()
