"""A graph with one type of edge. docs/graphs.md is the manual."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, check_joined, resolve, resolve_joined
from spanmem.graph.base import GraphBase
from spanmem.graph.checkpoint.load import open_checkpoint
from spanmem.graph.checkpoint.save import save_graph
from spanmem.graph.construction.builder import build_graphs, count_nodes
from spanmem.graph.construction.dataset_columns import EdgeColumnNames
from spanmem.graph.construction.edge_values import values_by_position
from spanmem.graph.construction.from_arrays import read_edge_arrays
from spanmem.graph.construction.from_csr import borrow_adjacency
from spanmem.graph.construction.from_datasets import EdgeInput, read_edge_datasets
from spanmem.graph.construction.local_edges import LocalEdges, TypedEdges
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.links import LinkSpace
from spanmem.graph.sampling.sampler import NeighborSampler
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.graph.storage.attributes import Attributes
from spanmem.graph.storage.contents import GraphContents
from spanmem.graph.storage.validation import check_node_count, time_unit_of
from spanmem.memory.owner import MemoryOwner, closed_on_error
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.store.files.types import PathName
from spanmem.store.tensor import DistTensor

NumNodes = int | tuple[int, int]

# Construction works with typed nodes. A graph has the first type, or if bipartite the other two.
_NODES, _SOURCES, _TARGETS = "nodes", "sources", "targets"


class Graph(GraphBase):
    """A graph with one type of edge, as CSR tensors of in-edges that the ranks share out.

    Make one with `from_edges`, `from_dataset`, `from_csr` or `load`. All ranks call these together,
    but for `from_csr`, and all ranks raise the same error. ``layout`` and ``location`` are as for a
    `DistTensor`.
    """

    adjacency: Adjacency
    """Internal: the tensors of the edges."""
    is_bipartite: bool
    """Internal: whether the sources and the targets are different sets of nodes."""
    _node_attrs: Attributes
    _edge_attrs: Attributes
    _node_map: Dataset | None

    def __init__(self) -> None:
        raise TypeError("make a graph with Graph.from_edges, from_dataset, from_csr or load")

    @classmethod
    def _create(
        cls,
        adjacency: Adjacency,
        is_bipartite: bool,
        *,
        owned: Iterable[MemoryOwner],
        node_map: Dataset | None = None,
        attrs: tuple[Attributes, Attributes] | None = None,
    ) -> Self:
        """Make a graph that closes ``owned``. It may share another's node and edge ``attrs``."""
        ctx = adjacency.offsets.ctx
        graph = super().__new__(cls)
        graph.ctx = ctx
        graph.adjacency = adjacency
        graph.is_bipartite = is_bipartite
        graph.sampler = NeighborSampler(ctx, GraphTopology.homogeneous(adjacency, is_bipartite))
        graph._owned = list(owned)
        graph._node_map = node_map
        graph._node_attrs, graph._edge_attrs = attrs or (
            Attributes(ctx, "nodes", [adjacency.num_sources, adjacency.num_targets]),
            Attributes(ctx, "edges", [len(adjacency.neighbours)]),
        )
        return graph

    @classmethod
    def from_contents(cls, contents: GraphContents) -> Self:
        """Internal: make a graph that owns all of ``contents``."""
        owned: list[MemoryOwner] = [
            *contents.adjacency.tensors,
            *contents.node_attrs.values(),
            *contents.edge_attrs.values(),
        ]
        if contents.node_map is not None:
            owned.append(contents.node_map)
        graph = cls._create(
            contents.adjacency, contents.is_bipartite, owned=owned, node_map=contents.node_map
        )
        graph.node_attrs.update(contents.node_attrs)
        graph.edge_attrs.update(contents.edge_attrs)
        return graph

    def contents(self) -> GraphContents:
        """Internal: return everything in the graph, whether it is owned or borrowed."""
        return GraphContents(
            adjacency=self.adjacency,
            is_bipartite=self.is_bipartite,
            node_attrs=self._node_attrs,
            edge_attrs=self._edge_attrs,
            node_map=self._node_map,
        )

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
        """Build a graph from each rank's share of the edges.

        They are arrays of NumPy, CuPy or torch, or lists, and are copied. An edge's id is its index
        in the shares joined in rank order. ``num_nodes`` is by default the largest id plus one. A
        pair, of sources and targets, makes the graph bipartite.

        With ``replicated=True`` each rank gives all the edges, which count once. If all ranks give
        the same edges, this raises unless ``replicated`` says which of the two is meant.
        """
        ctx = resolve(ctx) if replicated else resolve_joined(ctx)
        node_counts, options = _check_arguments(ctx, num_nodes, layout, location)
        edges = read_edge_arrays(
            ctx,
            (src, dst),
            weights=weights,
            times=times,
            edge_attrs=edge_attrs,
            replicated=replicated,
        )
        with closing(edges):
            return cls.from_contents(_build(edges, node_counts, options))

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
        """Build a graph from the named columns of a dataset. An edge's id is its row's number.

        With ``renumber``, ids are any integers or text, and are numbered in sorted order: those of
        the edges, or those of ``nodes``, in its ``id`` or its only column. See `node_map`.
        """
        ctx = check_dataset(ds, "ds").ctx
        check_joined(ctx)
        node_counts, options = _check_arguments(ctx, num_nodes, layout, location, renumber)
        names = EdgeColumnNames(
            src=src, dst=dst, weights=weights, times=times, edge_attrs=edge_attrs
        )
        edges = EdgeInput(
            source_type=_NODES, target_type=_NODES, ds=ds, names=names, label="the dataset"
        )
        listed_nodes = {} if nodes is None else {_NODES: nodes}
        with read_edge_datasets(ctx, {None: edges}, renumber, listed_nodes) as loaded:
            contents = _build(loaded.edges[None].local, node_counts | loaded.node_counts, options)
            return cls.from_contents(replace(contents, node_map=loaded.node_maps.get(_NODES)))

    @classmethod
    def from_csr(
        cls,
        offsets: DistTensor,
        neighbours: DistTensor,
        *,
        num_sources: int | None = None,
        weights: DistTensor | None = None,
    ) -> Self:
        """Make a graph that borrows CSR tensors, and does not look at their values.

        Target v's sources are the ``neighbours`` from ``offsets[v]`` to ``offsets[v + 1]``. An
        edge's id is its index there, and in ``weights``. No other rank takes part.
        """
        adjacency = borrow_adjacency(offsets, neighbours, num_sources, weights)
        is_bipartite = adjacency.num_sources != adjacency.num_targets
        return cls._create(adjacency, is_bipartite, owned=[])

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
        """Read what `save` wrote, on any number of ranks, device, layout or location."""
        with open_checkpoint(
            resolve(ctx), "graph", folder, filesystem=filesystem, layout=layout, location=location
        ) as reader:
            return cls.from_contents(reader.read_graph())

    def save(self, folder: PathName, overwrite: bool = False, *, filesystem: Any = None) -> None:
        """Write a checkpoint, with attributes and `node_map`, whole or not at all.

        All ranks call this together.
        """
        save_graph(
            self.ctx,
            self.contents(),
            folder,
            overwrite=overwrite,
            filesystem=filesystem,
            check_open=self.check_open,
        )

    @property
    def num_nodes(self) -> NumNodes:
        """The number of nodes on all ranks. If bipartite, the numbers of sources and of targets."""
        return (self.num_sources, self.num_targets) if self.is_bipartite else self.num_targets

    @property
    def num_sources(self) -> int:
        """The number of nodes that edges may come from: all, unless the graph is bipartite."""
        return self.adjacency.num_sources

    @property
    def num_targets(self) -> int:
        """The number of nodes that edges may lead to, which are those that can be seeds."""
        return self.adjacency.num_targets

    @property
    def num_edges(self) -> int:
        """The number of edges on all ranks. Edge ids are the numbers below this."""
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
        """The CSR offsets: target v has the `neighbours` from offset v to offset v + 1."""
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
        """Tensors by name, with a row for each edge id. Those that are put here are borrowed."""
        return self._edge_attrs

    @property
    def node_map(self) -> Dataset | None:
        """Each node's original ``id`` and its ``index``, in order, or None without renumbering."""
        return self._node_map

    def with_weights(self, values: Any) -> Self:
        """Return a graph with these weights, which shares this one's other tensors and attributes.

        All ranks call this. ``values`` is by edge id: a `DistTensor`, or an array of all of them.
        The new graph owns only its weights.
        """
        return self._with_values("weights", values, "edges")

    def with_times(self, values: Any, of: str = "edges") -> Self:
        """Return a graph with these times, as `with_weights` does for weights.

        With ``of="sources"``, ``values`` is by node, and each edge takes the time of its source.
        """
        return self._with_values("times", values, of)

    def _with_values(self, role: str, values: Any, of: str) -> Self:
        check_consistent(self.ctx, self.check_open)
        tensor, given_dtype = values_by_position(self.ctx, self.adjacency, role, values, of)
        with closed_on_error(tensor):
            if role == "times":
                time_unit = time_unit_of(given_dtype)
                adjacency = replace(self.adjacency, times=tensor, time_unit=time_unit)
            else:
                adjacency = replace(self.adjacency, weights=tensor)
            return self._create(
                adjacency,
                self.is_bipartite,
                owned=[tensor],
                node_map=self._node_map,
                attrs=(self._node_attrs, self._edge_attrs),
            )

    def _link_space(self, edge_type: Any) -> LinkSpace:
        if self.is_bipartite:
            raise ValueError(
                "a bipartite Graph has no seeds among its sources; put it in a HeteroGraph"
            )
        if edge_type is not None:
            raise KeyError(f"edge_type is {edge_type!r}, but a Graph has no edge types")
        return LinkSpace(num_sources=self.num_targets, num_targets=self.num_targets)

    def __repr__(self) -> str:
        if self.is_bipartite:
            nodes = f"{self.num_sources:,} sources, {self.num_targets:,} targets"
        else:
            nodes = f"{self.num_targets:,} nodes"
        return (
            f"<spanmem.Graph of {nodes} and {self.num_edges:,} edges, {self.layout} on "
            f"{self.location}>"
        )


