"""The contents of a Data or a HeteroData, of which every rank has the whole."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.dist_tensors import reachable, written
from spanmem.pyg._conversion.edge_layouts import Pair, as_pair
from spanmem.pyg._conversion.tensors import as_tensor, digest, edits
from spanmem.pyg._data.graph_data import (
    Attributes,
    ByIdentity,
    GraphAttribute,
    GraphData,
    GraphType,
    ends_of,
    num_nodes_for,
)
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of

_STRUCTURE = ("edge_index", "num_nodes", "num_edges")
_Names = dict[GraphType, list[str]]


@dataclass(frozen=True)
class _DataSchema:
    """Counts of nodes, edges, and the names of the attributes of each."""

    counts: dict[GraphType, int]
    pairs: dict[GraphType, Pair]
    node_names: _Names
    edge_names: _Names

    def __str__(self) -> str:
        """What the ranks must agree on."""
        return (
            f"data of {self.counts} nodes with attributes {self.node_names}, and edges with "
            f"{self.edge_names}"
        )


def stores_of(data: Any) -> tuple[dict[GraphType, Any], dict[GraphType, Any]]:
    """PyG's storages of nodes and of edges, by type."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    both = {None: data.stores[0]}
    return both, both


def contents_of(
    ctx: Context, data: Any, holdings: LoaderResources, steering: Collection[Any]
) -> GraphData:
    """All ranks call this together. The sampler copies the attributes named in ``steering``."""
    nodes, edges = stores_of(data)
    survey = check_consistent(ctx, lambda: _survey(data), str)
    counts, listed = survey.counts, (survey.node_names, survey.edge_names)
    graphs = {
        kind: _graph(ctx, holdings, kind, pair, [counts[end] for end in ends_of(kind)])
        for kind, pair in survey.pairs.items()
    }
    template, live = copy.copy(data), set()
    found: tuple[Attributes, Attributes] = {}, {}
    sides = zip((nodes, edges), stores_of(template), listed, found, strict=True)
    for stores, bare, names, attributes in sides:
        for kind, store in stores.items():
            attributes[kind] = {}
            for name in names[kind]:
                dim = data.__cat_dim__(name, store[name], store)
                attribute = _attribute(ctx, holdings, name, store[name], dim)
                attributes[kind][name] = attribute
                if name not in steering and not isinstance(attribute.values, DistTensor):
                    live.add((id(store), name))
            for name in (*names[kind], *_STRUCTURE):
                del bare[kind][name]
    for store in template.stores:
        for name, value in list(store.items()):
            store[name] = value.to(device_of(ctx)) if isinstance(value, torch.Tensor) else value

    def state() -> object:
        return [
            (name, ByIdentity(value), (id(store), name) in live or edits(value))
            for store in data.stores
            for name, value in store.items()
        ]

    return GraphData(graphs, counts, *found, template, state)


def _survey(data: Any) -> _DataSchema:
    nodes, edges = stores_of(data)
    counts = {kind: store.num_nodes for kind, store in nodes.items()}
    for kind in (*counts, *(end for each in edges for end in ends_of(each))):
        if counts.get(kind) is None:
            where = "data" if kind is None else f"data[{kind!r}]"
            raise ValueError(f"the number of nodes in {where} is not known; set {where}.num_nodes")
    pairs = {}
    for kind, store in edges.items():
        if "adj_t" in store or "adj" in store:
            raise TypeError("the loaders read edge_index, not a sparse adj_t or adj; give that")
        given = store.get("edge_index", torch.empty(2, 0, dtype=torch.int64))
        src, dst = (as_tensor(end, "edge_index") for end in as_pair(given, "edge_index"))
        pairs[kind] = src, dst
    node_names = {
        kind: sorted(n for n in store if n not in _STRUCTURE and store.is_node_attr(n))
        for kind, store in nodes.items()
    }
    edge_names = {
        kind: sorted(n for n in store if n not in _STRUCTURE and store.is_edge_attr(n))
        for kind, store in edges.items()
    }
    return _DataSchema({kind: int(n) for kind, n in counts.items()}, pairs, node_names, edge_names)


def _own(ctx: Context, tensor: torch.Tensor) -> tuple[range, torch.Tensor]:
    own = even_share(len(tensor), ctx.rank, ctx.size)
    return own, reachable(ctx, tensor[own.start : own.stop])


def _graph(
    ctx: Context, holdings: LoaderResources, kind: GraphType, pair: Pair, size: list[int]
) -> Graph:
    def build() -> Graph:
        src, dst = (_own(ctx, end)[1] for end in pair)
        return Graph.from_edges(src, dst, num_nodes, replicated=False, ctx=ctx)

    num_nodes = num_nodes_for(kind, size)
    return holdings.share("edges", (num_nodes, digest(*pair)), build)


def _attribute(
    ctx: Context, holdings: LoaderResources, name: str, value: Any, dim: int
) -> GraphAttribute:
    """A tensor on the rank's device is read where it lies. Any other is shared out."""
    device = device_of(ctx)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = as_tensor(value, name)
    if not isinstance(value, torch.Tensor) or value.requires_grad or value.layout != torch.strided:
        return GraphAttribute(value, lambda ids: _take(value, dim, ids), late=True)
    # Ranks must choose alike, and data.to("cuda:0") would leave them differently placed.
    if all(all_gather(value.device == device, ctx)):
        return GraphAttribute(value, lambda ids: value.index_select(dim, ids))
    rows = as_tensor(value, name).movedim(dim, 0)

    def build() -> DistTensor:
        own, part = _own(ctx, rows)
        return written(ctx, len(rows), torch.arange(own.start, own.stop), part)

    tensor = holdings.share(f"values of {name!r}", digest(rows), build)
    if dim % value.dim() == 0:
        return GraphAttribute.of(tensor)
    return GraphAttribute(
        tensor, lambda ids: tensor.gather(ids, False).movedim(0, dim).contiguous()
    )


def _take(value: Any, dim: int, ids: torch.Tensor) -> Any:
    if isinstance(value, list | tuple):
        return [value[each] for each in ids.tolist()]
    if isinstance(value, np.ndarray):
        return value.take(ids.cpu().numpy(), dim)
    if isinstance(value, torch.Tensor):
        return value.index_select(dim, ids.to(value.device)).to(ids.device)
    return value[ids.to(value.device)].to(ids.device)  # a TensorFrame
