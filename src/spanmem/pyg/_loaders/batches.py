"""Makes a batch: all that can be done ahead of need, and then the rest."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from spanmem.device.arrays import Array
from spanmem.pyg._data.from_data import stores_of
from spanmem.pyg._data.graph_data import GraphData, GraphType
from spanmem.pyg._sampling.subgraph import TypedSubgraph

SampleStep = Callable[[slice, int], TypedSubgraph]
"""Gives the subgraph for a part of an epoch's order, and a seed."""


class LoaderInputs(Protocol):
    """The nodes or links of a loader, all of them."""

    def __len__(self) -> int: ...

    def to_pyg(self) -> Any:
        """Return a copy on the host, in the form that PyG's samplers take."""

    def epoch(self, order: Array) -> SampleStep:
        """``order`` has the places of this rank's inputs."""

    def label(
        self, nodes: dict[GraphType, Any], edges: dict[GraphType, Any], metadata: Any
    ) -> None:
        """Say in a batch's storages which inputs it is for."""


class PartialBatch(NamedTuple):
    """``tensors`` are all that were made for it."""

    subgraph: TypedSubgraph
    batch: Any
    tensors: list[torch.Tensor]


class BatchBuilder:
    def __init__(
        self, contents: GraphData, inputs: LoaderInputs, transform: Any, transform_sample: Any
    ) -> None:
        self._contents, self._inputs = contents, inputs
        self._transform, self._transform_sample = transform, transform_sample
        groups = *contents.node_attrs.values(), *contents.edge_attrs.values()
        self._any_late = any(attribute.late for group in groups for attribute in group.values())

    def draft(self, subgraph: TypedSubgraph) -> PartialBatch:
        """On any thread. It runs none of the user's code."""
        if self._transform_sample:
            return PartialBatch(subgraph, None, subgraph.tensors)
        batch, rows = self._assemble(subgraph)
        return PartialBatch(subgraph, batch, subgraph.tensors + rows)

    def finish(self, draft: PartialBatch) -> Any:
        """On the caller's thread."""
        subgraph, batch, _ = draft
        if self._transform_sample:
            subgraph = TypedSubgraph.from_pyg(self._transform_sample(subgraph.to_pyg()))
            batch, _ = self._assemble(subgraph)
        if self._any_late:
            nodes, edges = stores_of(batch)
            self._gather(subgraph, nodes, edges, late=True)
            self._inputs.label(nodes, edges, subgraph.metadata)
        return batch if self._transform is None else self._transform(batch)

    def _assemble(self, subgraph: TypedSubgraph) -> tuple[Any, list[torch.Tensor]]:
        batch = copy.copy(self._contents.template)
        nodes, edges = stores_of(batch)
        for stores, name, values in (
            (nodes, "num_nodes", {kind: len(ids) for kind, ids in subgraph.nodes.items()}),
            (nodes, "n_id", subgraph.nodes),
            (nodes, "num_sampled_nodes", subgraph.num_sampled_nodes),
            (edges, "edge_index", subgraph.edge_index),
            (edges, "e_id", subgraph.edge_ids),
            (edges, "num_sampled_edges", subgraph.num_sampled_edges),
        ):
            for kind, value in values.items():
                stores[kind][name] = value
        # As in PyG, the data's own n_id and e_id win, and its batch does not.
        rows = self._gather(subgraph, nodes, edges, late=False)
        for kind, value in subgraph.batch.items():
            nodes[kind]["batch"] = value
        self._inputs.label(nodes, edges, subgraph.metadata)
        return batch, rows

    def _gather(
        self,
        subgraph: TypedSubgraph,
        nodes: dict[GraphType, Any],
        edges: dict[GraphType, Any],
        *,
        late: bool,
    ) -> list[torch.Tensor]:
        found = []
        for stores, groups, ids in (
            (nodes, self._contents.node_attrs, subgraph.nodes),
            (edges, self._contents.edge_attrs, subgraph.edge_ids),
        ):
            for kind, group in groups.items():
                for name, attribute in group.items() if kind in ids else ():
                    if attribute.late == late:
                        stores[kind][name] = rows = attribute.take(ids[kind])
                        found.append(rows)
        return found
