"""A graph with one type of edge. docs/graphs.md is the manual."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, check_joined, resolve, resolve_joined
from spanmem.graph.base import GraphBase
from spanmem.graph.checkpoint import save
from spanmem.graph.construction import builder, edge_values, from_csr, local_edges
from spanmem.graph.construction import renumber as numbering
from spanmem.graph.construction.builder import BuiltGraph, TypedEdges, node_count
from spanmem.graph.construction.from_datasets import EdgeColumnNames
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.construction.renumber import EdgeInput
from spanmem.graph.sampling.sampler import NeighbourSampler
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.attributes import Attributes
from spanmem.memory.owner import closed_on_error
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.store.files.types import PathName
from spanmem.store.tensor import DistTensor

NumNodes = int | tuple[int, int]


class Graph(GraphBase):
    """The in-edges of each node, in tensors that are shared out among the ranks.

    Make one with `from_edges`, `from_dataset`, `from_csr` or `load`. All ranks call these together,
    but for `from_csr`, and raise alike. ``layout`` and ``location`` are as for a `DistTensor`.
    """

    def __init__(self) -> None:
        raise TypeError("make a graph with Graph.from_edges, from_dataset, from_csr or load")

    @classmethod
    def _of(cls, adjacency: Adjacency, bipartite: bool, owned: Iterable[DistTensor]) -> Self:
        graph = cls.__new__(cls)
        graph._open(adjacency, bipartite, owned)
        return graph

    def _open(self, adjacency: Adjacency, bipartite: bool, owned: Iterable[DistTensor]) -> None:
        ctx = adjacency.offsets.ctx
        self.ctx = ctx
        """Internal: the context whose ranks hold the graph."""
        self.adjacency = adjacency
        """Internal: the tensors of the edges."""
        self.is_bipartite = bipartite
        """Internal: whether sources and targets are different sets of nodes."""
        self._owned = list(owned)
        self._node_attrs = Attributes(ctx, "nodes", [adjacency.sources, adjacency.targets])
        self._edge_attrs = Attributes(ctx, "edges", [len(adjacency.neighbours)])
        self._node_map: Dataset | None = None
        self.sampler = NeighbourSampler(ctx, adjacency, bipartite=bipartite)
        """Internal: draws the samples."""

    @classmethod
    def _owning(cls, built: BuiltGraph, bipartite: bool) -> Self:
        owned = [*built.adjacency.tensors, *built.edge_attrs.values()]
        graph = cls._of(built.adjacency, bipartite, owned)
        graph.edge_attrs.update(built.edge_attrs)
        return graph

    @classmethod
    def _from_share(cls, share: LocalEdges, given: dict[str, int], options: dict[str, Any]) -> Self:
        sources, targets = list(given) if len(given) == 2 else ("nodes", "nodes")
        relations = {None: TypedEdges(sources, share, targets)}
        counts = builder.count_nodes(options["ctx"], relations, given)
        return cls._owning(builder.build(relations, counts, options)[None], sources != targets)

    @classmethod
    def from_edges(
        cls,
        src: Any,
        dst: Any,
        num_nodes: NumNodes | None = None,
        weights: Any = None,
        times: Any = None,
        *,
        edge_attrs: Mapping[str, Any] | None = None,
        replicated: bool | None = None,
        layout: str = "auto",
        location: str = "auto",
        ctx: Context | None = None,
    ) -> Self:
        """Each rank gives its share, as arrays of NumPy, CuPy or torch, or lists, which are copied.

        An edge's id is its place in the shares joined in rank order. ``num_nodes`` is by default
        the largest id plus one. A pair, of sources and targets, makes the graph bipartite.

        With ``replicated=True`` each rank gives all the edges, which count once. If all ranks give
        the same edges, this raises unless ``replicated`` says which of the two is meant.
        """
        ctx = resolve(ctx) if replicated else resolve_joined(ctx)
        given, options = _agreed(ctx, num_nodes, layout, location)
        share = local_edges.of_arrays(
            ctx, (src, dst), weights, times, edge_attrs, replicated=replicated
        )
        with closing(share):
            return cls._from_share(share, given, options)

    @classmethod
    def from_dataset(
        cls,
        ds: Dataset,
        src: str = "src",
        dst: str = "dst",
        weights: str | None = None,
        times: str | None = None,
        renumber: bool = False,
        nodes: Dataset | None = None,
        *,
        num_nodes: NumNodes | None = None,
        edge_attrs: Sequence[str] = (),
        layout: str = "auto",
        location: str = "auto",
    ) -> Self:
        """From the columns of these names. An edge's id is the number of its row.

        With ``renumber``, ids are any integers or text, and are numbered in sorted order: those of
        the edges, or those of ``nodes``, in its ``id`` or its only column. See `node_map`.
        """
        ctx = check_dataset(ds, "ds").ctx
        check_joined(ctx)
        given, options = _agreed(ctx, num_nodes, layout, location, renumber)
        names = EdgeColumnNames(src, dst, weights, times, edge_attrs)
        edges = EdgeInput("nodes", "nodes", ds, names, "the dataset")
        listed = {} if nodes is None else {"nodes": nodes}
        with numbering.shared(ctx, {None: edges}, renumber, listed) as found:
            graph = cls._from_share(found.relations[None].share, given | found.counts, options)
        if renumber:
            graph._keep_map(found.maps["nodes"])
        return graph

    @classmethod
    def from_csr(
        cls,
        offsets: DistTensor,
        neighbours: DistTensor,
        *,
        num_sources: int | None = None,
        weights: DistTensor | None = None,
    ) -> Self:
        """Borrows the tensors, and does not look at their values. No other rank takes part.

        Target v's sources are the ``neighbours`` from ``offsets[v]`` to ``offsets[v + 1]``. An
        edge's id is its place there, and in ``weights``.
        """
        adjacency = from_csr.borrowed(offsets, neighbours, num_sources, weights)
        return cls._of(adjacency, adjacency.sources != adjacency.targets, [])

    @classmethod
    def load(
        cls,
        folder: PathName,
        *,
        filesystem: Any = None,
        layout: str = "auto",
        location: str = "auto",
        ctx: Context | None = None,
    ) -> Self:
        """What `save` wrote on any number of ranks, device, layout or location."""
        from spanmem.graph.checkpoint.load import GraphReader, load_graph

        return load_graph(
            cls, GraphReader(resolve(ctx), "graph", folder, filesystem, layout, location)
        )

    def save(self, folder: PathName, overwrite: bool = False, *, filesystem: Any = None) -> None:
        """A checkpoint with attributes and `node_map`, whole or not at all. All ranks call this."""
        save.save_graph(self, folder, overwrite, filesystem)

    @property
    def num_nodes(self) -> NumNodes:
        """Of all ranks. For a bipartite graph, the numbers of sources and of targets."""
        return (self.num_sources, self.num_targets) if self.is_bipartite else self.num_targets

    @property
    def num_sources(self) -> int:
        """The nodes that edges may come from: all of them, unless the graph is bipartite."""
        return self.adjacency.sources

    @property
    def num_targets(self) -> int:
        """The nodes that edges may lead to, and so those that can be seeds."""
        return self.adjacency.targets

    @property
    def num_edges(self) -> int:
        """Of all ranks. Edge ids are the numbers below this."""
        return len(self.neighbours)

    @property
    def layout(self) -> str:
        """The `DistTensor.layout` of `neighbours`."""
        return self.neighbours.layout

    @property
    def location(self) -> str:
        """The location of `neighbours`. With "auto", the other tensors may lie elsewhere."""
        return self.neighbours.location

    @property
    def offsets(self) -> DistTensor:
        """Target v's sources are the `neighbours` from ``offsets[v]`` to ``offsets[v + 1]``."""
        return self.adjacency.offsets

    @property
    def neighbours(self) -> DistTensor:
        """The sources of each target in turn, in order of edge id. Only read it, and `offsets`."""
        return self.adjacency.neighbours

    @property
    def node_attrs(self) -> Attributes:
        """Tensors by name, with a row for each node. Those that are put here are borrowed."""
        return self._node_attrs

    @property
    def edge_attrs(self) -> Attributes:
        """Like `node_attrs`, with a row for each edge id."""
        return self._edge_attrs

    @property
    def node_map(self) -> Dataset | None:
        """If the nodes were renumbered, each one's ``id`` and ``index``, in order of both."""
        return self._node_map

    def with_weights(self, values: Any) -> Self:
        """A graph that shares this one's tensors and attributes, and owns only its weights.

        All ranks call this. ``values`` is by edge id: a `DistTensor`, or an array of all of them.
        """
        return self._with("weights", values, "edges")

    def with_times(self, values: Any, of: str = "edges") -> Self:
        """Like `with_weights`. With ``of="sources"``, ``values`` is by node, and each edge takes
        the time of its source.
        """
        return self._with("times", values, of)

    def _with(self, role: str, values: Any, of: str) -> Self:
        check_consistent(self.ctx, self.check_open)
        column, given_as = edge_values.by_place(self.ctx, self.adjacency, role, values, of)
        with closed_on_error(column):
            changes: dict[str, Any] = {role: column}
            if role == "times":
                changes["time_unit"] = given_as.name if given_as.kind in "Mm" else None
            graph = self._of(replace(self.adjacency, **changes), self.is_bipartite, [column])
        graph._node_attrs, graph._edge_attrs = self._node_attrs, self._edge_attrs
        graph._node_map = self._node_map
        return graph

    def _keep_map(self, node_map: Dataset) -> None:
        self._node_map = node_map
        self._owned.append(node_map)

    def __repr__(self) -> str:
        nodes = f"{self.num_sources:,} sources, {self.num_targets:,} targets"
        return (
            f"<spanmem.Graph of {nodes if self.is_bipartite else f'{self.num_targets:,} nodes'} and "
            f"{self.num_edges:,} edges, {self.layout} on {self.location}>"
        )


def _agreed(
    ctx: Context, num_nodes: Any, layout: str, location: str, renumber: bool = False
) -> tuple[dict[str, int], dict[str, Any]]:
    """The counts that were given, by kind of node, and the options for the tensors."""

    def read() -> tuple[dict[str, int], dict[str, Any]]:
        options = builder.tensor_options(ctx, layout, location)
        if renumber and num_nodes is not None:
            raise ValueError("renumber=True counts the nodes; give nodes in place of num_nodes")
        if not isinstance(num_nodes, tuple | list):
            return {} if num_nodes is None else {"nodes": node_count(num_nodes)}, options
        if len(num_nodes) != 2:
            raise ValueError(f"num_nodes is a number, or (sources, targets), not {num_nodes!r}")
        return dict(zip(("sources", "targets"), map(node_count, num_nodes), strict=True)), options

    def gist(found: tuple[dict[str, int], dict[str, Any]]) -> str:
        return f"a {layout} graph at {location} with num_nodes={[*found[0].values()] or None}"

    return check_consistent(ctx, read, gist)
