"""A graph with several types of nodes and edges. docs/graphs.md is the manual."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, Self

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context, check_joined, resolve, resolve_joined
from spanmem.graph.base import GraphBase
from spanmem.graph.checkpoint.load import open_checkpoint
from spanmem.graph.checkpoint.save import save_graph
from spanmem.graph.construction.builder import build_graphs, count_nodes
from spanmem.graph.construction.dataset_columns import EdgeColumnNames
from spanmem.graph.construction.from_arrays import read_edge_arrays
from spanmem.graph.construction.from_datasets import EdgeInput, read_edge_datasets
from spanmem.graph.construction.local_edges import TypedEdges
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.graph import Graph
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.links import LinkSpace
from spanmem.graph.sampling.sampler import NeighborSampler
from spanmem.graph.storage.adjacency import EdgeType
from spanmem.graph.storage.attributes import Attributes
from spanmem.graph.storage.contents import HeteroContents, NodeTypeContents
from spanmem.graph.storage.validation import check_node_count, check_ranks, check_time_units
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
        self._num_nodes = _check_graphs(graphs, _parse_num_nodes(num_nodes))
        self._graphs = dict(graphs)
        self._node_map: dict[str, Dataset] = {}
        self._owned = []

        ctx = next(iter(graphs.values())).ctx
        self.ctx = ctx
        """Internal: the context whose ranks hold the graph."""
        self._node_attrs = {
            node_type: Attributes(ctx, f"nodes of type {node_type!r}", [count])
            for node_type, count in self._num_nodes.items()
        }
        adjacencies = {edge_type: graph.adjacency for edge_type, graph in graphs.items()}
        topology = GraphTopology.heterogeneous(adjacencies, self._num_nodes)
        self.sampler = NeighborSampler(ctx, topology)
        """Internal: draws the samples."""

    @classmethod
    def _from_contents(cls, contents: HeteroContents) -> Self:
        """Make a graph that owns all of ``contents``."""
        graphs = {key: Graph.from_contents(edges) for key, edges in contents.edges.items()}
        hetero = cls(graphs, {key: nodes.count for key, nodes in contents.nodes.items()})
        hetero._owned += graphs.values()
        for node_type, nodes in contents.nodes.items():
            hetero._owned += nodes.attrs.values()
            hetero.node_attrs[node_type].update(nodes.attrs)
            if nodes.node_map is not None:
                hetero._owned.append(nodes.node_map)
                hetero._node_map[node_type] = nodes.node_map
        return hetero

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
        """Build each edge type from its ``(src, dst)``, as `Graph.from_edges` does.

        The other dicts may lack edge types. A node type's count is by default one more than its
        largest id in any edge type.
        """
        ctx = resolve(ctx) if replicated else resolve_joined(ctx)
        by_edge_type = {"weights": weights, "times": times, "edge_attrs": edge_attrs}
        node_counts, options = _check_arguments(
            ctx, edges, num_nodes, by_edge_type, layout, location
        )
        with ExitStack() as on_exit:
            typed_edges = {}
            for edge_type, pair in edges.items():
                local = read_edge_arrays(
                    ctx,
                    pair,
                    weights=(weights or {}).get(edge_type),
                    times=(times or {}).get(edge_type),
                    edge_attrs=(edge_attrs or {}).get(edge_type),
                    replicated=replicated,
                    where=f" of {edge_type}",
                )
                on_exit.callback(local.close)
                source_type, _, target_type = edge_type
                typed_edges[edge_type] = TypedEdges(source_type, local, target_type)
            return cls._from_contents(_build(typed_edges, node_counts, {}, options))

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
        """Build each edge type from its dataset, as `Graph.from_dataset` does.

        Columns are named once for all edge types, or in a dict by type. With ``renumber``, each
        node type is numbered over all the edge types that have it.
        """
        _check_edge_types(edges, "edges")
        ctx = check_dataset(next(iter(edges.values())), "each of the edges").ctx
        check_joined(ctx)
        names = {
            "src": src,
            "dst": dst,
            "weights": weights,
            "times": times,
            "edge_attrs": edge_attrs,
        }
        by_edge_type = {what: given for what, given in names.items() if isinstance(given, Mapping)}
        node_counts, options = _check_arguments(
            ctx, edges, num_nodes, by_edge_type, layout, location
        )
        check_consistent(ctx, lambda: _check_nodes(nodes, renumber, node_counts))
        inputs = {
            edge_type: EdgeInput(
                source_type=edge_type[0],
                target_type=edge_type[2],
                ds=ds,
                names=_column_names(names, edge_type),
                label=f"the dataset of {edge_type}",
            )
            for edge_type, ds in edges.items()
        }
        with read_edge_datasets(ctx, inputs, renumber, nodes or {}) as loaded:
            node_counts = node_counts | loaded.node_counts
            return cls._from_contents(_build(loaded.edges, node_counts, loaded.node_maps, options))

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
            resolve(ctx), "hetero", folder, filesystem=filesystem, layout=layout, location=location
        ) as reader:
            return cls._from_contents(reader.read_hetero_graph())

    def save(self, folder: PathName, overwrite: bool = False, *, filesystem: Any = None) -> None:
        """Write a checkpoint, with attributes and `node_map`, whole or not at all.

        All ranks call this together.
        """

        def check_all_open() -> None:
            for graph in self, *self._graphs.values():
                graph.check_open()

        edges = {edge_type: graph.contents() for edge_type, graph in self._graphs.items()}
        nodes = {
            node_type: NodeTypeContents(
                count=count,
                attrs=self._node_attrs[node_type],
                node_map=self._node_map.get(node_type),
            )
            for node_type, count in self._num_nodes.items()
        }
        save_graph(
            self.ctx,
            HeteroContents(edges=edges, nodes=nodes),
            folder,
            overwrite=overwrite,
            filesystem=filesystem,
            check_open=check_all_open,
        )

    @property
    def node_types(self) -> list[str]:
        """The node types, as they first appear in the edge types, and then any with no edges."""
        return list(self._num_nodes)

    @property
    def edge_types(self) -> list[EdgeType]:
        """The edge types, in the order in which they were given."""
        return list(self._graphs)

    @property
    def num_nodes(self) -> dict[str, int]:
        """The number of nodes by type. Each type's nodes are numbered from 0."""
        return dict(self._num_nodes)

    @property
    def num_edges(self) -> dict[EdgeType, int]:
        """The number of edges by type. Each type's edge ids start at 0."""
        return {edge_type: graph.num_edges for edge_type, graph in self._graphs.items()}

    @property
    def node_attrs(self) -> Mapping[str, Attributes]:
        """`Graph.node_attrs` for each node type. Edge attributes are each edge type's graph's."""
        return MappingProxyType(self._node_attrs)

    @property
    def node_map(self) -> dict[str, Dataset] | None:
        """`Graph.node_map` for each node type."""
        return dict(self._node_map) or None

    def __getitem__(self, edge_type: EdgeType) -> Graph:
        """Return the `Graph` of an edge type, which has its edge attributes."""
        if edge_type not in self._graphs:
            raise _unknown_edge_type(edge_type, self._graphs, "the graph")
        return self._graphs[edge_type]

    def __contains__(self, edge_type: object) -> bool:
        """Return whether the graph has this edge type."""
        return edge_type in self._graphs

    def __iter__(self) -> Iterator[EdgeType]:
        """Iterate over the `edge_types`."""
        return iter(self._graphs)

    def _link_space(self, edge_type: Any) -> LinkSpace:
        if not (isinstance(edge_type, tuple) and len(edge_type) == 3):
            raise TypeError(
                f"the links need an edge_type like {self.edge_types[0]}, not {edge_type!r}"
            )
        graph = self[edge_type]
        return LinkSpace(
            num_sources=graph.num_sources,
            num_targets=graph.num_targets,
            edge_type=edge_type,
            all_edge_types=self.edge_types,
        )

    def __repr__(self) -> str:
        nodes = ", ".join(f"{count:,} {type}" for type, count in self._num_nodes.items())
        edges = ", ".join(f"{count:,} {'-'.join(type)}" for type, count in self.num_edges.items())
        return f"<spanmem.HeteroGraph of {nodes}; {edges}>"


