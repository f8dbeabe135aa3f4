"""Either kind of graph as numbered types of nodes and edges, and how kernels reach them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from spanmem.graph.sampling.kernels.structs import CsrEdges, EdgeColumn, SampleFault
from spanmem.graph.storage.adjacency import Adjacency, EdgeType
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class EdgeRelation:
    """``source`` and ``target`` number the node types."""

    adjacency: Adjacency
    source: int
    target: int
    name: EdgeType | None = None

    def error(self, fault: SampleFault, node: int) -> Exception:
        """For what kernels found at a target. Only a caller's own tensors can be so."""
        whose, edges = f"node {node:,}{f' in {self.name}' if self.name else ''}", self.adjacency
        if fault is SampleFault.OFFSETS:
            return ValueError(
                f"the offsets of {whose} are wrong; they must rise, from 0 to at most "
                f"{len(edges.neighbours):,}"
            )
        if fault is SampleFault.NEIGHBOUR:
            return IndexError(
                f"{whose} has a neighbour that is negative, or not below {edges.sources:,}"
            )
        if fault is SampleFault.WEIGHT:
            return ValueError(f"{whose} has an edge whose weight is negative, infinite or NaN")
        return ValueError(f"{whose} has 2**32 edges or more, too many to draw by weight or time")


@dataclass(frozen=True)
class GraphTopology:
    """``counts`` is by node type, and so is ``names`` if the graph is heterogeneous.

    Otherwise the sources' type is the first and the targets' the last.
    """

    counts: list[int]
    relations: list[EdgeRelation]
    names: list[str] | None = None

    @classmethod
    def plain(cls, adjacency: Adjacency, bipartite: bool) -> Self:
        counts = [adjacency.sources, adjacency.targets][: 1 + bipartite]
        return cls(counts, [EdgeRelation(adjacency, 0, len(counts) - 1)])

    @classmethod
    def typed(cls, adjacencies: Mapping[EdgeType, Adjacency], counts: Mapping[str, int]) -> Self:
        names = list(counts)
        relations = [
            EdgeRelation(adjacency, names.index(name[0]), names.index(name[2]), name)
            for name, adjacency in adjacencies.items()
        ]
        return cls(list(counts.values()), relations, names)

    @property
    def tensors(self) -> list[DistTensor]:
        return [tensor for relation in self.relations for tensor in relation.adjacency.tensors]

    def seed_error(self, kind: int, seed: int) -> IndexError:
        nodes = f"nodes of type {self.names[kind]!r}" if self.names else "nodes"
        return IndexError(f"seed {seed:,} is not one of the graph's {self.counts[kind]:,} {nodes}")


def edges_of(given: Adjacency, weights: EdgeColumn, times: EdgeColumn) -> CsrEdges:
    """With only what decides the draws."""
    real = given.times is not None and given.times.numpy_dtype.kind == "f"
    sizes = len(given.neighbours), given.targets, given.sources
    return CsrEdges(*sizes, weights=weights, times=times, real_times=int(real))


def column_of(tensor: DistTensor | None, rows: StridedRows | None = None) -> EdgeColumn:
    """By default over all its rows, which kernels must be able to reach."""
    if tensor is None:
        return EdgeColumn()
    rows = rows or tensor._column().reader.direct
    assert rows is not None
    return EdgeColumn(rows, tensor.window.rows.start)
