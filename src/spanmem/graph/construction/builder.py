"""Turns the ranks' edges into the tensors of one graph, or of several on the same nodes."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.errors import DiskFull, OutOfMemory
from spanmem.graph.construction.chunks import (
    arrays_in_budget,
    chunk_rows,
    column_as_array,
    namespace_of,
    write_local_rows,
)
from spanmem.graph.construction.local_edges import TARGET_COLUMN, TypedEdges
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.construction.partition import EdgePartition
from spanmem.graph.construction.sort import sort_by_target
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.contents import GraphContents
from spanmem.query.physical.batches import drain
from spanmem.store.kernels.dtypes import INT64
from spanmem.store.tensor import DistTensor
from spanmem.table.record_batch import RecordBatch

_Key = TypeVar("_Key", bound=Hashable)


def count_nodes(
    ctx: Context, edge_types: Iterable[TypedEdges], given: Mapping[str, int]
) -> dict[str, int]:
    """Return each node type's ``given`` count, or else one more than its largest id on any rank.

    All ranks call this together.
    """
    counts: dict[str, int] = {}
    for edges in edge_types:
        bounds_by_rank = all_gather(edges.local.id_bounds, ctx)
        for side, node_type in enumerate(edges.end_types):
            bound = max(bounds[side] for bounds in bounds_by_rank)
            if node_type in given and bound > given[node_type]:
                raise IndexError(
                    f"{edges.local.labels[side]} has node {bound - 1:,}, but there are only "
                    f"{given[node_type]:,}; give a larger num_nodes, or leave it out"
                )
            counts[node_type] = max(counts.get(node_type, 0), bound)
    return counts | dict(given)


def build_graphs(
    edge_types: Mapping[_Key, TypedEdges],
    node_counts: Mapping[str, int],
    options: GraphTensorOptions,
) -> dict[_Key, GraphContents]:
    """Consume the edges, and return each type's tensors, which the caller then owns.

    All ranks call this together. Every sort ends before the first tensor is made, since tensors
    never spill. Attributes come last, so that they do not take the topology's room on the device.
    """
    sorted_edges = {}
    for key, edges in edge_types.items():
        num_sources, num_targets = node_counts[edges.source_type], node_counts[edges.target_type]
        sorted_edges[key] = sort_by_target(options.ctx, edges.local, num_sources, num_targets)

    with ExitStack() as on_error:
        adjacencies = {}
        for key, edges in edge_types.items():
            schema, partition = sorted_edges[key]
            tensors = _new_tensors(schema, partition, options, on_error)
            _fill_tensors(options.ctx, tensors, edges.local.batches, schema, partition)
            adjacencies[key] = Adjacency(
                num_sources=node_counts[edges.source_type],
                aligned=True,
                time_unit=edges.local.time_unit,
                **tensors,
            )
        graphs = {}
        for key, edges in edge_types.items():
            makers = edges.local.attribute_makers
            graphs[key] = GraphContents(
                adjacency=adjacencies[key],
                is_bipartite=edges.source_type != edges.target_type,
                edge_attrs={name: on_error.enter_context(makers[name](options)) for name in makers},
            )
        on_error.pop_all()
    return graphs


def _new_tensors(
    schema: pa.Schema, partition: EdgePartition, options: GraphTensorOptions, owner: ExitStack
) -> dict[str, DistTensor]:
    """Make the offsets, and a tensor for each column but the targets, by role."""
    try:
        tensors = {"offsets": owner.enter_context(partition.new_offsets(options))}
    except (OutOfMemory, DiskFull) as error:
        num_targets = partition.offset_bounds[-1] - 1
        error.add_note(f"The graph has {num_targets:,} nodes. Renumber ids that are sparse.")
        raise
    for index, field in enumerate(schema):
        if index != TARGET_COLUMN:
            dtype = np.dtype(field.type.to_pandas_dtype())
            tensors[field.name] = owner.enter_context(partition.new_edge_tensor(dtype, options))
    return tensors


def _fill_tensors(
    ctx: Context,
    tensors: Mapping[str, DistTensor],
    batches: list[RecordBatch],
    schema: pa.Schema,
    partition: EdgePartition,
) -> None:
    """Consume this rank's sorted edges, and write its shard of each tensor."""
    runtime = ctx.runtime
    offsets = tensors["offsets"]
    dtypes = [np.dtype(type.to_pandas_dtype()) for type in schema.types]

    def fill() -> None:
        step = chunk_rows(runtime)
        next_target = offsets.local_range.start
        position = partition.edge_bounds[ctx.rank]
        for batch in drain(batches):
            for index, role in enumerate(schema.names):
                if index != TARGET_COLUMN:
                    values = column_as_array(runtime, batch.column(index), dtypes[index])
                    write_local_rows(tensors[role], position, values)
                    del values  # which pins the batch's buffer

            # Write the offsets of every target up to the batch's last, with edges or without.
            targets = column_as_array(runtime, batch.column(TARGET_COLUMN), dtypes[TARGET_COLUMN])
            xp = namespace_of(targets, runtime)
            end_target = int(targets[-1]) + 1
            for start, stop in split_rows(range(next_target, end_target), step):
                rows = xp.searchsorted(targets, xp.arange(start, stop, dtype=targets.dtype))
                write_local_rows(offsets, start, rows.astype(INT64, copy=False) + position)
            next_target = end_target
            position += batch.rows

        for start, stop in split_rows(range(next_target, offsets.local_range.stop), step):
            write_local_rows(offsets, start, np.full(stop - start, position, INT64))

    with arrays_in_budget(ctx):
        on_all_ranks(ctx, fill)
    for tensor in tensors.values():
        tensor.flush()
