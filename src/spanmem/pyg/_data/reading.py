"""Reads the ``data`` that a loader is given, whichever form it has."""

from collections.abc import Collection
from typing import Any

import torch_geometric.data as pyg

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, resolve
from spanmem.pyg._data.from_data import read_pyg_data
from spanmem.pyg._data.from_stores import read_stores
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._stores.feature_store import FeatureStore
from spanmem.pyg._stores.graph_store import GraphStore


def context_of(data: Any, ctx: Context | None) -> Context:
    """Return ``ctx``, else that of spanmem's stores in ``data``, else the current one."""
    if ctx is None and isinstance(data, tuple | list):
        for store in reversed(data):
            if isinstance(store, FeatureStore | GraphStore):
                return store.ctx
    return resolve(ctx)


def read_graph_data(
    ctx: Context,
    data: Any,
    resources: LoaderResources,
    sampler_attrs: Collection[Any] = (),
    batch_class: Any = None,
) -> GraphData:
    """Read a Data, a HeteroData or a pair of stores. All ranks call this together.

    Whatever is built is added to ``resources``. ``sampler_attrs`` names the times and weights,
    which the sampler copies, so that a write to one makes the result out of date. ``batch_class``
    is a loader's ``custom_cls``, and applies only to stores.
    """
    check_consistent(ctx, lambda: _describe(data), str)
    if isinstance(data, pyg.Data | pyg.HeteroData):
        return read_pyg_data(ctx, data, resources, sampler_attrs)
    feature_store, graph_store = data
    return read_stores(ctx, feature_store, graph_store, resources, sampler_attrs, batch_class)


def _describe(data: Any) -> str:
    """Return which form the data has, for the ranks to compare, or raise if it has none."""
    if isinstance(data, pyg.Data | pyg.HeteroData):
        return f"a {type(data).__name__}"
    if isinstance(data, tuple | list) and len(data) == 2:
        features, edges = data
        if isinstance(features, pyg.FeatureStore) and isinstance(edges, pyg.GraphStore):
            return f"a {type(features).__name__} and a {type(edges).__name__}"
    raise TypeError(
        f"data must be a Data, a HeteroData, or a (FeatureStore, GraphStore), not {data!r:.80}"
    )
