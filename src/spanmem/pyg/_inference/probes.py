"""Chooses the small batches on which a layer is tried before it runs over the whole graph."""

import torch

from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._sampling.subgraph import TensorsByType

_BATCHES = 4
_MAX_SEEDS = 16


def probe_batches(
    data: GraphData, batches_in_pass: int, device: torch.device
) -> list[TensorsByType]:
    """Return the seeds of a few batches. All ranks call this together, and get the same.

    They are the targets of random edges, since a node without neighbours shows nothing of how far
    a layer reads. No batch is larger than one of the pass, whose faults it could then hide.
    """
    generator = torch.Generator().manual_seed(0)
    batches: list[TensorsByType] = [{} for _ in range(_BATCHES)]
    for node_type, count in data.num_nodes.items():
        size = min(_MAX_SEEDS, max(count // batches_in_pass, 1))
        nodes = _random_nodes(data, node_type, _BATCHES * size, generator)
        for batch, seeds in zip(batches, nodes.tensor_split(_BATCHES), strict=True):
            batch[node_type] = seeds.unique().to(device)
    return batches


def _random_nodes(
    data: GraphData, node_type: GraphType, size: int, generator: torch.Generator
) -> torch.Tensor:
    """Draw nodes of a type. They have in-edges if any node of the type has."""
    targets = []
    for edge_type, graph in data.graphs.items():
        _, target_type = endpoint_types(edge_type)
        if target_type == node_type and graph.num_edges:
            positions = torch.randint(graph.num_edges, (size,), generator=generator)
            targets.append(_targets_at(graph, positions))
    if targets:
        chosen = torch.randperm(size * len(targets), generator=generator)[:size]
        return torch.cat(targets)[chosen]
    if count := data.num_nodes[node_type]:
        return torch.randint(count, (size,), generator=generator)
    return torch.arange(0)


def _targets_at(graph: Graph, positions: torch.Tensor) -> torch.Tensor:
    """Find the target of the edge at each position of the CSR, by bisecting its offsets."""
    low = torch.zeros_like(positions)
    high = torch.full_like(positions, graph.num_targets)
    for _ in range(graph.num_targets.bit_length()):
        middle = (low + high) // 2
        starts_before = graph.offsets.gather(middle) <= positions
        low = torch.where(starts_before, middle, low)
        high = torch.where(starts_before, high, middle)
    return low
