"""Everything in a graph, as plain records that building and checkpoints pass to and fro."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from spanmem.graph.storage.adjacency import Adjacency, EdgeType
from spanmem.query.dataset import Dataset
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class GraphContents:
    """What a `Graph` holds. Each field is the `Graph`'s attribute of that name."""

    adjacency: Adjacency
    is_bipartite: bool
    node_attrs: Mapping[str, DistTensor] = field(default_factory=dict)
    edge_attrs: Mapping[str, DistTensor] = field(default_factory=dict)
    node_map: Dataset | None = None


@dataclass(frozen=True)
class NodeTypeContents:
    """What a `HeteroGraph` holds for one type of node."""

    count: int
    attrs: Mapping[str, DistTensor] = field(default_factory=dict)
    node_map: Dataset | None = None


@dataclass(frozen=True)
class HeteroContents:
    """What a `HeteroGraph` holds, by edge type and by node type."""

    edges: Mapping[EdgeType, GraphContents]
    nodes: Mapping[str, NodeTypeContents]
