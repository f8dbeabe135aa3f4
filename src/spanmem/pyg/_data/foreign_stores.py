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
from spanmem.pyg._conversion.edge_layouts import Pair, expanded
from spanmem.pyg._conversion.tensors import as_tensor, digest
from spanmem.pyg._data.graph_data import GraphAttribute, GraphType
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import Key
from spanmem.pyg._stores.graph_store import GraphStore

_Edges = dict[GraphType, tuple[Pair, tuple[int, ...] | None]]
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

    def attribute(self, *, steers: bool) -> GraphAttribute:
        """Only times and weights, which steer the sampler, are read whole."""
        values = self.take(torch.arange(self.length)) if steers else self
        return GraphAttribute(values, self.take, late=True)


def stored_rows(features: Any) -> dict[Key, ForeignAttribute]:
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
    """PyG's ``LocalFeatureStore`` may hold a partition, whose rows have other ids than places."""
    ids = features.get_global_id(group) if hasattr(features, "get_global_id") else None
    if ids is not None and not _count_from_zero(ids):
        raise ValueError(
            f"the {type(features).__name__}'s ids for {group} are not 0, 1, 2 and so on; give "
            "every rank all the rows in order, or put each rank's in spanmem.pyg's FeatureStore"
        )


def copied_edges(ctx: Context, store: Any, holdings: LoaderResources) -> GraphStore:
    """Copy a graph store into one of spanmem's. All ranks call this together."""
    edges = check_consistent(ctx, lambda: _read_edges(store))

    def build() -> GraphStore:
        with closed_on_error(GraphStore(ctx=ctx, replicated=True)) as ours:
            for kind, (pair, size) in edges.items():
                ours.put_edge_index(pair, kind, "coo", size=size)
        return ours

    gist = tuple((kind, size, digest(*pair)) for kind, (pair, size) in edges.items())
    return holdings.share("edges", gist, build)


def _read_edges(store: Any) -> _Edges:
    """Where a type is stored in several layouts, the edges' ids are their places in COO."""
    chosen: dict[GraphType, Any] = {}
    for attr in store.get_all_edge_attrs():
        if attr.edge_type not in chosen or attr.layout == pyg.EdgeLayout.COO:
            chosen[attr.edge_type] = attr
    found: _Edges = {}
    for kind, attr in chosen.items():
        pair, _ = expanded(store.get_edge_index(attr), pyg.EdgeLayout(attr.layout))
        pair = _in_order_of_ids(store, attr, pair)
        stated = attr.size is not None and None not in attr.size
        found[kind] = pair, tuple(map(int, attr.size)) if stated else None
    return found


def _in_order_of_ids(store: Any, attr: Any, pair: Pair) -> Pair:
    """PyG's ``LocalGraphStore`` sorts its edges, and keeps the ids that their attributes follow."""
    ids = store.get_edge_id(attr) if hasattr(store, "get_edge_id") else None
    if ids is None:
        return pair
    ids, order = ids.sort()
    if not _count_from_zero(ids):
        raise ValueError(
            f"the {type(store).__name__} has only some edge ids of type {attr.edge_type}; give "
            "every rank all the edges, or put each rank's in spanmem.pyg's GraphStore"
        )
    return pair[0][order], pair[1][order]


def _count_from_zero(ids: torch.Tensor) -> bool:
    return bool((ids == torch.arange(len(ids), device=ids.device)).all())
