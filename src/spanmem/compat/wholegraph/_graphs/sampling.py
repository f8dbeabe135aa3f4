"""Samples of a graph that lies in WholeGraph's tensors, in the forms that WholeGraph gives."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, moved, tensor_of
from spanmem.graph.graph import Graph
from spanmem.graph.sampling.results import Block
from spanmem.graph.storage.validation import MAX_NODES

Layers = tuple[list[torch.Tensor], list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]]


def graph_of(offsets: Any, neighbours: Any, weights: Any = None, *, last: bool = False) -> Graph:
    """Kept with its offsets, since its sampler learns sizes. No other rank takes part.

    If its one hop is the ``last``, the neighbours need have no rows of their own.
    """
    given = [offsets, neighbours] if weights is None else [offsets, neighbours, weights]
    tensors = tuple(tensor_of(each)._rows for each in given)
    known = tensor_of(offsets)._graphs
    for key in [key for key in known if any(t.is_closed or t.backend.closed for t in key[0])]:
        known.pop(key).close()
    if (tensors, last) not in known:
        known[tensors, last] = Graph.from_csr(
            *tensors[:2],
            num_sources=MAX_NODES if last else None,
            weights=None if weights is None else tensors[2],
        )
    return known[tensors, last]


def one_hop(
    offsets: WholeMemoryTensor,
    neighbours: WholeMemoryTensor,
    weights: WholeMemoryTensor | None,
    centres: torch.Tensor,
    fanout: int,
    seed: int | None,
    with_centres: bool,
    with_edges: bool,
) -> tuple[torch.Tensor, ...]:
    graph = graph_of(offsets, neighbours, weights, last=True)
    (block,) = _blocks(graph, moved(centres, offsets._device), [fanout], seed, bool(with_edges))
    found = [as_places(block.offsets, len(block.row)), block.nodes[block.row].to(neighbours.dtype)]
    if with_centres:
        found.append(as_places(block.col, block.num_targets))
    if with_edges:
        found.append(block.edge_ids)
    return tuple(found)


def layers(
    offsets: WholeMemoryTensor,
    neighbours: WholeMemoryTensor,
    weights: WholeMemoryTensor | None,
    seeds: torch.Tensor,
    fanouts: Sequence[int],
) -> Layers:
    graph, seeds = graph_of(offsets, neighbours, weights), moved(seeds, offsets._device)
    blocks = _blocks(graph, seeds, fanouts, None, False)
    dtype = torch.int64 if seeds.dtype is torch.int64 else neighbours.dtype
    edges = [as_places(block.edge_index, len(block.nodes)) for block in blocks]
    return (
        [*(block.nodes.to(dtype) for block in blocks), seeds],
        edges,
        [as_places(block.offsets, len(block.row)) for block in blocks],
        [pairs[0] for pairs in edges],
    )


def as_places(values: torch.Tensor, most: int) -> torch.Tensor:
    """int32, as WholeGraph has them, unless that would wrap."""
    return values.int() if most < 1 << 31 else values


def _blocks(graph: Graph, seeds: Any, fanouts: Any, seed: Any, edge_ids: bool) -> list[Block]:
    """What is wrong with a rank's arguments is left for the sampler, which raises on all."""
    if isinstance(fanouts, Sequence | np.ndarray):
        fanouts = [-1 if isinstance(k, numbers.Integral) and int(k) <= 0 else k for k in fanouts]
    weighted = graph.adjacency.weights is not None
    return graph.sample_blocks(seeds, fanouts, seed, weighted, edge_ids=edge_ids)
