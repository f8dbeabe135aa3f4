"""Reads a Data or a HeteroData, of which every rank has the whole."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.dist_tensors import dist_tensor_from_rows, on_rank_device_or_host
from spanmem.pyg._conversion.edge_layouts import EdgePair, as_pair
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types, num_nodes_for
from spanmem.pyg._conversion.tensors import as_tensor, digest
from spanmem.pyg._data.graph_data import (
    AttributesByType,
    ByIdentity,
    GraphAttribute,
    GraphData,
    Storages,
    storages_of,
)
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._torch_internals import in_place_writes
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of

_STRUCTURE_NAMES = ("edge_index", "num_nodes", "num_edges")
_NamesByType = dict[GraphType, list[str]]


@dataclass(frozen=True)
class _DataSchema:
    """The counts of nodes, the edges, and the names of the attributes of each, by type."""

    num_nodes: dict[GraphType, int]
    edges: dict[GraphType, EdgePair]
    node_names: _NamesByType
    edge_names: _NamesByType

    def __str__(self) -> str:
        """Say what the ranks must agree on."""
        return (
            f"data of {self.num_nodes} nodes with attributes {self.node_names}, and edges with "
            f"{self.edge_names}"
        )


def read_pyg_data(
    ctx: Context, data: Any, resources: LoaderResources, sampler_attrs: Collection[Any]
) -> GraphData:
    """Read a loader's graphs and attributes from a Data or a HeteroData."""
    schema = check_consistent(ctx, lambda: _schema_of(data), str)
    graphs = {}
    for edge_type, edges in schema.edges.items():
        size = [schema.num_nodes[node_type] for node_type in endpoint_types(edge_type)]
        graphs[edge_type] = _build_graph(ctx, resources, edges, num_nodes_for(edge_type, size))

    # Batches see writes to these at once, so such a write need not change the version.
    read_in_place = set()

    def read_attributes(storages: Storages, names: _NamesByType) -> AttributesByType:
        attributes: AttributesByType = {}
        for kind, storage in storages.items():
            attributes[kind] = {}
            for name in names[kind]:
                dim = data.__cat_dim__(name, storage[name], storage)
                attribute = _read_attribute(ctx, resources, name, storage[name], dim)
                attributes[kind][name] = attribute
                if name not in sampler_attrs and not isinstance(attribute.values, DistTensor):
                    read_in_place.add((id(storage), name))
        return attributes

    def version() -> object:
        entries = []
        for storage in data.stores:
            for name, value in storage.items():
                writes = None if (id(storage), name) in read_in_place else in_place_writes(value)
                entries.append((name, ByIdentity(value), writes))
        return entries

    node_storages, edge_storages = storages_of(data)
    return GraphData(
        graphs=graphs,
        num_nodes=schema.num_nodes,
        node_attrs=read_attributes(node_storages, schema.node_names),
        edge_attrs=read_attributes(edge_storages, schema.edge_names),
        template=_template_of(data, schema, device_of(ctx)),
        version=version,
    )


def _schema_of(data: Any) -> _DataSchema:
    node_storages, edge_storages = storages_of(data)
    num_nodes = {node_type: storage.num_nodes for node_type, storage in node_storages.items()}
    node_types = list(num_nodes)
    for edge_type in edge_storages:
        node_types += endpoint_types(edge_type)
    for node_type in node_types:
        if num_nodes.get(node_type) is None:
            where = "data" if node_type is None else f"data[{node_type!r}]"
            raise ValueError(f"the number of nodes in {where} is not known; set {where}.num_nodes")

    edges = {}
    for edge_type, storage in edge_storages.items():
        if "adj_t" in storage or "adj" in storage:
            raise TypeError("the loaders read edge_index, not a sparse adj_t or adj; give that")
        given = storage.get("edge_index", torch.empty(2, 0, dtype=torch.int64))
        src, dst = as_pair(given, "edge_index")
        edges[edge_type] = as_tensor(src, "edge_index"), as_tensor(dst, "edge_index")

    return _DataSchema(
        num_nodes={node_type: int(count) for node_type, count in num_nodes.items()},
        edges=edges,
        node_names={kind: _names_in(s, s.is_node_attr) for kind, s in node_storages.items()},
        edge_names={kind: _names_in(s, s.is_edge_attr) for kind, s in edge_storages.items()},
    )


