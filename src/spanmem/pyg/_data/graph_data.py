"""The one form in which loaders and inference see their data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch_geometric.data import HeteroData

from spanmem.graph.graph import Graph
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class GraphAttribute:
    """An attribute of the nodes or edges of one type."""

    values: Any
    """The whole attribute, with an item for each node or edge."""
    take: Callable[[torch.Tensor], Any]
    """Returns the items of some ids."""
    is_deferred: bool = False
    """Whether it cannot be prefetched, and so is taken on the caller's thread with the batch."""

    @classmethod
    def from_dist_tensor(cls, tensor: DistTensor) -> Self:
        return cls(tensor, lambda ids: tensor.gather(ids, check=False))


AttributesByType = dict[GraphType, dict[str, GraphAttribute]]
"""For each node type or edge type, its attributes by name."""

Storages = dict[GraphType, Any]
"""For each node type or edge type, PyG's storage of its attributes in a Data or a HeteroData."""


@dataclass(frozen=True)
class GraphData:
    """The graphs and attributes that batches are made from."""

    graphs: dict[GraphType, Graph]
    num_nodes: dict[GraphType, int]
    node_attrs: AttributesByType
    edge_attrs: AttributesByType
    template: Any
    """What each batch starts as a copy of. It has every type, and the graph-level attributes."""
    version: Callable[[], object]
    """Returns a value that changes once the caller's data has, so that all this is out of date."""

    @property
    def is_hetero(self) -> bool:
        return None not in self.num_nodes

    def all_attributes(self) -> list[GraphAttribute]:
        groups = [*self.node_attrs.values(), *self.edge_attrs.values()]
        return [attribute for group in groups for attribute in group.values()]

    def dist_tensors(self) -> list[DistTensor]:
        """Return the attributes that are distributed tensors."""
        all_values = [attribute.values for attribute in self.all_attributes()]
        return [values for values in all_values if isinstance(values, DistTensor)]


class ByIdentity:
    """Wraps an object, which it keeps alive, so that ``==`` compares by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def storages_of(data: Any) -> tuple[Storages, Storages]:
    """Return the storages of the nodes and of the edges. A Data has one storage for both."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), dict(data.edge_items())
    both = {None: data.stores[0]}
    return both, both
