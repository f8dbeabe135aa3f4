"""A graph with several types of nodes and edges. docs/graphs.md is the manual."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from types import MappingProxyType
from typing import Any, Self

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, check_joined, resolve, resolve_joined
from spanmem.graph.base import GraphBase
from spanmem.graph.checkpoint import save
from spanmem.graph.construction import builder, local_edges
from spanmem.graph.construction import renumber as numbering
from spanmem.graph.construction.builder import TypedEdges, node_count
from spanmem.graph.construction.from_datasets import EdgeColumnNames
from spanmem.graph.construction.renumber import EdgeInput
from spanmem.graph.graph import Graph
from spanmem.graph.sampling.sampler import NeighbourSampler
from spanmem.graph.storage.adjacency import EdgeType
from spanmem.graph.storage.attributes import Attributes, check_ranks
from spanmem.query.dataset import Dataset, check_dataset
from spanmem.store.files.types import PathName


class HeteroGraph(GraphBase):
    """A `Graph` for each edge type, which is (the sources' type, a name, the targets' type).

    The constructor borrows the graphs, and no other rank takes part in it. ``num_nodes`` may add
    node types that no edge type has. All ranks call the other ways to make one together.
    """

    def __init__(
        self, graphs: Mapping[EdgeType, Graph], num_nodes: Mapping[str, int] | None = None
    ) -> None:
        _check_edge_types(graphs, "graphs")
        given, counts = _counts(num_nodes), dict[str, int]()
        for edge_type, graph in graphs.items():
            if not isinstance(graph, Graph):
                raise TypeError(f"edge type {edge_type} needs a Graph, not {graph!r:.80}")
            graph.check_open()
            check_ranks(next(iter(graphs.values())).ctx, graph.ctx, f"edge type {edge_type}")
            ends = graph.num_sources, graph.num_targets
            for type, count in zip(edge_type[::2], ends, strict=True):
                if counts.setdefault(type, given.get(type, count)) != count:
                    raise ValueError(
                        f"edge type {edge_type} has {count:,} nodes of type {type!r}, but there "
                        f"are {counts[type]:,} elsewhere; build each graph with the same num_nodes"
                    )
        local_edges.check_time_units(
            {key: each.adjacency.time_unit for key, each in graphs.items()}
        )
        self._graphs, self._num_nodes = dict(graphs), counts | given
        self.ctx = ctx = next(iter(graphs.values())).ctx
        """Internal: the context whose ranks hold the graph."""
        self._node_attrs = {
            type: Attributes(ctx, f"nodes of type {type!r}", [count])
            for type, count in self._num_nodes.items()
        }
        self._node_map: dict[str, Dataset] | None = None
        self._owned = []
        adjacencies = {edge_type: graph.adjacency for edge_type, graph in graphs.items()}
        self.sampler = NeighbourSampler(ctx, adjacencies, self._num_nodes)
        """Internal: draws the samples."""

    @classmethod
    def _from_shares(
        cls,
        relations: Mapping[EdgeType, TypedEdges],
        given: dict[str, int],
        options: dict[str, Any],
    ) -> Self:
        local_edges.check_time_units({key: each.share.time_unit for key, each in relations.items()})
        counts = builder.count_nodes(options["ctx"], relations, given)
        built = builder.build(relations, counts, options)
        graphs = {key: Graph._owning(each, key[0] != key[2]) for key, each in built.items()}
        whole = cls(graphs, counts)
        whole._owned += graphs.values()
        return whole

    @classmethod
    def from_edges(
        cls,
        edges: Mapping[EdgeType, Any],
        num_nodes: Mapping[str, int] | None = None,
        weights: Mapping[EdgeType, Any] | None = None,
        times: Mapping[EdgeType, Any] | None = None,
        *,
        edge_attrs: Mapping[EdgeType, Mapping[str, Any]] | None = None,
        replicated: bool | None = None,
        layout: str = "auto",
        location: str = "auto",
        ctx: Context | None = None,
    ) -> Self:
        """`Graph.from_edges` for each edge type's ``(src, dst)``. The other dicts may lack types.

        A node type has by default one more than its largest id in any edge type.
        """
        ctx = resolve(ctx) if replicated else resolve_joined(ctx)
        extras = {"weights": weights, "times": times, "edge_attrs": edge_attrs}
        given, options = _agreed(ctx, edges, num_nodes, extras, layout, location)
        with ExitStack() as exits:
            relations = {}
            for key, pair in edges.items():
                own = {what: (extra or {}).get(key) for what, extra in extras.items()}
                share = local_edges.of_arrays(
                    ctx, pair, **own, where=f" of {key}", replicated=replicated
                )
                relations[key] = TypedEdges(key[0], exits.enter_context(closing(share)), key[2])
            return cls._from_shares(relations, given, options)

    @classmethod
    def from_datasets(
        cls,
        edges: Mapping[EdgeType, Dataset],
        src: str | Mapping[EdgeType, str] = "src",
        dst: str | Mapping[EdgeType, str] = "dst",
        weights: str | Mapping[EdgeType, str] | None = None,
        times: str | Mapping[EdgeType, str] | None = None,
        renumber: bool = False,
        nodes: Mapping[str, Dataset] | None = None,
        *,
        num_nodes: Mapping[str, int] | None = None,
        edge_attrs: Sequence[str] | Mapping[EdgeType, Sequence[str]] = (),
        layout: str = "auto",
        location: str = "auto",
    ) -> Self:
        """`Graph.from_dataset` for each edge type. Columns are named for all, or in a dict by type.

        With ``renumber``, each node type is numbered over all the edge types that have it.
        """
        _check_edge_types(edges, "edges")
        ctx = check_dataset(next(iter(edges.values())), "each of the edges").ctx
        check_joined(ctx)
        named = {"src": src, "dst": dst, "weights": weights, "times": times}
        names: dict[str, Any] = {**named, "edge_attrs": edge_attrs}
        extras = {what: each for what, each in names.items() if isinstance(each, Mapping)}
        given, options = _agreed(ctx, edges, num_nodes, extras, layout, location)
        check_consistent(ctx, lambda: _check_nodes(nodes, bool(renumber and given)))
        inputs = {}
        for key, ds in edges.items():
            own = {what: each for what, each in names.items() if what not in extras}
            own |= {what: each[key] for what, each in extras.items() if key in each}
            inputs[key] = EdgeInput(
                key[0], key[2], ds, EdgeColumnNames(**own), f"the dataset of {key}"
            )
        with numbering.shared(ctx, inputs, renumber, nodes or {}) as found:
            whole = cls._from_shares(found.relations, given | found.counts, options)
        whole._keep_maps(found.maps)
        return whole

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
        from spanmem.graph.checkpoint.load import GraphReader, load_hetero

        reader = GraphReader(resolve(ctx), "hetero", folder, filesystem, layout, location)
        return load_hetero(cls, reader)

    def save(self, folder: PathName, overwrite: bool = False, *, filesystem: Any = None) -> None:
        """A checkpoint with attributes and `node_map`, whole or not at all. All ranks call this."""
        save.save_hetero(self, folder, overwrite, filesystem)

    @property
    def node_types(self) -> list[str]:
        """Those of the edge types, as they first appear, and then any that have no edges."""
        return list(self._num_nodes)

    @property
    def edge_types(self) -> list[EdgeType]:
        """In the order in which they were given."""
        return list(self._graphs)

    @property
    def num_nodes(self) -> dict[str, int]:
        """By node type. Each type's nodes are numbered from 0."""
        return dict(self._num_nodes)

    @property
    def num_edges(self) -> dict[EdgeType, int]:
        """By edge type. Each type's edge ids start at 0."""
        return {edge_type: graph.num_edges for edge_type, graph in self._graphs.items()}

    @property
    def node_attrs(self) -> Mapping[str, Attributes]:
        """`Graph.node_attrs` for each node type. Edge attributes are each edge type's graph's."""
        return MappingProxyType(self._node_attrs)

    @property
    def node_map(self) -> dict[str, Dataset] | None:
        """`Graph.node_map` for each node type."""
        return None if self._node_map is None else dict(self._node_map)

    def __getitem__(self, edge_type: EdgeType) -> Graph:
        """The `Graph` of an edge type, which has its edge attributes."""
        if edge_type not in self._graphs:
            raise _unknown(edge_type, self._graphs, "the graph")
        return self._graphs[edge_type]

    def __contains__(self, edge_type: object) -> bool:
        """Whether it has this edge type."""
        return edge_type in self._graphs

    def __iter__(self) -> Iterator[EdgeType]:
        """The `edge_types`."""
        return iter(self._graphs)

    def _keep_maps(self, maps: dict[str, Dataset]) -> None:
        self._node_map = maps or None
        self._owned += maps.values()

    def __repr__(self) -> str:
        nodes = ", ".join(f"{count:,} {type}" for type, count in self._num_nodes.items())
        edges = ", ".join(f"{count:,} {'-'.join(type)}" for type, count in self.num_edges.items())
        return f"<spanmem.HeteroGraph of {nodes}; {edges}>"


