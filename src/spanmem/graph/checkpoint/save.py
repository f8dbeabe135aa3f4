"""Writes a graph as one checkpoint. docs/formats.md describes it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.storage.attributes import check_tensor
from spanmem.query.dataset import Dataset
from spanmem.query.physical.scan import MemoryScan
from spanmem.store.files.batching import for_each_local_batch
from spanmem.store.files.checkpoints import folder as checkpoint
from spanmem.store.files.checkpoints.folder import AppendRows, ColumnOpener
from spanmem.store.files.checkpoints.manifest import CheckpointColumn, CheckpointSchema
from spanmem.store.files.types import HostRows, PathName
from spanmem.store.kernels.dtypes import INT64
from spanmem.store.tensor import DistTensor
from spanmem.table.table import Table

if TYPE_CHECKING:
    from spanmem.graph.graph import Graph
    from spanmem.graph.hetero import HeteroGraph

ROLES = "offsets", "neighbours", "edge_ids", "weights", "times"
Notes = dict[str, Any]
_Fill = Callable[[AppendRows], None]


class _GraphColumns:
    """The columns to write. Each method adds some, and gives the notes that name their places."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.columns: list[CheckpointColumn] = []
        self.fills: list[_Fill] = []
        self.tensors: list[DistTensor] = []
        self.summary: list[str] = []

    def of_graph(self, graph: "Graph", prefix: str = "") -> Notes:
        graph.check_open()
        found = {role: getattr(graph.adjacency, role) for role in ROLES}
        unit = graph.adjacency.time_unit
        return {
            "sources": graph.num_sources,
            "bipartite": graph.is_bipartite,
            **({"time_unit": unit} if unit else {}),
            "topology": self._add_tensors(prefix, found),
            "node_attrs": self._add_tensors(f"{prefix}node_attrs/", graph.node_attrs),
            "edge_attrs": self._add_tensors(f"{prefix}edge_attrs/", graph.edge_attrs),
            "node_map": self._add_map(f"{prefix}node_map/", graph.node_map),
        }

    def of_hetero(self, whole: "HeteroGraph") -> Notes:
        whole.check_open()
        edges = [
            {"type": list(type), **self.of_graph(whole[type], f"{'/'.join(type)}/")}
            for type in whole.edge_types
        ]
        nodes = [
            {
                "type": type,
                "count": count,
                "node_attrs": self._add_tensors(f"{type}/node_attrs/", whole.node_attrs[type]),
                "node_map": self._add_map(f"{type}/node_map/", (whole.node_map or {}).get(type)),
            }
            for type, count in whole.num_nodes.items()
        ]
        return {"edges": edges, "nodes": nodes}

    def _add(self, column: CheckpointColumn, fill: _Fill) -> int:
        self.columns.append(column)
        self.fills.append(fill)
        return len(self.columns) - 1

    def _add_tensors(self, prefix: str, named: Mapping[str, DistTensor | None]) -> dict[str, int]:
        places = {}
        for name, tensor in named.items():
            if tensor is not None:
                self.tensors.append(check_tensor(self._ctx, tensor, name))
                column = CheckpointColumn(prefix + name, tensor.numpy_dtype, tensor.shape[1:])
                places[name] = self._add(column, partial(for_each_local_batch, tensor))
                self.summary.append(f"{column.name} {tensor.shape} {column.dtype}")
        return places

    def _add_map(self, prefix: str, ds: Dataset | None) -> dict[str, int] | None:
        if ds is None:
            return None
        sizes = list[int]()

        def write_blocks(append: AppendRows) -> None:
            for block in _blocks(ds):
                append(block)
                sizes.append(len(block))

        def write_sizes(append: AppendRows) -> None:
            append(np.array(sizes, INT64))

        self.summary.append(f"{prefix}id {ds.schema[0].type}")
        return {
            "blocks": self._add(
                CheckpointColumn(f"{prefix}blocks", np.dtype(np.uint8), ()), write_blocks
            ),
            "sizes": self._add(CheckpointColumn(f"{prefix}sizes", INT64, ()), write_sizes),
        }


def _blocks(node_map: Dataset) -> Iterator[HostRows]:
    """This rank's ids as small Arrow streams. The first has no rows, and is there for its type."""

    def stream(*records: pa.RecordBatch) -> HostRows:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), schema) as writer:
            for record in records:
                writer.write_batch(record)
        return np.frombuffer(sink.getvalue(), np.uint8)

    schema, rows = pa.schema([node_map.schema[0]]), node_map.plan
    assert isinstance(rows, MemoryScan)
    yield stream()
    for _, frame in rows.open_chunks():
        ids = frame.select([0])
        yield stream(*Table._of(ids.runtime, schema, ids.layout, [ids.batch])._records())


def save_graph(graph: "Graph", folder: PathName, overwrite: bool, filesystem: Any) -> None:
    _save(graph.ctx, "graph", lambda made: made.of_graph(graph), folder, overwrite, filesystem)


def save_hetero(whole: "HeteroGraph", folder: PathName, overwrite: bool, filesystem: Any) -> None:
    _save(whole.ctx, "hetero", lambda made: made.of_hetero(whole), folder, overwrite, filesystem)


def _save(
    ctx: Context,
    kind: str,
    list_all: Callable[[_GraphColumns], Notes],
    folder: PathName,
    overwrite: bool,
    filesystem: Any,
) -> None:
    def fill(open_column: ColumnOpener) -> None:
        for column, fill_column in enumerate(catalogue.fills):
            with open_column(column) as append:
                fill_column(append)

    catalogue = _GraphColumns(ctx)
    notes = check_consistent(
        ctx, lambda: list_all(catalogue), lambda _: ", ".join(catalogue.summary)
    )
    for tensor in catalogue.tensors:
        tensor.flush()
    outline = CheckpointSchema(kind, catalogue.columns, notes)
    checkpoint.write(ctx, outline, fill, folder, overwrite, filesystem)
