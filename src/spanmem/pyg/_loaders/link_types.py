"""Reads the edge type in a link loader's arguments, in any of the ways that PyG allows."""

from typing import Any

from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._data.graph_data import GraphData


def split_edge_type(data: GraphData, given: Any) -> tuple[GraphType, Any]:
    """Split ``edge_label_index`` into an edge type, and the links or None for all of that type."""
    name = None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if _names_a_type(given):
        name, given = given, None
    elif is_pair and (given[0] is None or _names_a_type(given[0])):
        name, given = given
    if not data.is_hetero:
        if name is not None:
            raise KeyError(f"edge_label_index names type {name}, but the graph has no edge types")
        return None, given
    if name is None:
        known = ", ".join(map(str, data.graphs))
        raise ValueError(
            f"edge_label_index must be a type, or (type, links); the types are {known}"
        )
    if not data.graphs and given is not None:
        return _new_edge_type(data, name if isinstance(name, str) else tuple(name)), given
    return find_edge_type(data, name, "edge_label_index"), given


def find_edge_type(data: GraphData, given: Any, what: str) -> GraphType:
    """Return the edge type that is given in full, by its name or by its two ends, as in PyG."""
    name = tuple(given) if isinstance(given, list) else given
    matches = []
    for edge_type in data.graphs:
        source_type, relation, target_type = edge_type
        if name in (edge_type, relation, (source_type, target_type)):
            matches.append(edge_type)
    if len(matches) != 1:
        known = ", ".join(map(str, data.graphs))
        raise KeyError(f"{what} names type {given!r}, but the types are {known}")
    return matches[0]


def _new_edge_type(data: GraphData, name: Any) -> GraphType:
    """Return the type of links in a graph with no edge types. PyG calls an unnamed one "to"."""
    if isinstance(name, str) or len(name) not in (2, 3):
        raise KeyError(f"the graph has no edge types, so give the links' in full, not {name!r}")
    for end in (name[0], name[-1]):
        if end not in data.num_nodes:
            known = ", ".join(data.num_nodes)
            raise KeyError(f"edge_label_index names nodes {end!r}, but the node types are {known}")
    return name if len(name) == 3 else (name[0], "to", name[1])


def _names_a_type(given: Any) -> bool:
    if isinstance(given, tuple | list):
        return set(map(type, given)) == {str}
    return isinstance(given, str)
