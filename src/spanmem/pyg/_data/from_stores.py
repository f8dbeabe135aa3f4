"""Reads a feature store and a graph store, which may be spanmem's or any of PyG's."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch_geometric.data import Data, HeteroData

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._data.foreign_stores import ForeignAttribute, copy_graph_store, foreign_attributes
from spanmem.pyg._data.graph_data import AttributesByType, ByIdentity, GraphAttribute, GraphData
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import FeatureKey, FeatureStore
from spanmem.pyg._stores.graph_store import GraphStore, StoredEdges
from spanmem.store.tensor import DistTensor


class _AttributeKey(NamedTuple):
    of_edges: bool
    kind: GraphType
    name: str


_Features = Mapping[FeatureKey, DistTensor | ForeignAttribute]
_Attributes = dict[_AttributeKey, DistTensor | ForeignAttribute]
_USUAL_NODE_ATTRS = ("x", "y", "pos")


def read_stores(
    ctx: Context,
    feature_store: Any,
    graph_store: Any,
    resources: LoaderResources,
    sampler_attrs: Collection[Any],
    batch_class: Any,
) -> GraphData:
    """Read a loader's graphs and attributes from a feature store and a graph store."""
    if not isinstance(graph_store, GraphStore):
        graph_store = copy_graph_store(ctx, graph_store, resources)
    features = check_consistent(ctx, lambda: _features_of(feature_store))
    attributes, num_nodes = check_consistent(
        ctx,
        lambda: _check_stores(features, graph_store),
        lambda checked: _describe_stores(*checked),
    )
    graph_store.grow_to(num_nodes)
    graphs = {kind: edges.graph for kind, edges in graph_store.edges_by_type().items()}

    node_attrs: AttributesByType = {node_type: {} for node_type in num_nodes}
    edge_attrs: AttributesByType = {edge_type: {} for edge_type in graphs}
    for key, values in attributes.items():
        if isinstance(values, ForeignAttribute):
            attribute = values.to_graph_attribute(read_whole=key.name in sampler_attrs)
        else:
            attribute = GraphAttribute.from_dist_tensor(values)
        group = edge_attrs[key.kind] if key.of_edges else node_attrs[key.kind]
        group[key.name] = attribute

    def version() -> object:
        tensors = []
        for key, values in _list_attributes(features, graph_store).items():
            if isinstance(values, DistTensor):
                writes = values.backend.write_count() if key.name in sampler_attrs else None
                tensors.append((key, ByIdentity(values), writes))
        edges_by_type = graph_store.edges_by_type()
        current_graphs = [(kind, ByIdentity(edges.graph)) for kind, edges in edges_by_type.items()]
        is_closed = isinstance(feature_store, FeatureStore) and feature_store.is_closed
        return tensors, current_graphs, is_closed

    return GraphData(
        graphs=graphs,
        num_nodes=num_nodes,
        node_attrs=node_attrs,
        edge_attrs=edge_attrs,
        template=_empty_batch(batch_class, num_nodes, graphs),
        version=version,
    )


def _empty_batch(
    batch_class: Any, node_types: Collection[GraphType], edge_types: Collection[GraphType]
) -> Any:
    if None in edge_types:
        return (batch_class or Data)()
    batch = (batch_class or HeteroData)()
    # Asking for a storage makes it.
    for node_type in node_types:
        batch.get_node_store(node_type)
    for edge_type in edge_types:
        batch.get_edge_store(*edge_type)
    return batch


def _features_of(feature_store: Any) -> _Features:
    """Return the store's attributes. For spanmem's own store, the result follows its changes."""
    if not isinstance(feature_store, FeatureStore):
        return foreign_attributes(feature_store)
    feature_store.check_open()
    return feature_store.tensors


