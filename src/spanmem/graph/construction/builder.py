"""From the ranks' shares of edges to the tensors of one graph, or of several on the same nodes."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.errors import DiskFull, OutOfMemory
from spanmem.graph.construction.chunks import in_budget, library_of, piece_rows, put, values_of
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.construction.partition import EdgePartition
from spanmem.graph.construction.sort import TARGET, put_in_order
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.validation import MAX_NODES
from spanmem.query.physical.batches import drain
from spanmem.store.kernels.dtypes import INT64
from spanmem.store.placement.sharded import check_layout_and_location
from spanmem.store.tensor import DistTensor
from spanmem.table.record_batch import RecordBatch

_Key = TypeVar("_Key", bound=Hashable)


class TypedEdges(NamedTuple):
    """The edges, between the types of their sources and of their targets."""

    sources: str
    share: LocalEdges
    targets: str


@dataclass(frozen=True)
class BuiltGraph:
    adjacency: Adjacency
    edge_attrs: dict[str, DistTensor] = field(default_factory=dict)


def tensor_options(ctx: Context, layout: str, location: str) -> dict[str, Any]:
    """Checked now, rather than after the sort."""
    check_layout_and_location(ctx.runtime, layout, location)
    return {"layout": layout, "location": location, "ctx": ctx}


def node_count(value: Any, what: str = "num_nodes") -> int:
    return whole_number(what, value, 0, MAX_NODES)


def count_nodes(
    ctx: Context, relations: Mapping[Any, TypedEdges], given: Mapping[str, int]
) -> dict[str, int]:
    """For each type, the ``given`` count, or else one more than its largest id on any rank."""
    counts = dict[str, int]()
    for sources, share, targets in relations.values():
        ends = map(max, zip(*all_gather(share.ends, ctx), strict=True))
        for type, end, name in zip((sources, targets), ends, share.names, strict=False):
            if end > given.get(type, end):
                raise IndexError(
                    f"{name} has node {end - 1:,}, but there are only {given[type]:,}; give a "
                    "larger num_nodes, or leave it out"
                )
            counts[type] = max(counts.get(type, 0), end)
    return counts | dict(given)


def build(
    relations: Mapping[_Key, TypedEdges], counts: Mapping[str, int], options: dict[str, Any]
) -> dict[_Key, BuiltGraph]:
    """All ranks call this together. It empties the shares, and the caller owns the tensors.

    Every sort ends before the first tensor is made, since tensors never spill. Attributes come
    last, so that they do not take the topology's place on the device.
    """
    ctx, built = options["ctx"], {}
    orders = {
        key: put_in_order(ctx, share, counts[sources], counts[targets])
        for key, (sources, share, targets) in relations.items()
    }
    with ExitStack() as made:
        for key, each in relations.items():
            tensors = _filled(made, each.share.frames, *orders[key], options)
            sources, unit = counts[each.sources], each.share.time_unit
            built[key] = BuiltGraph(
                Adjacency(sources=sources, aligned=True, time_unit=unit, **tensors)
            )
        for key, each in relations.items():
            for name, make in each.share.attrs.items():
                built[key].edge_attrs[name] = made.enter_context(make(options))
        made.pop_all()
    return built


def _filled(
    made: ExitStack,
    frames: list[RecordBatch],
    schema: pa.Schema,
    cuts: EdgePartition,
    options: dict[str, Any],
) -> dict[str, DistTensor]:
    try:
        tensors = {"offsets": made.enter_context(cuts.for_offsets(options))}
    except (OutOfMemory, DiskFull) as error:
        error.add_note(f"The graph has {cuts.nodes[-1] - 1:,} nodes. Renumber ids that are sparse.")
        raise
    dtypes = [np.dtype(type.to_pandas_dtype()) for type in schema.types]
    columns = {place: name for place, name in enumerate(schema.names) if place != TARGET}
    for place, name in columns.items():
        tensors[name] = made.enter_context(cuts.for_edges(dtypes[place], options))
    ctx, offsets = options["ctx"], tensors["offsets"]
    runtime, nodes = ctx.runtime, offsets.local_range

    def fill() -> None:
        node, first, step = nodes.start, cuts.places[ctx.rank], piece_rows(runtime)
        for frame in drain(frames):
            for place, name in columns.items():
                put(tensors[name], first, values_of(runtime, frame.column(place), dtypes[place]))
            targets = values_of(runtime, frame.column(TARGET), dtypes[TARGET])
            xp, end = library_of(targets, runtime), int(targets[-1]) + 1
            for start, stop in split_rows(range(node, end), step):
                found = xp.searchsorted(targets, xp.arange(start, stop, dtype=targets.dtype))
                put(offsets, start, found.astype(INT64, copy=False) + first)
            node, first = end, first + frame.rows
        for start, stop in split_rows(range(node, nodes.stop), step):
            put(offsets, start, np.full(stop - start, first, INT64))

    with in_budget(ctx):
        on_all_ranks(ctx, fill)
    for tensor in tensors.values():
        tensor.flush()
    return tensors
