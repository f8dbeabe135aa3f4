"""Describes either kind of graph to the sampler, as numbered types of nodes and edges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from spanmem.graph.sampling.kernels.structs import CsrEdges, EdgeColumn, SampleFault
from spanmem.graph.storage.adjacency import Adjacency, EdgeType
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class EdgeRelation:
    """The edges of one type, with the numbers of the node types at their two ends."""

    adjacency: Adjacency
    source_type: int
    target_type: int
    name: EdgeType | None = None

    def error(self, fault: SampleFault, node: int) -> Exception:
        """Return the error for a fault that kernels found among the edges into ``node``.

        Bad values can come only from the tensors of `Graph.from_csr`, which are not checked.
        """
        where = f"node {node:,} in {self.name}" if self.name else f"node {node:,}"
        if fault is SampleFault.OFFSETS:
            return ValueError(
                f"the offsets of {where} are wrong; they must rise, from 0 to at most "
                f"{len(self.adjacency.neighbours):,}"
            )
        if fault is SampleFault.NEIGHBOUR:
            return IndexError(
                f"{where} has a neighbour that is negative, or not below "
                f"{self.adjacency.num_sources:,}"
            )
        if fault is SampleFault.WEIGHT:
            return ValueError(f"{where} has an edge whose weight is negative, infinite or NaN")
        return ValueError(f"{where} has 2**32 edges or more, too many to draw by weight or time")


@dataclass(frozen=True)
class GraphTopology:
    """A graph's node types and edge types, each numbered from 0.

    A `Graph` has one edge type. Its sources are of the first node type and its targets of the last,
    which is the same one unless it is bipartite.
    """

    node_counts: list[int]
    relations: list[EdgeRelation]
    node_types: list[str] | None = None
    """The names of a `HeteroGraph`'s node types, or None for a `Graph`."""

    @classmethod
    def homogeneous(cls, adjacency: Adjacency, is_bipartite: bool) -> Self:
        """Describe a `Graph`."""
        counts = [adjacency.num_sources]
        if is_bipartite:
            counts.append(adjacency.num_targets)
        return cls(counts, [EdgeRelation(adjacency, source_type=0, target_type=len(counts) - 1)])

    @classmethod
    def heterogeneous(
        cls, adjacencies: Mapping[EdgeType, Adjacency], node_counts: Mapping[str, int]
    ) -> Self:
        """Describe a `HeteroGraph`."""
        node_types = list(node_counts)
        relations = [
            EdgeRelation(
                adjacency,
                source_type=node_types.index(name[0]),
                target_type=node_types.index(name[2]),
                name=name,
            )
            for name, adjacency in adjacencies.items()
        ]
        return cls(list(node_counts.values()), relations, node_types)

    @property
    def tensors(self) -> list[DistTensor]:
        return [tensor for relation in self.relations for tensor in relation.adjacency.tensors]

    @property
    def edge_types(self) -> list[EdgeType | None]:
        return [relation.name for relation in self.relations]

    def by_node_type(self, values: Sequence[Any] | None, of_targets: bool = False) -> Any:
        """Turn a value for each node type into a field of a result. None stays None.

        That is a dict for a `HeteroGraph`. For a `Graph` it is the sources' value, or the targets'.
        """
        if values is None:
            return None
        if self.node_types is None:
            return values[-1] if of_targets else values[0]
        return dict(zip(self.node_types, values, strict=True))

    def by_edge_type(self, values: Sequence[Any] | None) -> Any:
        """Turn a value for each edge type into a field of a result, as `by_node_type` does."""
        if values is None:
            return None
        if self.node_types is None:
            return values[0]
        return dict(zip(self.edge_types, values, strict=True))


def check_dict_by_type(given: Any, known: list[Any], what: str, kind: str) -> Mapping[Any, Any]:
    """Return an argument that must be a dict by ``known`` types, of ``kind`` "node" or "edge"."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by {kind} type, not a {type(given).__name__}")
    for name in given:
        if name not in known:
            raise KeyError(
                f"{what} has {kind} type {name!r}, but the graph has {', '.join(map(repr, known))}"
            )
    return given


def csr_edges(adjacency: Adjacency, **columns: EdgeColumn) -> CsrEdges:
    """Describe an adjacency to the kernels, with only those ``columns`` that they may read."""
    times = adjacency.times
    return CsrEdges(
        num_edges=len(adjacency.neighbours),
        num_targets=adjacency.num_targets,
        num_sources=adjacency.num_sources,
        float_times=int(times is not None and times.numpy_dtype.kind == "f"),
        **columns,
    )


def edge_column(tensor: DistTensor | None, rows: StridedRows | None = None) -> EdgeColumn:
    """Describe a tensor to the kernels: by default all its rows, which they must reach."""
    if tensor is None:
        return EdgeColumn()
    rows = rows or tensor.column().reader.direct
    assert rows is not None
    return EdgeColumn(rows=rows, shift=tensor.window.rows.start)
