"""Replaces arbitrary node ids by the numbers from 0, in the ids' sorted order.

It works with datasets: a distinct and a sort for each node type, and two joins for each edge type.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import pyarrow as pa

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.construction.dataset_columns import NodeDataset
from spanmem.graph.construction.local_edges import EDGE_ID_COLUMN, TypedEdges
from spanmem.graph.construction.sort import edge_schema, run_plan_into, with_row_numbers
from spanmem.query.dataset import Dataset
from spanmem.query.from_memory import concat
from spanmem.table.record_batch import RecordBatch

_END_COLUMNS = "neighbours", "targets"  # as in `edge_schema`


def renumber_nodes(
    ctx: Context,
    edge_types: Sequence[TypedEdges],
    id_types: Mapping[str, pa.DataType],
    listed: Mapping[str, NodeDataset],
    map_owner: ExitStack,
) -> tuple[dict[str, int], dict[str, Dataset]]:
    """Renumber the edges in place, and return each node type's count and its node map.

    A type's nodes are those ``listed``, or else all that its edges name. The maps are entered into
    ``map_owner``. All ranks call this together.
    """
    with ExitStack() as on_exit:
        # Give the edges their ids first, since the joins will lose their order.
        datasets, edge_counts = [], []
        id_datasets: dict[str, list[Dataset]] = {node_type: [] for node_type in id_types}
        for edges in edge_types:
            edge_count = sum(all_gather(edges.local.rows, ctx))
            source_type, target_type = id_types[edges.source_type], id_types[edges.target_type]
            schema = edge_schema(edges.local, source_type, target_type, edge_count)
            numbered = with_row_numbers(ctx, edges.local.batches, EDGE_ID_COLUMN)
            ds = on_exit.enter_context(Dataset.from_record_batches(ctx, schema, list(numbered)))
            datasets.append(ds)
            edge_counts.append(edge_count)
            for node_type, name in zip(edges.end_types, _END_COLUMNS, strict=True):
                id_datasets[node_type].append(ds.select(name).rename({name: "id"}))

        counts, maps = {}, {}
        for node_type, id_type in id_types.items():
            batches: list[RecordBatch] = []
            on_exit.callback(batches.clear)
            if node_type in listed:
                listed[node_type].read_into(batches, id_type)
                ids = Dataset.from_record_batches(ctx, pa.schema([("id", id_type)]), batches)
                id_datasets[node_type] = [on_exit.enter_context(ids)]
                batches.clear()
            sorted_ids = concat(id_datasets[node_type]).distinct().sort("id")
            run_plan_into(ctx, sorted_ids.plan_to_run(), batches)
            counts[node_type] = sum(all_gather(sum(batch.rows for batch in batches), ctx))
            maps[node_type] = map_owner.enter_context(make_node_map(ctx, id_type, batches))

        for edges, ds, edge_count in zip(edge_types, datasets, edge_counts, strict=True):
            _replace_ids(edges, ds, edge_count, maps)
            ds.close()
    return counts, maps


def make_node_map(ctx: Context, id_type: pa.DataType, batches: list[RecordBatch]) -> Dataset:
    """Return a `Graph.node_map`, given this rank's part of the sorted ids.

    This empties the list. All ranks call it together.
    """
    schema = pa.schema([("id", id_type), ("index", pa.int64())])
    numbered = with_row_numbers(ctx, batches, column=1, type=pa.int64())
    return Dataset.from_record_batches(ctx, schema, list(numbered))


def _replace_ids(
    edges: TypedEdges, ds: Dataset, edge_count: int, maps: Mapping[str, Dataset]
) -> None:
    """Refill ``edges`` with the rows of ``ds``, with each id replaced by its node's index."""
    ctx = ds.ctx
    local = edges.local
    lookups = {
        name: maps[node_type].rename({"id": name})
        for node_type, name in zip(edges.end_types, _END_COLUMNS, strict=True)
    }
    joined = ds
    for name, lookup in lookups.items():
        joined = joined.join(lookup, on=name).drop(name).rename({"index": name})
    run_plan_into(ctx, joined.select(ds.schema.names).plan_to_run(), local.batches)
    local.renumbered = True
    if sum(all_gather(local.rows, ctx)) == edge_count:
        return

    # The joins have dropped an edge, so find the smallest id that is not a listed node.
    for (name, lookup), label in zip(lookups.items(), local.labels[:2], strict=True):
        unknown = ds.select(name).join(lookup, on=name, how="anti").sort(name).head(1).collect()
        if unknown:
            raise ValueError(
                f"{label} has {unknown[name][0].as_py()!r:.80}, which is not among the nodes; "
                "add it to them, or drop such edges with a semi join"
            )
