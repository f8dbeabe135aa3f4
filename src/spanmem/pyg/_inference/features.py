"""Finds how to read the first layer's input, from the ``x`` of `infer_layerwise`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._data.graph_data import GraphData
from spanmem.store.tensor import DistTensor

FeatureReaders = dict[GraphType, Callable[[torch.Tensor], torch.Tensor]]
"""For each type of node, a function from ids to rows."""


def feature_readers(data: GraphData, x: Any) -> FeatureReaders:
    """Return a reader for each node type that ``x`` gives features for."""
    if isinstance(x, str):
        types_with_x = [node_type for node_type, group in data.node_attrs.items() if x in group]
        x = dict.fromkeys(types_with_x or data.num_nodes, x)
    elif not data.is_hetero:
        x = {None: x}
    elif not isinstance(x, Mapping | torch.nn.ModuleDict):
        raise TypeError(f"x must be an attribute's name or a dict by node type, not {x!r:.80}")
    return {node_type: _reader(data, node_type, source) for node_type, source in x.items()}


def _reader(data: GraphData, node_type: GraphType, source: Any) -> Callable[[torch.Tensor], Any]:
    if node_type not in data.num_nodes:
        raise KeyError(f"x names type {node_type!r}, but the node types are {list(data.num_nodes)}")
    if isinstance(source, str):
        attributes = data.node_attrs[node_type]
        if source not in attributes:
            raise KeyError(f"x is {source!r}, but the nodes' attributes are {sorted(attributes)}")
        return attributes[source].take
    if callable(source):
        return source  # type: ignore[no-any-return]
    if not isinstance(source, DistTensor | torch.Tensor):
        raise TypeError(
            f"x must be a name, a tensor, a DistTensor or a function of ids, not {source!r:.80}"
        )
    if len(source) != data.num_nodes[node_type]:
        raise ValueError(f"x has {len(source):,} rows, for {data.num_nodes[node_type]:,} nodes")
    if isinstance(source, DistTensor):
        return source.gather
    return lambda ids: source[ids.to(source.device)].to(ids.device)