def _build(
    edges: Mapping[EdgeType, TypedEdges],
    given_counts: Mapping[str, int],
    node_maps: Mapping[str, Dataset],
    options: GraphTensorOptions,
) -> HeteroContents:
    """Build the tensors of every edge type. All ranks call this together."""
    check_time_units({edge_type: typed.local.time_unit for edge_type, typed in edges.items()})
    node_counts = count_nodes(options.ctx, edges.values(), given_counts)
    nodes = {
        node_type: NodeTypeContents(count=count, node_map=node_maps.get(node_type))
        for node_type, count in node_counts.items()
    }
    return HeteroContents(edges=build_graphs(edges, node_counts, options), nodes=nodes)


def _column_names(arguments: Mapping[str, Any], edge_type: EdgeType) -> EdgeColumnNames:
    """Return one edge type's column names, from arguments that are each for all types or a dict."""
    names = {}
    for what, given in arguments.items():
        if not isinstance(given, Mapping):
            names[what] = given
        elif edge_type in given:
            names[what] = given[edge_type]
    return EdgeColumnNames(**names)


def _check_graphs(graphs: Mapping[EdgeType, Any], given: dict[str, int]) -> dict[str, int]:
    """Check that the graphs fit together and the ``given`` counts, and return all node counts."""
    first = next(iter(graphs.values()))
    counts: dict[str, int] = {}
    for edge_type, graph in graphs.items():
        if not isinstance(graph, Graph):
            raise TypeError(f"edge type {edge_type} needs a Graph, not {graph!r:.80}")
        graph.check_open()
        check_ranks(first.ctx, graph.ctx, f"edge type {edge_type}")
        source_type, _, target_type = edge_type
        for node_type, count in (source_type, graph.num_sources), (target_type, graph.num_targets):
            expected = counts.setdefault(node_type, given.get(node_type, count))
            if count != expected:
                raise ValueError(
                    f"edge type {edge_type} has {count:,} nodes of type {node_type!r}, but there "
                    f"are {expected:,} elsewhere; build each graph with the same num_nodes"
                )
    check_time_units({key: graph.adjacency.time_unit for key, graph in graphs.items()})
    return counts | given


