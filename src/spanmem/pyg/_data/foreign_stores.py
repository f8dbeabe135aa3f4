"""Reads PyG's stores that are not spanmem's. Every rank's store answers for the whole graph."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.memory.owner import closed_on_error
from spanmem.pyg._conversion.edge_layouts import EdgePair, to_coo
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._conversion.tensors import as_tensor, digest
from spanmem.pyg._data.graph_data import GraphAttribute
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import FeatureKey
from spanmem.pyg._stores.graph_store import GraphStore

_EdgesByType = dict[GraphType, tuple[EdgePair, tuple[int, ...] | None]]
"""The sources and targets of each edge type, and its size if the store states one."""


@dataclass(frozen=True, eq=False)
class ForeignAttribute:
    """An attribute that stays in its feature store, which is asked for each batch's rows."""

    store: Any
    attr: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def take(self, ids: torch.Tensor) -> Any:
        """Return the rows on the ids' device. The store gets the ids on the host, as from PyG."""
        attr = copy.copy(self.attr)
        attr.index = ids.cpu()
        rows = self.store.get_tensor(attr)
        if isinstance(rows, np.ndarray):
            if rows.dtype.kind not in "biufc":
                return rows
            rows = as_tensor(rows, f"attribute {attr.attr_name!r}")
        return rows.to(ids.device)

    def to_graph_attribute(self, *, read_whole: bool) -> GraphAttribute:
        """Return a deferred attribute. Only the sampler's times and weights are read whole."""
        values = self.take(torch.arange(self.length)) if read_whole else self
        return GraphAttribute(values, self.take, is_deferred=True)


def foreign_attributes(features: Any) -> dict[FeatureKey, ForeignAttribute]:
    """List a feature store's attributes by group and name."""
    found = {}
    for attr in features.get_all_tensor_attrs():
        attr = copy.copy(attr)
        if not attr.is_set("group_name"):
            attr.group_name = None
        size = features.get_tensor_size(copy.copy(attr))
        if not size:
            raise ValueError(
                f"attribute {attr.attr_name!r} needs a row for each node or edge, but the "
                f"{type(features).__name__} gives its size as {size}"
            )
        _check_numbering(features, attr.group_name)
        found[attr.group_name, attr.attr_name] = ForeignAttribute(features, attr, int(size[0]))
    return found


def _check_numbering(features: Any, group: Any) -> None:
    """Refuse a ``LocalFeatureStore`` that holds a partition, whose ids are not its row numbers."""
    ids = features.get_global_id(group) if hasattr(features, "get_global_id") else None
    if ids is not None and not _counts_from_zero(ids):
        raise ValueError(
            f"the {type(features).__name__}'s ids for {group} are not 0, 1, 2 and so on; give "
            "every rank all the rows in order, or put each rank's in spanmem.pyg's FeatureStore"
        )


def copy_graph_store(ctx: Context, store: Any, resources: LoaderResources) -> GraphStore:
    """Copy a graph store into one of spanmem's. All ranks call this together."""
    edges = check_consistent(ctx, lambda: _read_edges(store))

    def build() -> GraphStore:
        with closed_on_error(GraphStore(ctx=ctx, replicated=True)) as ours:
            for edge_type, (pair, size) in edges.items():
                ours.put_edge_index(pair, edge_type, "coo", size=size)
        return ours

    fingerprint = tuple(
        (edge_type, size, digest(*pair)) for edge_type, (pair, size) in edges.items()
    )
    return resources.get_or_build("edges", fingerprint, build)


def _read_edges(store: Any) -> _EdgesByType:
    """Return all of a store's edges, in the order of their ids.

    Where a type is stored in several layouts, the ids are the edges' positions in COO.
    """
    chosen: dict[GraphType, Any] = {}
    for attr in store.get_all_edge_attrs():
        if attr.edge_type not in chosen or attr.layout == pyg.EdgeLayout.COO:
            chosen[attr.edge_type] = attr
    found: _EdgesByType = {}
    for edge_type, attr in chosen.items():
        pair, _ = to_coo(store.get_edge_index(attr), pyg.EdgeLayout(attr.layout))
        pair = _in_order_of_ids(store, attr, pair)
        is_stated = attr.size is not None and None not in attr.size
        size = tuple(map(int, attr.size)) if is_stated else None
        found[edge_type] = pair, size
    return found


def _in_order_of_ids(store: Any, attr: Any, pair: EdgePair) -> EdgePair:
    """Undo the sorting of PyG's ``LocalGraphStore``, whose attributes follow the original ids."""
    ids = store.get_edge_id(attr) if hasattr(store, "get_edge_id") else None
    if ids is None:
        return pair
    ids, order = ids.sort()
    if not _counts_from_zero(ids):
        raise ValueError(
            f"the {type(store).__name__} has only some edge ids of type {attr.edge_type}; give "
            "every rank all the edges, or put each rank's in spanmem.pyg's GraphStore"
        )
    return pair[0][order], pair[1][order]


def _counts_from_zero(ids: torch.Tensor) -> bool:
    return bool((ids == torch.arange(len(ids), device=ids.device)).all())
