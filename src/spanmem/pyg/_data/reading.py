"""Reads the ``data`` that a loader is given, whichever form it has."""

from collections.abc import Collection
from typing import Any

import torch_geometric.data as pyg

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, resolve
from spanmem.pyg._data import from_data, from_stores
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import FeatureStore
from spanmem.pyg._stores.graph_store import GraphStore


def context_of(data: Any, ctx: Context | None) -> Context:
    """Return ``ctx``, else that of spanmem's stores in ``data``, else the current one."""
    if ctx is None and isinstance(data, tuple | list):
        for store in reversed(data):
            if isinstance(store, FeatureStore | GraphStore):
                return store._ctx
    return resolve(ctx)


def contents_of(
    ctx: Context,
    data: Any,
    holdings: LoaderResources,
    steering: Collection[Any] = (),
    cls: Any = None,
) -> GraphData:
    """All ranks call this together. The sampler copies the attributes named in ``steering``."""
    check_consistent(ctx, lambda: _form(data), str)
    if isinstance(data, pyg.Data | pyg.HeteroData):
        return from_data.contents_of(ctx, data, holdings, steering)
    features, edges = data
    return from_stores.contents_of(ctx, features, edges, holdings, steering, cls)


def _form(data: Any) -> str:
    if isinstance(data, pyg.Data | pyg.HeteroData):
        return f"a {type(data).__name__}"
    if isinstance(data, tuple | list) and len(data) == 2:
        features, edges = data
        if isinstance(features, pyg.FeatureStore) and isinstance(edges, pyg.GraphStore):
            return f"a {type(features).__name__} and a {type(edges).__name__}"
    raise TypeError(
        f"data must be a Data, a HeteroData, or a (FeatureStore, GraphStore), not {data!r:.80}"
    )