def _unknown(edge_type: object, known: Mapping[EdgeType, Any], where: str) -> KeyError:
    return KeyError(f"no edge type {edge_type!r} in {where}; it has {', '.join(map(str, known))}")


def _check_edge_types(given: Any, what: str) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by edge type, not a {type(given).__name__}")
    if not given:
        raise ValueError(f"{what} is empty; give an edge type at least, even one with no edges")
    for key in given:
        if not (isinstance(key, tuple) and len(key) == 3 and all(isinstance(n, str) for n in key)):
            raise TypeError(f"an edge type is like ('user', 'buys', 'item'), not {key!r}")


def _counts(num_nodes: Any) -> dict[str, int]:
    if num_nodes is None:
        return {}
    if not isinstance(num_nodes, Mapping) or not all(isinstance(key, str) for key in num_nodes):
        raise TypeError(f"num_nodes must be a dict by node type, not {num_nodes!r:.80}")
    return {type: node_count(count, f"num_nodes[{type!r}]") for type, count in num_nodes.items()}


def _check_nodes(nodes: Any, counted_twice: bool) -> None:
    if nodes is not None and not (
        isinstance(nodes, Mapping) and all(isinstance(key, str) for key in nodes)
    ):
        raise TypeError(f"nodes must be a dict of datasets by node type, not {nodes!r:.80}")
    if counted_twice:
        raise ValueError("renumber=True counts the nodes; give nodes in place of num_nodes")


def _agreed(
    ctx: Context, edges: Any, num_nodes: Any, extras: Mapping[str, Any], layout: str, location: str
) -> tuple[dict[str, int], dict[str, Any]]:
    """The counts that were given, and the options for the tensors. ``extras`` are by edge type."""

    def read() -> tuple[dict[str, int], dict[str, Any]]:
        _check_edge_types(edges, "edges")
        for what, extra in extras.items():
            if extra is not None and not isinstance(extra, Mapping):
                raise TypeError(f"{what} must be a dict by edge type, not a {type(extra).__name__}")
            for key in extra or ():
                if key not in edges:
                    raise _unknown(key, edges, f"the edges, though {what} has one")
        return _counts(num_nodes), builder.tensor_options(ctx, layout, location)

    def gist(found: tuple[dict[str, int], dict[str, Any]]) -> str:
        return f"a {layout} graph of {list(edges)} at {location} with num_nodes={found[0] or None}"

    return check_consistent(ctx, read, gist)
