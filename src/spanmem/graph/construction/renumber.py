"""Datasets of edges as shares, with arbitrary ids numbered in sorted order if need be."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.construction.builder import TypedEdges
from spanmem.graph.construction.from_datasets import (
    EdgeColumnNames,
    EdgeDataset,
    GraphInputColumn,
    read_nodes,
)
from spanmem.graph.construction.sort import numbered, run_into, schema_of
from spanmem.graph.storage.attributes import check_ranks
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.query.from_memory import concat
from spanmem.table import types
from spanmem.table.record_batch import RecordBatch

_Key = TypeVar("_Key", bound=Hashable)
_ENDS = "neighbours", "targets"


@dataclass(frozen=True)
class EdgeInput:
    """Edges between two types of node. ``where`` names the dataset in errors."""

    sources: str
    targets: str
    ds: Any
    names: EdgeColumnNames
    where: str


@dataclass(frozen=True)
class LoadedEdges(Generic[_Key]):
    """``counts`` and ``maps`` are by node type, and only there if the nodes were renumbered."""

    relations: dict[_Key, TypedEdges] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    maps: dict[str, Dataset] = field(default_factory=dict)


@dataclass(frozen=True)
class _CheckedEdgeInputs:
    edges: list[EdgeDataset]
    nodes: dict[str, tuple[Dataset, GraphInputColumn]]
    id_types: dict[str, pa.DataType]

    def __str__(self) -> str:
        nodes = [f"nodes in {field.label}" for _, field in self.nodes.values()]
        renumbered = f"renumbered as {', '.join(map(str, self.id_types.values()))}"
        return "; ".join([*map(str, self.edges), *nodes, *[renumbered] * bool(self.id_types)])


@contextmanager
def shared(
    ctx: Context, inputs: Mapping[_Key, EdgeInput], renumber: bool, nodes: Mapping[str, Any]
) -> Iterator[LoadedEdges[_Key]]:
    """All ranks enter together. The shares end with the block, and the maps if it raises."""
    found, result = (
        check_consistent(ctx, lambda: _check(ctx, inputs, renumber, nodes), str),
        LoadedEdges[_Key](),
    )
    with ExitStack() as exits, ExitStack() as on_error:
        for (key, each), edges in zip(inputs.items(), found.edges, strict=True):
            ends = each.sources, each.targets
            share = edges.share([found.id_types[type] for type in ends] if renumber else None)
            exits.callback(share.close)
            result.relations[key] = TypedEdges(each.sources, share, each.targets)
        if renumber:
            _renumber(ctx, found, result, on_error)
        yield result
        on_error.pop_all()


def node_map(ctx: Context, type: pa.DataType, frames: list[RecordBatch]) -> Dataset:
    """All ranks call this together, with their runs of the sorted ids, which it takes."""
    schema = pa.schema([("id", type), ("index", pa.int64())])
    return Dataset.from_record_batches(ctx, schema, list(numbered(ctx, frames, 1, pa.int64())))


def _check(
    ctx: Context, inputs: Mapping[Any, EdgeInput], renumber: bool, nodes: Mapping[str, Any]
) -> _CheckedEdgeInputs:
    if not isinstance(renumber, bool):
        raise TypeError(f"renumber must be True or False, not {renumber!r:.80}")
    if nodes and not renumber:
        raise ValueError("nodes is for renumber=True; without that, give num_nodes")
    found, fields = _CheckedEdgeInputs([], {}, {}), list[tuple[str, GraphInputColumn]]()
    for each in inputs.values():
        check_ranks(ctx, check_dataset(each.ds, each.where).ctx, each.where)
        found.edges.append(EdgeDataset.of(each.ds, each.names, renumber, each.where))
        fields += zip((each.sources, each.targets), found.edges[-1].ends, strict=True)
    for type, ds in nodes.items():
        where = "the nodes" if None in inputs else f"the nodes of type {type!r}"
        check_ranks(ctx, check_dataset(ds, where).ctx, where)
        name = ds.schema.names[0] if len(ds.schema) == 1 else "id"
        found.nodes[type] = ds, GraphInputColumn.of(ds, name, where).as_ids(True)
        fields.append((type, found.nodes[type][1]))
    for type, column in fields if renumber else ():
        known = found.id_types.get(type, column.type)
        if (both := types.common(known, column.type)) is None:
            raise TypeError(
                f"{column.label} is {column.type}, but other ids of those nodes are {known}; cast "
                "one of them"
            )
        found.id_types[type] = both
    return found


def _renumber(
    ctx: Context, found: _CheckedEdgeInputs, result: LoadedEdges[Any], on_error: ExitStack
) -> None:
    with ExitStack() as exits:
        edges, totals = {}, {}
        ids = {type: list[Dataset]() for type in found.id_types}
        for key, (sources, share, targets) in result.relations.items():
            totals[key] = sum(all_gather(share.rows, ctx))
            schema = schema_of(share, found.id_types[sources], found.id_types[targets], totals[key])
            ds = Dataset.from_record_batches(ctx, schema, list(numbered(ctx, share.frames, 2)))
            edges[key] = exits.enter_context(ds)
            for type, name in zip((sources, targets), _ENDS, strict=True):
                ids[type].append(ds.select(name).rename({name: "id"}))
        for type, id_type in found.id_types.items():
            frames = list[RecordBatch]()
            exits.callback(frames.clear)
            if type in found.nodes:
                read_nodes(*found.nodes[type], id_type, frames)
                ids[type] = [
                    exits.enter_context(
                        Dataset.from_record_batches(ctx, pa.schema([("id", id_type)]), frames)
                    )
                ]
                frames.clear()
            run_into(ctx, concat(ids[type]).distinct().sort("id").plan, frames)
            result.counts[type] = sum(all_gather(sum(frame.rows for frame in frames), ctx))
            result.maps[type] = on_error.enter_context(node_map(ctx, id_type, frames))
        for key, relation in result.relations.items():
            _replace_ids(edges[key], totals[key], relation, result.maps)
            edges[key].close()


def _replace_ids(ds: Dataset, total: int, relation: TypedEdges, maps: dict[str, Dataset]) -> None:
    sources, share, targets = relation
    ctx, joined = ds.ctx, ds
    sides = [
        maps[type].rename({"id": name})
        for type, name in zip((sources, targets), _ENDS, strict=True)
    ]
    for name, side in zip(_ENDS, sides, strict=True):
        joined = joined.join(side, on=name).drop(name).rename({"index": name})
    run_into(ctx, joined.select(ds.schema.names).plan, share.frames)
    share.renumbered = True
    if sum(all_gather(share.rows, ctx)) == total:
        return
    for name, side, label in zip(_ENDS, sides, share.names, strict=False):
        strangers = ds.select(name).join(side, on=name, how="anti").sort(name).head(1).collect()
        if strangers:
            raise ValueError(
                f"{label} has {strangers[name][0].as_py()!r:.80}, which is not among the nodes; "
                "add it to them, or drop such edges with a semi join"
            )
