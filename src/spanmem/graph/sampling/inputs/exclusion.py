"""Decides which links a sample leaves out, and makes the table in which kernels find them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.graph.storage.adjacency import Adjacency, EdgeType
from spanmem.graph.storage.validation import ids_on_host

_MODES = (None, "links", "links_and_reverses")


@dataclass(frozen=True)
class ExcludedTypes:
    """The edge types from which the links are removed, and those from which their reverses are."""

    links: list[Any]
    reverses: list[Any]


def excluded_types(
    edge_types: list[EdgeType] | None, edge_type: Any, exclude: Any, reverse_edge_type: Any
) -> ExcludedTypes:
    """Check ``exclude`` and ``reverse_edge_type``, and return the edge types that they name.

    ``edge_types`` and ``edge_type`` are None for a `Graph`, whose one type is None.
    """
    if not (exclude is None or (isinstance(exclude, str) and exclude in _MODES)):
        raise ValueError(f"exclude must be one of {_MODES}, not {exclude!r:.80}")
    if exclude == "links_and_reverses":
        reverse_type = _reverse_type(edge_types, edge_type, reverse_edge_type)
        return ExcludedTypes(links=[edge_type], reverses=[reverse_type])
    if reverse_edge_type is not None:
        raise ValueError("reverse_edge_type needs exclude='links_and_reverses'")
    return ExcludedTypes(links=[edge_type] if exclude else [], reverses=[])


def _reverse_type(edge_types: list[EdgeType] | None, edge_type: Any, given: Any) -> EdgeType | None:
    """Return the type of the links' reverses. It may be left out if only their own type can be."""
    if edge_types is None:
        if given is not None:
            raise KeyError(f"reverse_edge_type is {given!r}, but a Graph has no edge types")
        return None
    source, _, target = edge_type
    candidates = [each for each in edge_types if (each[0], each[2]) == (target, source)]
    if given is None and candidates == [edge_type]:
        return candidates[0]
    if not candidates:
        raise ValueError(f"no edge type leads from {target!r} to {source!r}; use exclude='links'")
    known = ", ".join(map(str, candidates))
    if given is None:
        raise ValueError(f"exclude='links_and_reverses' needs a reverse_edge_type, of {known}")
    if given not in candidates:
        raise KeyError(
            f"reverse_edge_type is {given!r}, but the edge types from {target!r} to {source!r} "
            f"are {known}"
        )
    return candidates[candidates.index(given)]


def links_to_exclude(types: ExcludedTypes, src: Array, dst: Array) -> Any:
    """Return `Graph.sample`'s ``exclude_links`` for some links, which are on the host."""
    links = dict.fromkeys(types.links, (src, dst))
    for edge_type in types.reverses:
        if edge_type in links:
            links[edge_type] = np.concatenate([src, dst]), np.concatenate([dst, src])
        else:
            links[edge_type] = dst, src
    if None in links:
        return links[None]
    return links or None


def link_table(given: Any, edges: Adjacency, what: str, gpu: Gpu | None) -> Array:
    """Check a pair ``(src, dst)``, and return a row of targets above a row of sources.

    The table is on the host, and sorted by target and then by source.
    """
    is_matrix = arrays.is_array(given) and given.ndim == 2
    if not (is_matrix or isinstance(given, tuple | list)) or len(given) != 2:
        raise TypeError(f"{what} must be a pair of arrays, (src, dst), not {given!r:.80}")
    sources = ids_on_host(given[0], f"the src of {what}", edges.num_sources, gpu)
    targets = ids_on_host(given[1], f"the dst of {what}", edges.num_targets, gpu)
    if len(sources) != len(targets):
        raise ValueError(f"{what} has {len(sources):,} sources, but {len(targets):,} targets")
    order = np.lexsort((sources, targets))
    return np.stack([targets[order], sources[order]])


def arrays_in(given: Any) -> list[object]:
    """Return the arrays of an unchecked ``exclude_links``, so that their streams are waited for."""
    found: list[object] = []
    for pair in given.values() if isinstance(given, Mapping) else [given]:
        parts = pair if isinstance(pair, tuple | list) else [pair]
        found += [part for part in parts[:2] if arrays.is_array(part)]
    return found
