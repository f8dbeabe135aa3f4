"""Takes excluded links out of a subgraph whose edges the sampler did not choose."""

from collections.abc import Mapping

import torch
from torch import Tensor

from spanmem.device.arrays import Array
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._sampling.subgraph import TypedSubgraph

ExcludedLinks = Mapping[GraphType, tuple[Array, Array]]
"""The sources and targets of the links to leave out, on the host, by edge type."""


def remove_links(subgraph: TypedSubgraph, excluded: ExcludedLinks) -> None:
    """Remove every copy of the links from an induced or bidirectional subgraph, in place."""
    for edge_type, links in excluded.items():
        if edge_type not in subgraph.edge_index:
            continue
        edge_index = subgraph.edge_index[edge_type]
        source_type, target_type = endpoint_types(edge_type)
        sources = subgraph.nodes[source_type][edge_index[0]]
        targets = subgraph.nodes[target_type][edge_index[1]]
        link_sources, link_targets = (torch.from_numpy(end).to(edge_index.device) for end in links)
        kept = ~_is_link(sources, targets, link_sources, link_targets)
        subgraph.edge_index[edge_type] = edge_index[:, kept]
        if edge_type in subgraph.edge_ids:
            subgraph.edge_ids[edge_type] = subgraph.edge_ids[edge_type][kept]


def _is_link(
    sources: Tensor, targets: Tensor, link_sources: Tensor, link_targets: Tensor
) -> Tensor:
    """Say of each edge whether it is a link. Ids are renumbered, so that a pair fits one int64."""
    _, rows = torch.cat([sources, link_sources]).unique(return_inverse=True)
    _, columns = torch.cat([targets, link_targets]).unique(return_inverse=True)
    keys = rows * len(columns) + columns
    return torch.isin(keys[: len(sources)], keys[len(sources) :])
