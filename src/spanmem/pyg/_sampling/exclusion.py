"""Takes excluded links out of a subgraph whose edges the sampler did not choose."""

from collections.abc import Mapping

import torch
from torch import Tensor

from spanmem.device.arrays import Array
from spanmem.pyg._data.graph_data import GraphType, ends_of
from spanmem.pyg._sampling.subgraph import TypedSubgraph

Excluded = Mapping[GraphType, tuple[Array, Array]]
"""The sources and targets of the links to leave out, on the host, by edge type."""


def remove_links(subgraph: TypedSubgraph, excluded: Excluded) -> None:
    """Remove every copy of the links from an induced or bidirectional subgraph, in place."""
    for kind, pair in excluded.items():
        if kind not in subgraph.edge_index:
            continue
        edges = subgraph.edge_index[kind]
        sources, targets = (subgraph.nodes[end] for end in ends_of(kind))
        src, dst = (torch.from_numpy(end).to(edges.device) for end in pair)
        kept = ~_are_among(sources[edges[0]], targets[edges[1]], src, dst)
        subgraph.edge_index[kind] = edges[:, kept]
        if kind in subgraph.edge_ids:
            subgraph.edge_ids[kind] = subgraph.edge_ids[kind][kept]


def _are_among(sources: Tensor, targets: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    """Say of each edge whether it is a link. Ids are renumbered, so that a pair fits one int64."""
    _, rows = torch.cat([sources, src]).unique(return_inverse=True)
    _, columns = torch.cat([targets, dst]).unique(return_inverse=True)
    keys = rows * len(columns) + columns
    return torch.isin(keys[: len(sources)], keys[len(sources) :])
