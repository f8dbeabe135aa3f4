"""Reads a saved graph, and shares it out anew among however many ranks there are."""

from bisect import bisect_left, bisect_right
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any, TypeVar

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.checkpoint.save import ROLES, Notes
from spanmem.graph.construction.builder import tensor_options
from spanmem.graph.construction.chunks import in_pieces
from spanmem.graph.construction.partition import EdgePartition, TargetRange, even_places
from spanmem.graph.construction.renumber import node_map
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.query.dataset import Dataset
from spanmem.store.files.checkpoints.folder import CheckpointReader
from spanmem.store.files.types import HostRows, PathName
from spanmem.store.tensor import DistTensor
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

_Graph = TypeVar("_Graph", bound=Graph)
_Hetero = TypeVar("_Hetero", bound=HeteroGraph)


def load_graph(make: type[_Graph], reader: "GraphReader") -> _Graph:
    with reader.made:
        graph = reader.topology(make, reader.notes)
        reader.add_to(graph, reader.notes)
        reader.made.pop_all()
    return graph


def load_hetero(make: type[_Hetero], reader: "GraphReader") -> _Hetero:
    """Attributes come last, so that they do not take the topology's place on the device."""
    edges, nodes = reader.notes["edges"], reader.notes["nodes"]
    with reader.made:
        graphs = {tuple(each["type"]): reader.topology(Graph, each) for each in edges}
        whole = make(graphs, {each["type"]: each["count"] for each in nodes})
        reader.made.enter_context(whole)._owned += graphs.values()
        for graph, each in zip(graphs.values(), edges, strict=True):
            reader.add_to(graph, each)
        maps = {}
        for each in nodes:
            attrs = reader.attributes(each["node_attrs"])
            whole._owned += attrs.values()
            whole.node_attrs[each["type"]].update(attrs)
            if each["node_map"]:
                maps[each["type"]] = reader.node_map(each["node_map"])
        whole._keep_maps(maps)
        reader.made.pop_all()
    return whole


class GraphReader:
    """All ranks make it and call it together. ``made`` closes whatever it has given out."""

    def __init__(
        self, ctx: Context, kind: str, folder: PathName, filesystem: Any, layout: str, location: str
    ) -> None:
        self._ctx, self.made = ctx, ExitStack()
        self._options = check_consistent(ctx, lambda: tensor_options(ctx, layout, location))
        self._saved = CheckpointReader(ctx, kind, folder, filesystem)
        self._contents = self._saved.manifest
        self.notes = self._contents.notes

    def topology(self, make: type[_Graph], notes: Notes) -> _Graph:
        places = {role: notes["topology"][role] for role in ROLES if role in notes["topology"]}
        cuts, tensors = self._cuts(places["offsets"], places["neighbours"]), {}
        for role, column in places.items():
            if role == "offsets":
                tensor = cuts.for_offsets(self._options)
            else:
                tensor = cuts.for_edges(self._contents.columns[column].dtype, self._options)
            tensors[role] = self._filled(tensor, column)
        unit = notes.get("time_unit")
        adjacency = Adjacency(sources=notes["sources"], aligned=True, time_unit=unit, **tensors)
        graph = make._of(adjacency, notes["bipartite"], tensors.values())
        self.made.callback(graph.close)
        return graph

    def add_to(self, graph: Graph, notes: Notes) -> None:
        for name, mapping in ("node_attrs", graph.node_attrs), ("edge_attrs", graph.edge_attrs):
            attrs = self.attributes(notes[name])
            graph._owned += attrs.values()
            mapping.update(attrs)
        if notes["node_map"]:
            graph._keep_map(self.node_map(notes["node_map"]))

    def attributes(self, places: dict[str, int]) -> dict[str, DistTensor]:
        found = {}
        for name, column in places.items():
            form = self._contents.columns[column]
            shape = self._contents.length_of(column), *form.row_shape
            found[name] = self._filled(DistTensor(shape, form.dtype, **self._options), column)
        return found

    def node_map(self, places: dict[str, int]) -> Dataset:
        ctx, frames = self._ctx, list[RecordBatch]()
        self.made.callback(frames.clear)

        def block(start: int, stop: int) -> pa.Table:
            return pa.ipc.open_stream(self._rows(places["blocks"], start, stop).data).read_all()

        def read() -> pa.DataType:
            sizes = self._rows(places["sizes"], 0, self._contents.length_of(places["sizes"]))
            starts = [0, *accumulate(sizes.tolist())]
            own = even_share(starts[-1], ctx.rank, ctx.size)
            for at in range(bisect_left(starts, own.start), bisect_left(starts, own.stop)):
                with Table.from_arrow(block(*starts[at : at + 2]), ctx) as table:
                    frames.extend(in_pieces(table.record_batches()))
            return block(*starts[:2]).schema[0].type

        return self.made.enter_context(node_map(ctx, on_all_ranks(ctx, read), frames))

    def _rows(self, column: int, start: int, stop: int) -> HostRows:
        with closing(self._saved.read(column, range(start, stop), stop - start)) as pieces:
            return next(pieces)

    def _cuts(self, offsets: int, neighbours: int) -> EdgePartition:
        ctx, edges = self._ctx, self._contents.length_of(neighbours)
        targets = self._contents.length_of(offsets) - 1

        def offset(node: int) -> int:
            return int(self._rows(offsets, node, node + 1)[0])

        def run_at(place: int) -> TargetRange:
            # A caller's own offsets need not span all of its neighbours.
            target = max(bisect_right(range(targets), place, key=offset) - 1, 0)
            return TargetRange(target, offset(target), offset(min(target + 1, targets)))

        wanted = even_places(edges, ctx.size)[ctx.rank : ctx.rank + 1]
        own = on_all_ranks(ctx, lambda: list(map(run_at, wanted)))
        runs = [run for theirs in all_gather(own, ctx) for run in theirs]
        return EdgePartition.around(targets, edges, ctx.size, runs)

    def _filled(self, tensor: DistTensor, column: int) -> DistTensor:
        self.made.enter_context(tensor)
        on_all_ranks(self._ctx, lambda: self._saved.fill(tensor, column))
        tensor.flush()
        return tensor
