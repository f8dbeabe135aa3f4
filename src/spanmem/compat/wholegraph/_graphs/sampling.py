"""Samples a graph that lies in WholeGraph's tensors, and gives results in WholeGraph's forms."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from spanmem.compat.wholegraph._tensors.tensor import (
    WholeMemoryTensor,
    checked_tensor,
    ids_on_device,
)
from spanmem.graph.graph import Graph
from spanmem.graph.sampling.results import Block
from spanmem.graph.storage.validation import MAX_NODES

SampledLayers = tuple[
    list[torch.Tensor], list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]
]
"""The layers' nodes, edges, offsets and columns."""


def graph_of(offsets: Any, neighbours: Any, weights: Any = None, *, one_hop: bool = False) -> Graph:
    """Return the `Graph` over these tensors. No other rank takes part.

    It is cached with its offsets, since its sampler learns sizes. If it is sampled for only
    ``one_hop``, the neighbours need have no rows of their own.
    """
    given = [offsets, neighbours] if weights is None else [offsets, neighbours, weights]
    tensors = tuple(checked_tensor(each).rows for each in given)
    cache = checked_tensor(offsets).graphs
    for key in list(cache):
        cached_tensors, _ = key
        if any(tensor.is_closed or tensor.backend.closed for tensor in cached_tensors):
            cache.pop(key).close()
    if (tensors, one_hop) not in cache:
        cache[tensors, one_hop] = Graph.from_csr(
            tensors[0],
            tensors[1],
            num_sources=MAX_NODES if one_hop else None,
            weights=None if weights is None else tensors[2],
        )
    return cache[tensors, one_hop]


def sample_one_hop(
    offsets: WholeMemoryTensor,
    neighbours: WholeMemoryTensor,
    weights: WholeMemoryTensor | None,
    centres: torch.Tensor,
    *,
    fanout: int,
    random_seed: int | None,
    with_centres: bool,
    with_edge_ids: bool,
) -> tuple[torch.Tensor, ...]:
    """Return offsets and neighbours, and if asked each edge's centre's position, and its id."""
    graph = graph_of(offsets, neighbours, weights, one_hop=True)
    seeds = ids_on_device(centres, offsets.device)
    (block,) = _sample_blocks(graph, seeds, [fanout], random_seed, edge_ids=bool(with_edge_ids))
    results = [
        int32_if_possible(block.offsets, len(block.row)),
        block.nodes[block.row].to(neighbours.dtype),
    ]
    if with_centres:
        results.append(int32_if_possible(block.col, block.num_targets))
    if with_edge_ids:
        results.append(block.edge_ids)
    return tuple(results)


def sample_layers(
    offsets: WholeMemoryTensor,
    neighbours: WholeMemoryTensor,
    weights: WholeMemoryTensor | None,
    seeds: torch.Tensor,
    fanouts: Sequence[int],
) -> SampledLayers:
    """Sample one hop per fanout, for `GraphStructure.multilayer_sample_without_replacement`."""
    graph = graph_of(offsets, neighbours, weights)
    seeds = ids_on_device(seeds, offsets.device)
    blocks = _sample_blocks(graph, seeds, fanouts, None, edge_ids=False)
    dtype = torch.int64 if seeds.dtype is torch.int64 else neighbours.dtype
    nodes = [block.nodes.to(dtype) for block in blocks]
    edges = [int32_if_possible(block.edge_index, len(block.nodes)) for block in blocks]
    layer_offsets = [int32_if_possible(block.offsets, len(block.row)) for block in blocks]
    columns = [edge_index[0] for edge_index in edges]
    return [*nodes, seeds], edges, layer_offsets, columns


def int32_if_possible(values: torch.Tensor, largest: int) -> torch.Tensor:
    """Return positions as int32, as WholeGraph has them, unless ``largest`` would wrap."""
    return values.int() if largest < 1 << 31 else values


def _sample_blocks(
    graph: Graph, seeds: Any, fanouts: Any, random_seed: Any, *, edge_ids: bool
) -> list[Block]:
    """Sample a block for each fanout, of which 0 or less means all neighbours.

    Whatever is wrong with a rank's arguments is left for the sampler, which raises on all ranks.
    """
    if isinstance(fanouts, Sequence | np.ndarray):
        fanouts = [-1 if _means_all(fanout) else fanout for fanout in fanouts]
    weighted = graph.adjacency.weights is not None
    return graph.sample_blocks(seeds, fanouts, random_seed, weighted, edge_ids=edge_ids)


def _means_all(fanout: Any) -> bool:
    return isinstance(fanout, numbers.Integral) and int(fanout) <= 0
