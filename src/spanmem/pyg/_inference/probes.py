"""Chooses the small batches on which a layer is tried before it runs over the whole graph."""

import torch

from spanmem.graph.graph import Graph
from spanmem.pyg._data.graph_data import GraphData, GraphType, ends_of
from spanmem.pyg._sampling.sampler import Seeds

_BATCHES = 4
_MAX_SEEDS = 16


def probe_batches(contents: GraphData, batches_in_pass: int, device: torch.device) -> list[Seeds]:
    """Return the seeds of a few batches. All ranks call this together, and get the same.

    They are the targets of random edges, since a node without neighbours shows nothing of how far
    a layer reads. No batch is larger than one of the pass, whose faults it could then hide.
    """
    generator = torch.Generator().manual_seed(0)
    batches: list[Seeds] = [{} for _ in range(_BATCHES)]
    for kind, count in contents.counts.items():
        size = min(_MAX_SEEDS, max(count // batches_in_pass, 1))
        nodes = _random_nodes(contents, kind, _BATCHES * size, generator)
        for batch, seeds in zip(batches, nodes.tensor_split(_BATCHES), strict=True):
            batch[kind] = seeds.unique().to(device)
    return batches


def _random_nodes(
    contents: GraphData, kind: GraphType, size: int, generator: torch.Generator
) -> torch.Tensor:
    """Draw nodes of a type. They have in-edges if any node of the type has."""
    targets = [
        _targets_at(graph, torch.randint(graph.num_edges, (size,), generator=generator))
        for edge_type, graph in contents.graphs.items()
        if ends_of(edge_type)[1] == kind and graph.num_edges
    ]
    if targets:
        return torch.cat(targets)[torch.randperm(size * len(targets), generator=generator)[:size]]
    if count := contents.counts[kind]:
        return torch.randint(count, (size,), generator=generator)
    return torch.arange(0)


def _targets_at(graph: Graph, positions: torch.Tensor) -> torch.Tensor:
    """Find the target of the edge at each position of the CSR, by bisecting its offsets."""
    low, high = torch.zeros_like(positions), torch.full_like(positions, graph.num_targets)
    for _ in range(graph.num_targets.bit_length()):
        middle = (low + high) // 2
        starts_before = graph.offsets.gather(middle) <= positions
        low, high = middle.where(starts_before, low), high.where(starts_before, middle)
    return low