def _names_in(storage: Any, is_wanted: Callable[[str], bool]) -> list[str]:
    return sorted(name for name in storage if name not in _STRUCTURE_NAMES and is_wanted(name))


def _template_of(data: Any, schema: _DataSchema, device: torch.device) -> Any:
    """Return a shallow copy of the data with only its graph-level attributes, on ``device``."""
    template = copy.copy(data)
    node_storages, edge_storages = storages_of(template)
    for storages, names in (node_storages, schema.node_names), (edge_storages, schema.edge_names):
        for kind, storage in storages.items():
            for name in (*names[kind], *_STRUCTURE_NAMES):
                del storage[name]
    for storage in template.stores:
        for name, value in list(storage.items()):
            storage[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    return template


def _own_share(ctx: Context, tensor: torch.Tensor) -> tuple[range, torch.Tensor]:
    """Return the range of a replicated tensor that this rank contributes, and its rows."""
    own = even_share(len(tensor), ctx.rank, ctx.size)
    return own, on_rank_device_or_host(ctx, tensor[own.start : own.stop])


def _build_graph(
    ctx: Context, resources: LoaderResources, edges: EdgePair, num_nodes: int | tuple[int, int]
) -> Graph:
    def build() -> Graph:
        _, src = _own_share(ctx, edges[0])
        _, dst = _own_share(ctx, edges[1])
        return Graph.from_edges(src, dst, num_nodes, replicated=False, ctx=ctx)

    return resources.get_or_build("edges", (num_nodes, digest(*edges)), build)


def _read_attribute(
    ctx: Context, resources: LoaderResources, name: str, value: Any, dim: int
) -> GraphAttribute:
    """Return an attribute whose nodes or edges lie along ``dim``.

    A dense tensor on the rank's device is read where it lies, and one elsewhere is copied into a
    `DistTensor`. Anything else, and whatever needs gradients, is deferred.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = as_tensor(value, name)
    if not isinstance(value, torch.Tensor) or value.requires_grad or value.layout != torch.strided:
        return GraphAttribute(value, lambda ids: _take(value, dim, ids), is_deferred=True)
    # Ranks must choose alike, and data.to("cuda:0") would leave them differently placed.
    if all(all_gather(value.device == device_of(ctx), ctx)):
        return GraphAttribute(value, lambda ids: value.index_select(dim, ids))
    rows = as_tensor(value, name).movedim(dim, 0)

    def build() -> DistTensor:
        own, own_rows = _own_share(ctx, rows)
        return dist_tensor_from_rows(ctx, len(rows), torch.arange(own.start, own.stop), own_rows)

    tensor = resources.get_or_build(f"values of {name!r}", digest(rows), build)
    if dim % value.dim() == 0:
        return GraphAttribute.from_dist_tensor(tensor)

    def take_along_dim(ids: torch.Tensor) -> Any:
        return tensor.gather(ids, check=False).movedim(0, dim).contiguous()

    return GraphAttribute(tensor, take_along_dim)


def _take(value: Any, dim: int, ids: torch.Tensor) -> Any:
    if isinstance(value, list | tuple):
        return [value[each] for each in ids.tolist()]
    if isinstance(value, np.ndarray):
        return value.take(ids.cpu().numpy(), dim)
    if isinstance(value, torch.Tensor):
        return value.index_select(dim, ids.to(value.device)).to(ids.device)
    return value[ids.to(value.device)].to(ids.device)  # It is a TensorFrame.