def _list_attributes(features: _Features, graph_store: GraphStore) -> _Attributes:
    """Return a borrowed graph's own attributes, and then the feature store's, which win."""
    found: _Attributes = {}
    borrowed = graph_store.borrowed_graph
    if borrowed is not None:
        by_type: Any = borrowed.node_attrs
        if isinstance(borrowed, Graph):
            by_type = {None: by_type}
        for node_type, group in by_type.items():
            for name, tensor in group.items():
                found[_AttributeKey(of_edges=False, kind=node_type, name=name)] = tensor
    edges_by_type = graph_store.edges_by_type()
    for edge_type, edges in edges_by_type.items():
        for name, tensor in edges.graph.edge_attrs.items():
            found[_AttributeKey(of_edges=True, kind=edge_type, name=name)] = tensor
    for (group, name), values in features.items():
        of_edges = isinstance(group, tuple)
        if None in edges_by_type:
            graph = edges_by_type[None].graph
            of_edges = of_edges or _looks_like_edge_attr(graph, name, len(values))
            group = None
        found[_AttributeKey(of_edges, group, name)] = values
    return found


def _looks_like_edge_attr(graph: Graph, name: str, length: int) -> bool:
    """Guess whether an attribute of a homogeneous graph is of its edges rather than its nodes."""
    if length != graph.num_edges:
        return False
    return "edge" in name or (length != graph.num_targets and name not in _USUAL_NODE_ATTRS)


def _check_stores(
    features: _Features, graph_store: GraphStore
) -> tuple[_Attributes, dict[GraphType, int]]:
    """Check that the stores fit each other. Return the attributes, and the counts of nodes."""
    graph_store.check_open()
    edges_by_type = graph_store.edges_by_type()
    if not edges_by_type:
        raise ValueError("the GraphStore is empty; put an edge index in it")
    attributes = _list_attributes(features, graph_store)
    for edges in edges_by_type.values():
        edges.graph.check_open()
    is_hetero = None not in edges_by_type
    for of_edges, kind, name in attributes:
        if (kind is not None) != is_hetero or (of_edges and kind not in edges_by_type):
            known = ", ".join(map(str, edges_by_type))
            raise KeyError(f"attribute {name!r} is of {kind}, but the edge types are {known}")

    num_nodes = _count_nodes(attributes, edges_by_type, graph_store.borrowed_graph)
    for (of_edges, kind, name), values in attributes.items():
        wanted = edges_by_type[kind].graph.num_edges if of_edges else num_nodes[kind]
        if len(values) != wanted:
            items = "edges" if of_edges else "nodes"
            if kind:
                items += f" of type {kind!r}"
            raise ValueError(
                f"attribute {name!r} has {len(values):,} rows, but there are {wanted:,} {items}; "
                "give a row for each, and the graph its number of nodes"
            )
    return attributes, num_nodes


def _count_nodes(
    attributes: _Attributes,
    edges_by_type: dict[GraphType, StoredEdges],
    borrowed: Graph | HeteroGraph | None,
) -> dict[GraphType, int]:
    """Return each type's stated number of nodes, or else the most that anything of it needs."""
    stated: dict[GraphType, int] = {}
    if isinstance(borrowed, HeteroGraph):
        stated.update(borrowed.num_nodes.items())
    needed: dict[GraphType, int] = {}
    for edge_type, edges in edges_by_type.items():
        size = edges.graph.num_sources, edges.graph.num_targets
        for node_type, count in zip(endpoint_types(edge_type), size, strict=True):
            needed[node_type] = max(needed.get(node_type, 0), count)
            if edges.has_stated_size:
                stated.setdefault(node_type, count)
    for key, values in attributes.items():
        if not key.of_edges and key.kind not in stated:
            needed[key.kind] = max(needed.get(key.kind, 0), len(values))

    num_nodes = needed | stated
    for node_type, count in needed.items():
        if count > num_nodes[node_type]:
            raise ValueError(
                f"one edge type has {num_nodes[node_type]:,} nodes of type {node_type!r}, but "
                f"another has {count:,}; give each the same size"
            )
    return num_nodes


def _describe_stores(attributes: _Attributes, num_nodes: dict[GraphType, int]) -> str:
    """Return what the ranks must agree on."""
    names = [(key.kind, key.name) for key in attributes]
    return f"stores of {num_nodes} nodes with attributes {names}"
