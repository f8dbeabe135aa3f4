"""What a loader reads, whether it was given a Data, a HeteroData or stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanmem.graph.graph import Graph
from spanmem.store.tensor import DistTensor

GraphType = Any
"""A node type or an edge type. A homogeneous graph has one of each, and both are None."""


def ends_of(edge_type: GraphType) -> tuple[GraphType, GraphType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


def num_nodes_for(edge_type: GraphType, size: Sequence[int]) -> int | tuple[int, int]:
    """As `Graph.from_edges` takes it."""
    sources, targets = ends_of(edge_type)
    return max(size) if sources == targets else (size[0], size[1])


@dataclass(frozen=True)
class GraphAttribute:
    """``values`` has an item for each node or edge, and ``take`` gives those of some ids.

    One that is ``late`` is taken on the caller's thread, when the batch is asked for.
    """

    values: Any
    take: Callable[[torch.Tensor], Any]
    late: bool = False

    @classmethod
    def of(cls, tensor: DistTensor) -> "GraphAttribute":
        return cls(tensor, lambda ids: tensor.gather(ids, False))


Attributes = dict[GraphType, dict[str, GraphAttribute]]


@dataclass(frozen=True)
class GraphData:
    """Each batch starts as a copy of ``template``, which has every type and the graph-level
    attributes. ``state`` gives something else once all this is out of date.
    """

    graphs: dict[GraphType, Graph]
    counts: dict[GraphType, int]
    node_attrs: Attributes
    edge_attrs: Attributes
    template: Any
    state: Callable[[], object]

    @property
    def hetero(self) -> bool:
        return None not in self.counts

    @property
    def tensors(self) -> list[DistTensor]:
        groups = *self.node_attrs.values(), *self.edge_attrs.values()
        every = (attribute.values for group in groups for attribute in group.values())
        return [values for values in every if isinstance(values, DistTensor)]


class ByIdentity:
    """Equal only to one of the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value
