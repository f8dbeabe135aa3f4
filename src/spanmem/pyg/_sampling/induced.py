"""All the edges among a sample's nodes."""

import torch
from torch import Tensor

from spanmem.collectives.values import all_gather
from spanmem.graph.graph import Graph

_EDGES_AT_ONCE = 1 << 20


def edges_among(graph: Graph, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Their ``edge_index`` and their ids. Ranks call this together if they must sample so.

    The targets' edges are read a piece at a time, so a node with very many needs no room for them.
    """
    edges = graph.adjacency
    starts, stops = edges.offsets.gather(torch.stack([targets, targets + 1]), False)
    ends = (stops - starts).cumsum(0)
    total = int(ends[-1]) if len(ends) and len(sources) else 0
    most = total if graph.sampler.alone else max(all_gather(total, graph.ctx))
    known, order = sources.sort(stable=True)
    found = [targets.new_empty(3, 0)]
    for first in range(0, most, _EDGES_AT_ONCE):
        stop = min(first + _EDGES_AT_ONCE, total)
        numbers = torch.arange(min(first, stop), stop, device=targets.device)
        cols = torch.searchsorted(ends, numbers, right=True)
        places = numbers + (stops - ends)[cols]
        nodes = edges.neighbours.gather(places, False).long()
        rows = torch.searchsorted(known[:-1], nodes)
        kept = (known[rows] == nodes).nonzero().view(-1)
        found.append(torch.stack([order[rows[kept]], cols[kept], places[kept]]))
    whole = torch.cat(found, dim=1)
    ids = whole[2] if edges.edge_ids is None else edges.edge_ids.gather(whole[2], False).long()
    return whole[:2], ids
