"""Reads a saved graph, and partitions it anew among however many ranks there are."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.checkpoint.save import Notes
from spanmem.graph.construction.chunks import split_into_chunks
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.construction.partition import EdgePartition, TargetRange, even_split_positions
from spanmem.graph.construction.renumber import make_node_map
from spanmem.graph.storage.adjacency import TENSOR_ROLES, Adjacency
from spanmem.graph.storage.contents import GraphContents, HeteroContents, NodeTypeContents
from spanmem.query.dataset import Dataset
from spanmem.store.files.checkpoints.folder import CheckpointReader
from spanmem.store.files.types import HostRows, PathName
from spanmem.store.tensor import DistTensor
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


@contextmanager
def open_checkpoint(
    ctx: Context, kind: str, folder: PathName, *, filesystem: Any, layout: str, location: str
) -> Iterator["GraphReader"]:
    """Open a checkpoint of ``kind`` "graph" or "hetero". All ranks enter together.

    What is read belongs to the caller once the block ends. If the block raises, it is closed.
    """
    options = check_consistent(ctx, lambda: GraphTensorOptions.checked(ctx, layout, location))
    checkpoint = CheckpointReader(ctx, kind, folder, filesystem)
    with ExitStack() as on_error:
        yield GraphReader(checkpoint, options, on_error)
        on_error.pop_all()


class GraphReader:
    """Reads a checkpoint into new tensors and datasets, and enters each into ``owner``.

    All ranks call its methods together.
    """

    def __init__(
        self, checkpoint: CheckpointReader, options: GraphTensorOptions, owner: ExitStack
    ) -> None:
        self._checkpoint = checkpoint
        self._manifest = checkpoint.manifest
        self._options = options
        self._ctx = options.ctx
        self._owner = owner

    def read_graph(self) -> GraphContents:
        notes = self._manifest.notes
        return self._read_rest_of_graph(self._read_adjacency(notes), notes)

    def read_hetero_graph(self) -> HeteroContents:
        """Read every adjacency before any attribute, so that those get the room on the device."""
        edge_notes = {tuple(notes["type"]): notes for notes in self._manifest.notes["edges"]}
        adjacencies = {key: self._read_adjacency(notes) for key, notes in edge_notes.items()}
        edges = {
            key: self._read_rest_of_graph(adjacencies[key], notes)
            for key, notes in edge_notes.items()
        }
        nodes = {
            notes["type"]: NodeTypeContents(
                count=notes["count"],
                attrs=self._read_attributes(notes["node_attrs"]),
                node_map=self._read_node_map(notes["node_map"]),
            )
            for notes in self._manifest.notes["nodes"]
        }
        return HeteroContents(edges=edges, nodes=nodes)

    def _read_adjacency(self, notes: Notes) -> Adjacency:
        columns = notes["topology"]
        partition = self._partition(columns["offsets"], columns["neighbours"])
        tensors = {}
        for role in TENSOR_ROLES:
            if role not in columns:
                continue
            if role == "offsets":
                tensor = partition.new_offsets(self._options)
            else:
                dtype = self._manifest.columns[columns[role]].dtype
                tensor = partition.new_edge_tensor(dtype, self._options)
            tensors[role] = self._fill(tensor, columns[role])
        return Adjacency(
            num_sources=notes["sources"], aligned=True, time_unit=notes.get("time_unit"), **tensors
        )

    def _read_rest_of_graph(self, adjacency: Adjacency, notes: Notes) -> GraphContents:
        return GraphContents(
            adjacency=adjacency,
            is_bipartite=notes["bipartite"],
            node_attrs=self._read_attributes(notes["node_attrs"]),
            edge_attrs=self._read_attributes(notes["edge_attrs"]),
            node_map=self._read_node_map(notes["node_map"]),
        )

    def _read_attributes(self, columns: dict[str, int]) -> dict[str, DistTensor]:
        tensors = {}
        for name, index in columns.items():
            column = self._manifest.columns[index]
            shape = self._manifest.length_of(index), *column.row_shape
            tensors[name] = self._fill(self._options.new_tensor(shape, column.dtype), index)
        return tensors

    def _read_node_map(self, columns: dict[str, int] | None) -> Dataset | None:
        """Read a node map. Each rank takes the blocks that start in its share of the bytes."""
        if not columns:
            return None
        ctx = self._ctx
        batches: list[RecordBatch] = []
        self._owner.callback(batches.clear)

        def read_block(start: int, stop: int) -> pa.Table:
            data = self._read_rows(columns["blocks"], start, stop).data
            return pa.ipc.open_stream(data).read_all()

        def read_own_blocks() -> pa.DataType:
            sizes = self._read_rows(columns["sizes"], 0, self._manifest.length_of(columns["sizes"]))
            starts = [0, *accumulate(sizes.tolist())]
            own_bytes = even_share(starts[-1], ctx.rank, ctx.size)
            first, stop = bisect_left(starts, own_bytes.start), bisect_left(starts, own_bytes.stop)
            for block in range(first, stop):
                with Table.from_arrow(read_block(starts[block], starts[block + 1]), ctx) as table:
                    batches.extend(split_into_chunks(table.record_batches()))
            return read_block(starts[0], starts[1]).schema[0].type

        id_type = on_all_ranks(ctx, read_own_blocks)
        return self._owner.enter_context(make_node_map(ctx, id_type, batches))

    def _partition(self, offsets_column: int, neighbours_column: int) -> EdgePartition:
        """Balance the edges among the ranks. Each rank searches the saved offsets for one split."""
        ctx = self._ctx
        num_edges = self._manifest.length_of(neighbours_column)
        num_targets = self._manifest.length_of(offsets_column) - 1

        def offset(target: int) -> int:
            return int(self._read_rows(offsets_column, target, target + 1)[0])

        def target_at(position: int) -> TargetRange:
            # A caller's own offsets need not span all of its neighbours.
            target = max(bisect_right(range(num_targets), position, key=offset) - 1, 0)
            start, stop = offset(target), offset(min(target + 1, num_targets))
            return TargetRange(target=target, start=start, stop=stop)

        own_split = even_split_positions(num_edges, ctx.size)[ctx.rank : ctx.rank + 1]
        own_targets = on_all_ranks(ctx, lambda: list(map(target_at, own_split)))
        at_splits = [target for theirs in all_gather(own_targets, ctx) for target in theirs]
        return EdgePartition.balanced(num_targets, num_edges, ctx.size, at_splits)

    def _read_rows(self, column: int, start: int, stop: int) -> HostRows:
        with closing(self._checkpoint.read(column, range(start, stop), stop - start)) as batches:
            return next(batches)

    def _fill(self, tensor: DistTensor, column: int) -> DistTensor:
        self._owner.enter_context(tensor)
        on_all_ranks(self._ctx, lambda: self._checkpoint.fill(tensor, column))
        tensor.flush()
        return tensor
