"""Either kind of graph as numbered types of nodes and edges, and how kernels reach them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from spanmem.graph.adjacency import Adjacency, EdgeType
from spanmem.graph.sampling.structs import Column, Edges, Fault
from spanmem.store.rows import Rows
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class Relation:
    """``source`` and ``target`` number the node types."""

    adjacency: Adjacency
    source: int
    target: int
    name: EdgeType | None = None

    def error(self, fault: Fault, node: int) -> Exception:
        """For what kernels found at a target. Only a caller's own tensors can be so."""
        whose, edges = f"node {node:,}{f' in {self.name}' if self.name else ''}", self.adjacency
        if fault is Fault.OFFSETS:
            return ValueError(
                f"the offsets of {whose} are wrong; they must rise, from 0 to at most "
                f"{len(edges.neighbours):,}"
            )
        if fault is Fault.NEIGHBOUR:
            return IndexError(
                f"{whose} has a neighbour that is negative, or not below {edges.sources:,}"
            )
        if fault is Fault.WEIGHT:
            return ValueError(f"{whose} has an edge whose weight is negative, infinite or NaN")
        return ValueError(f"{whose} has 2**32 edges or more, too many to draw by weight or time")


@dataclass(frozen=True)
class Topology:
    """``counts`` is by node type, and so is ``names`` if the graph is heterogeneous.

    Otherwise the sources' type is the first and the targets' the last.
    """

    counts: list[int]
    relations: list[Relation]
    names: list[str] | None = None

    @classmethod
    def plain(cls, adjacency: Adjacency, bipartite: bool) -> Self:
        counts = [adjacency.sources, adjacency.targets][: 1 + bipartite]
        return cls(counts, [Relation(adjacency, 0, len(counts) - 1)])

    @classmethod
    def typed(cls, adjacencies: Mapping[EdgeType, Adjacency], counts: Mapping[str, int]) -> Self:
        names = list(counts)
        relations = [
            Relation(adjacency, names.index(name[0]), names.index(name[2]), name)
            for name, adjacency in adjacencies.items()
        ]
        return cls(list(counts.values()), relations, names)

    @property
    def tensors(self) -> list[DistTensor]:
        return [tensor for relation in self.relations for tensor in relation.adjacency.tensors]

    def seed_error(self, kind: int, seed: int) -> IndexError:
        nodes = f"nodes of type {self.names[kind]!r}" if self.names else "nodes"
        return IndexError(f"seed {seed:,} is not one of the graph's {self.counts[kind]:,} {nodes}")


def edges_of(given: Adjacency, weights: Column, times: Column) -> Edges:
    """With only what decides the draws."""
    real = given.times is not None and given.times._dtype.kind == "f"
    sizes = len(given.neighbours), given.targets, given.sources
    return Edges(*sizes, weights=weights, times=times, real_times=int(real))


def column_of(tensor: DistTensor | None, rows: Rows | None = None) -> Column:
    """By default over all its rows, which kernels must be able to reach."""
    if tensor is None:
        return Column()
    rows = rows or tensor._column().reader.direct
    assert rows is not None
    return Column(rows, tensor._window.rows.start)
