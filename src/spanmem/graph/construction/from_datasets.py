"""Reads this rank's edges from datasets, for ``from_dataset`` and ``from_datasets``."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.construction.dataset_columns import (
    EdgeColumnNames,
    EdgeDataset,
    GraphInputColumn,
    NodeDataset,
)
from spanmem.graph.construction.local_edges import TypedEdges
from spanmem.graph.construction.renumber import renumber_nodes
from spanmem.graph.storage.validation import check_ranks
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.table import types

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class EdgeInput:
    """A caller's dataset of the edges between two types of node, before any check."""

    source_type: str
    target_type: str
    ds: Any
    names: EdgeColumnNames
    label: str
    """What errors call the dataset."""


@dataclass(frozen=True)
class LoadedEdges(Generic[_Key]):
    """This rank's edges by edge type, and, if their nodes were renumbered, those by node type."""

    edges: dict[_Key, TypedEdges]
    node_counts: dict[str, int]
    node_maps: dict[str, Dataset]


@dataclass(frozen=True)
class _CheckedEdgeInputs:
    edges: list[EdgeDataset]
    nodes: dict[str, NodeDataset]
    id_types: dict[str, pa.DataType]
    """The type in which each node type's ids are compared. It is empty without renumbering."""

    def __str__(self) -> str:
        """Describe what the ranks must agree on."""
        parts = [str(edges) for edges in self.edges]
        parts += [f"nodes in {nodes.ids.label}" for nodes in self.nodes.values()]
        if self.id_types:
            parts.append(f"renumbered as {', '.join(map(str, self.id_types.values()))}")
        return "; ".join(parts)


@contextmanager
def read_edge_datasets(
    ctx: Context, inputs: Mapping[_Key, EdgeInput], renumber: bool, nodes: Mapping[str, Any]
) -> Iterator[LoadedEdges[_Key]]:
    """Read each edge type's dataset, and perhaps renumber the nodes. All ranks enter together.

    ``inputs`` is by edge type, which for a `Graph` is None. The edges are freed when the block
    ends. The node maps then belong to the caller, unless the block raises.
    """
    checked = check_consistent(ctx, lambda: _check_inputs(ctx, inputs, renumber, nodes), str)
    with ExitStack() as on_exit, ExitStack() as on_error:
        edges = {}
        for (key, given), dataset in zip(inputs.items(), checked.edges, strict=True):
            id_types = None
            if renumber:
                id_types = checked.id_types[given.source_type], checked.id_types[given.target_type]
            local = dataset.read(id_types)
            on_exit.callback(local.close)
            edges[key] = TypedEdges(given.source_type, local, given.target_type)
        counts: dict[str, int] = {}
        maps: dict[str, Dataset] = {}
        if renumber:
            counts, maps = renumber_nodes(
                ctx, list(edges.values()), checked.id_types, checked.nodes, on_error
            )
        yield LoadedEdges(edges=edges, node_counts=counts, node_maps=maps)
        on_error.pop_all()


def _check_inputs(
    ctx: Context, inputs: Mapping[Any, EdgeInput], renumber: bool, nodes: Mapping[str, Any]
) -> _CheckedEdgeInputs:
    if not isinstance(renumber, bool):
        raise TypeError(f"renumber must be True or False, not {renumber!r:.80}")
    if nodes and not renumber:
        raise ValueError("nodes is for renumber=True; without that, give num_nodes")

    id_columns: list[tuple[str, GraphInputColumn]] = []
    edge_datasets = []
    for given in inputs.values():
        check_ranks(ctx, check_dataset(given.ds, given.label).ctx, given.label)
        dataset = EdgeDataset.check(given.ds, given.names, renumber, given.label)
        edge_datasets.append(dataset)
        id_columns += zip((given.source_type, given.target_type), dataset.ends, strict=True)

    node_datasets = {}
    for node_type, ds in nodes.items():
        label = "the nodes" if None in inputs else f"the nodes of type {node_type!r}"
        check_ranks(ctx, check_dataset(ds, label).ctx, label)
        name = ds.schema.names[0] if len(ds.schema) == 1 else "id"
        ids = GraphInputColumn.find_ids(ds, name, label, renumber=True)
        node_datasets[node_type] = NodeDataset(ds, ids)
        id_columns.append((node_type, ids))

    id_types = _common_id_types(id_columns) if renumber else {}
    return _CheckedEdgeInputs(edges=edge_datasets, nodes=node_datasets, id_types=id_types)


def _common_id_types(columns: list[tuple[str, GraphInputColumn]]) -> dict[str, pa.DataType]:
    """Return, for each node type, a type that holds the ids of all its columns."""
    id_types: dict[str, pa.DataType] = {}
    for node_type, column in columns:
        known = id_types.get(node_type, column.type)
        common = types.common(known, column.type)
        if common is None:
            raise TypeError(
                f"{column.label} is {column.type}, but other ids of those nodes are {known}; cast "
                "one of them"
            )
        id_types[node_type] = common
    return id_types