def _build(
    edges: LocalEdges, given_counts: dict[str, int], options: GraphTensorOptions
) -> GraphContents:
    """Build the tensors of one edge type, which is bipartite if both its ends have a count."""
    if _SOURCES in given_counts:
        typed = TypedEdges(_SOURCES, edges, _TARGETS)
    else:
        typed = TypedEdges(_NODES, edges, _NODES)
    node_counts = count_nodes(options.ctx, [typed], given_counts)
    return build_graphs({None: typed}, node_counts, options)[None]


def _check_arguments(
    ctx: Context, num_nodes: Any, layout: str, location: str, renumber: bool = False
) -> tuple[dict[str, int], GraphTensorOptions]:
    """Return the given counts by node type, and the tensors' options, once all ranks agree."""

    def check() -> tuple[dict[str, int], GraphTensorOptions]:
        options = GraphTensorOptions.checked(ctx, layout, location)
        if renumber and num_nodes is not None:
            raise ValueError("renumber=True counts the nodes; give nodes in place of num_nodes")
        return _parse_num_nodes(num_nodes), options

    def describe(checked: tuple[dict[str, int], GraphTensorOptions]) -> str:
        counts, _ = checked
        return f"a {layout} graph at {location} with num_nodes={list(counts.values()) or None}"

    return check_consistent(ctx, check, describe)


def _parse_num_nodes(num_nodes: Any) -> dict[str, int]:
    if num_nodes is None:
        return {}
    if not isinstance(num_nodes, tuple | list):
        return {_NODES: check_node_count(num_nodes)}
    if len(num_nodes) != 2:
        raise ValueError(f"num_nodes is a number, or (sources, targets), not {num_nodes!r}")
    return {_SOURCES: check_node_count(num_nodes[0]), _TARGETS: check_node_count(num_nodes[1])}
