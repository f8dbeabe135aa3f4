"""Node types and edge types, in one form for homogeneous and heterogeneous graphs."""

from collections.abc import Sequence
from typing import Any

GraphType = Any
"""A node type or an edge type. A homogeneous graph has one of each, and both are None."""


def endpoint_types(edge_type: GraphType) -> tuple[GraphType, GraphType]:
    """Return the node types of an edge type's sources and targets."""
    if edge_type is None:
        return None, None
    return edge_type[0], edge_type[2]


def num_nodes_for(edge_type: GraphType, size: Sequence[int]) -> int | tuple[int, int]:
    """Return the ``num_nodes`` of `Graph.from_edges`, from the numbers of sources and targets."""
    source_type, target_type = endpoint_types(edge_type)
    return max(size) if source_type == target_type else (size[0], size[1])