def _unknown_edge_type(edge_type: object, known: Mapping[EdgeType, Any], where: str) -> KeyError:
    return KeyError(f"no edge type {edge_type!r} in {where}; it has {', '.join(map(str, known))}")


def _check_edge_types(given: Any, what: str) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by edge type, not a {type(given).__name__}")
    if not given:
        raise ValueError(f"{what} is empty; give an edge type at least, even one with no edges")
    for key in given:
        is_triple = isinstance(key, tuple) and len(key) == 3
        if not (is_triple and all(isinstance(name, str) for name in key)):
            raise TypeError(f"an edge type is like ('user', 'buys', 'item'), not {key!r}")


def _is_dict_by_node_type(given: Any) -> bool:
    return isinstance(given, Mapping) and all(isinstance(key, str) for key in given)


def _parse_num_nodes(num_nodes: Any) -> dict[str, int]:
    if num_nodes is None:
        return {}
    if not _is_dict_by_node_type(num_nodes):
        raise TypeError(f"num_nodes must be a dict by node type, not {num_nodes!r:.80}")
    return {
        node_type: check_node_count(count, f"num_nodes[{node_type!r}]")
        for node_type, count in num_nodes.items()
    }


def _check_nodes(nodes: Any, renumber: bool, given_counts: Mapping[str, int]) -> None:
    if nodes is not None and not _is_dict_by_node_type(nodes):
        raise TypeError(f"nodes must be a dict of datasets by node type, not {nodes!r:.80}")
    if renumber and given_counts:
        raise ValueError("renumber=True counts the nodes; give nodes in place of num_nodes")


def _check_arguments(
    ctx: Context,
    edges: Any,
    num_nodes: Any,
    by_edge_type: Mapping[str, Any],
    layout: str,
    location: str,
) -> tuple[dict[str, int], GraphTensorOptions]:
    """Return the given counts by node type, and the tensors' options, once all ranks agree.

    ``by_edge_type`` has the other arguments that must be None or dicts by edge type, by name.
    """

    def check() -> tuple[dict[str, int], GraphTensorOptions]:
        _check_edge_types(edges, "edges")
        for what, given in by_edge_type.items():
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(f"{what} must be a dict by edge type, not a {type(given).__name__}")
            for edge_type in given or ():
                if edge_type not in edges:
                    raise _unknown_edge_type(edge_type, edges, f"the edges, though {what} has one")
        return _parse_num_nodes(num_nodes), GraphTensorOptions.checked(ctx, layout, location)

    def describe(checked: tuple[dict[str, int], GraphTensorOptions]) -> str:
        counts, _ = checked
        return f"a {layout} graph of {list(edges)} at {location} with num_nodes={counts or None}"

    return check_consistent(ctx, check, describe)
