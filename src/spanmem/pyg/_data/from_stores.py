"""The contents of a feature store and a graph store."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch_geometric.data import Data, HeteroData

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._data.foreign_stores import ForeignAttribute, copied_edges, stored_rows
from spanmem.pyg._data.graph_data import (
    Attributes,
    ByIdentity,
    GraphAttribute,
    GraphData,
    GraphType,
    ends_of,
)
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import FeatureStore, Key
from spanmem.pyg._stores.graph_store import GraphStore
from spanmem.store.tensor import DistTensor


class _AttributeKey(NamedTuple):
    of_edges: bool
    kind: GraphType
    name: str


_Stored = Mapping[Key, DistTensor | ForeignAttribute]
_Listing = dict[_AttributeKey, DistTensor | ForeignAttribute]
_OF_NODES = ("x", "y", "pos")


def contents_of(
    ctx: Context,
    features: Any,
    edges: Any,
    holdings: LoaderResources,
    steering: Collection[Any],
    cls: Any,
) -> GraphData:
    """All ranks call this together. The sampler copies the attributes named in ``steering``."""
    if not isinstance(edges, GraphStore):
        edges = copied_edges(ctx, edges, holdings)
    stored = check_consistent(ctx, lambda: _stored(features))
    listing, counts = check_consistent(ctx, lambda: _survey(stored, edges), _gist)
    edges._widen(counts)
    graphs = {kind: entry.graph for kind, entry in edges._relations().items()}
    found: tuple[Attributes, Attributes] = {k: {} for k in counts}, {k: {} for k in graphs}
    for (of_edges, kind, name), tensor in listing.items():
        if isinstance(tensor, ForeignAttribute):
            found[of_edges][kind][name] = tensor.attribute(steers=name in steering)
        else:
            found[of_edges][kind][name] = GraphAttribute.of(tensor)
    template = (cls or (Data if None in graphs else HeteroData))()
    for kind in () if None in graphs else counts:
        template.get_node_store(kind)
    for kind in () if None in graphs else graphs:
        template.get_edge_store(*kind)

    def state() -> object:
        listed = _listing(stored, edges).items()
        tensors = [(key, rows) for key, rows in listed if isinstance(rows, DistTensor)]
        return (
            [
                (key, ByIdentity(t), key.name in steering and t.backend.write_count())
                for key, t in tensors
            ],
            [(kind, ByIdentity(entry.graph)) for kind, entry in edges._relations().items()],
            isinstance(features, FeatureStore) and features._closed,
        )

    return GraphData(graphs, counts, *found, template, state)


def _stored(features: Any) -> _Stored:
    """Return the store's attributes. For spanmem's own store, the result follows its changes."""
    if not isinstance(features, FeatureStore):
        return stored_rows(features)
    features._check_open()
    return features._tensors


def _listing(stored: _Stored, edges: GraphStore) -> _Listing:
    """A borrowed graph's own attributes, and then the feature store's."""
    found: _Listing = {}
    origin, relations = edges._origin, edges._relations()
    if origin is not None:
        groups: Any = {None: origin.node_attrs} if isinstance(origin, Graph) else origin.node_attrs
        found |= {
            _AttributeKey(False, k, n): t for k, group in groups.items() for n, t in group.items()
        }
    for kind, entry in relations.items():
        found |= {_AttributeKey(True, kind, name): t for name, t in entry.graph.edge_attrs.items()}
    for (group, name), tensor in stored.items():
        if None not in relations:
            found[_AttributeKey(isinstance(group, tuple), group, name)] = tensor
            continue
        graph = relations[None].graph
        alone = len(tensor) != graph.num_targets and name not in _OF_NODES
        of_edges = len(tensor) == graph.num_edges and (alone or "edge" in name)
        of_edges = of_edges or isinstance(group, tuple)
        found[_AttributeKey(of_edges, None, name)] = tensor
    return found


def _survey(stored: _Stored, edges: GraphStore) -> tuple[_Listing, dict[GraphType, int]]:
    """The attributes, and the number of nodes of each type."""
    edges._check_open()
    if not (relations := edges._relations()):
        raise ValueError("the GraphStore is empty; put an edge index in it")
    listing, origin = _listing(stored, edges), edges._origin
    stated: dict[GraphType, int] = {}
    if isinstance(origin, HeteroGraph):
        stated |= origin.num_nodes.items()
    least: dict[GraphType, int] = {}
    for kind, entry in relations.items():
        entry.graph.check_open()
        size = entry.graph.num_sources, entry.graph.num_targets
        for end, count in zip(ends_of(kind), size, strict=True):
            least[end] = max(least.get(end, 0), count)
            if entry.sized:
                stated.setdefault(end, count)
    for (of_edges, kind, name), tensor in listing.items():
        if (kind is None) != (None in relations) or (of_edges and kind not in relations):
            known = ", ".join(map(str, relations))
            raise KeyError(f"attribute {name!r} is of {kind}, but the edge types are {known}")
        if not of_edges and kind not in stated:
            least[kind] = max(least.get(kind, 0), len(tensor))
    counts = least | stated
    for kind, count in least.items():
        if count > counts[kind]:
            raise ValueError(
                f"one edge type has {counts[kind]:,} nodes of type {kind!r}, but another has "
                f"{count:,}; give each the same size"
            )
    for (of_edges, kind, name), tensor in listing.items():
        wanted = relations[kind].graph.num_edges if of_edges else counts[kind]
        if len(tensor) != wanted:
            what = ("edges" if of_edges else "nodes") + (f" of type {kind!r}" if kind else "")
            raise ValueError(
                f"attribute {name!r} has {len(tensor):,} rows, but there are {wanted:,} {what}; "
                "give a row for each, and the graph its number of nodes"
            )
    return listing, counts


def _gist(survey: tuple[_Listing, dict[GraphType, int]]) -> str:
    listing, counts = survey
    return f"stores of {counts} nodes with attributes {[(key.kind, key.name) for key in listing]}"
