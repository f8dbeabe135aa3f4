"""Writes a graph as one checkpoint: a column for each tensor, and notes that say which is which."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.storage.contents import GraphContents, HeteroContents
from spanmem.graph.storage.validation import check_tensor
from spanmem.query.dataset import Dataset, rows_held_by
from spanmem.store.files.batching import for_each_local_batch
from spanmem.store.files.checkpoints import folder as checkpoint_folder
from spanmem.store.files.checkpoints.folder import AppendRows, ColumnOpener
from spanmem.store.files.checkpoints.manifest import CheckpointColumn, CheckpointSchema
from spanmem.store.files.types import HostRows, PathName
from spanmem.store.kernels.dtypes import INT64
from spanmem.store.tensor import DistTensor
from spanmem.table.table import Table

Notes = dict[str, Any]
"""The part of a checkpoint's manifest that describes a graph. Its keys are a stored format."""

_ColumnWriter = Callable[[AppendRows], None]


def save_graph(
    ctx: Context,
    contents: GraphContents | HeteroContents,
    folder: PathName,
    *,
    overwrite: bool,
    filesystem: Any,
    check_open: Callable[[], None],
) -> None:
    """Write a checkpoint, whole or not at all. All ranks call this together.

    If ``check_open`` raises on any rank, all ranks raise before anything is written.
    """
    columns = _GraphColumns(ctx)

    def add_columns() -> Notes:
        check_open()
        if isinstance(contents, HeteroContents):
            return columns.add_hetero_graph(contents)
        return columns.add_graph(contents)

    def write_columns(open_column: ColumnOpener) -> None:
        for index, write in enumerate(columns.writers):
            with open_column(index) as append:
                write(append)

    notes = check_consistent(ctx, add_columns, lambda _: ", ".join(columns.descriptions))
    for tensor in columns.tensors:
        tensor.flush()
    kind = "hetero" if isinstance(contents, HeteroContents) else "graph"
    schema = CheckpointSchema(kind, columns.columns, notes)
    checkpoint_folder.write(ctx, schema, write_columns, folder, overwrite, filesystem)


class _GraphColumns:
    """The columns to write. Each method adds some, and returns notes that have their indices."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.columns: list[CheckpointColumn] = []
        self.writers: list[_ColumnWriter] = []
        """For each column, the function that appends this rank's rows."""
        self.tensors: list[DistTensor] = []
        self.descriptions: list[str] = []
        """What the ranks must agree on."""

    def add_graph(self, graph: GraphContents, prefix: str = "") -> Notes:
        adjacency = graph.adjacency
        notes: Notes = {"sources": adjacency.num_sources, "bipartite": graph.is_bipartite}
        if adjacency.time_unit:
            notes["time_unit"] = adjacency.time_unit
        notes["topology"] = self._add_tensors(prefix, adjacency.tensors_by_role)
        notes["node_attrs"] = self._add_tensors(f"{prefix}node_attrs/", graph.node_attrs)
        notes["edge_attrs"] = self._add_tensors(f"{prefix}edge_attrs/", graph.edge_attrs)
        notes["node_map"] = self._add_node_map(f"{prefix}node_map/", graph.node_map)
        return notes

    def add_hetero_graph(self, hetero: HeteroContents) -> Notes:
        edge_notes = [
            {"type": list(edge_type), **self.add_graph(graph, f"{'/'.join(edge_type)}/")}
            for edge_type, graph in hetero.edges.items()
        ]
        node_notes = [
            {
                "type": node_type,
                "count": nodes.count,
                "node_attrs": self._add_tensors(f"{node_type}/node_attrs/", nodes.attrs),
                "node_map": self._add_node_map(f"{node_type}/node_map/", nodes.node_map),
            }
            for node_type, nodes in hetero.nodes.items()
        ]
        return {"edges": edge_notes, "nodes": node_notes}

    def _add_column(self, column: CheckpointColumn, writer: _ColumnWriter) -> int:
        self.columns.append(column)
        self.writers.append(writer)
        return len(self.columns) - 1

    def _add_tensors(self, prefix: str, tensors: Mapping[str, DistTensor]) -> dict[str, int]:
        indices = {}
        for name, tensor in tensors.items():
            self.tensors.append(check_tensor(self._ctx, tensor, name))
            column = CheckpointColumn(prefix + name, tensor.numpy_dtype, tensor.shape[1:])
            indices[name] = self._add_column(column, partial(for_each_local_batch, tensor))
            self.descriptions.append(f"{column.name} {tensor.shape} {column.dtype}")
        return indices

    def _add_node_map(self, prefix: str, node_map: Dataset | None) -> dict[str, int] | None:
        """Add the ids as a column of bytes, in blocks, and a column with each block's size."""
        if node_map is None:
            return None
        block_sizes: list[int] = []

        def write_blocks(append: AppendRows) -> None:
            for block in _id_blocks(node_map):
                append(block)
                block_sizes.append(len(block))

        def write_sizes(append: AppendRows) -> None:
            append(np.array(block_sizes, INT64))

        self.descriptions.append(f"{prefix}id {node_map.schema[0].type}")
        blocks = CheckpointColumn(f"{prefix}blocks", np.dtype(np.uint8), ())
        sizes = CheckpointColumn(f"{prefix}sizes", INT64, ())
        return {
            "blocks": self._add_column(blocks, write_blocks),
            "sizes": self._add_column(sizes, write_sizes),
        }


def _id_blocks(node_map: Dataset) -> Iterator[HostRows]:
    """Yield this rank's ids as small Arrow IPC streams. The first has only their type."""
    schema = pa.schema([node_map.schema[0]])
    scan = rows_held_by(node_map.plan)
    assert scan is not None
    yield _ipc_stream(schema, [])
    for _, batch in scan.open_batches():
        ids = Table.from_record_batches(batch.runtime, schema, [batch.select([0])])
        yield _ipc_stream(schema, list(ids.arrow_batches()))


def _ipc_stream(schema: pa.Schema, batches: list[pa.RecordBatch]) -> HostRows:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)
