"""Turns a sampled subgraph into a batch, in two steps: all that can be prefetched, and the rest."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from spanmem.device.arrays import Array
from spanmem.pyg._data.graph_data import GraphData, Storages, storages_of
from spanmem.pyg._sampling.subgraph import TypedSubgraph

SampleStep = Callable[[slice, int], TypedSubgraph]
"""Returns the subgraph of one step, from its slice of the epoch's order and a random seed."""


class LoaderInputs(Protocol):
    """All the input nodes or links of a loader."""

    def __len__(self) -> int: ...

    def to_pyg(self) -> Any:
        """Return a copy on the host, in the form that PyG's samplers take."""

    def start_epoch(self, order: Array) -> SampleStep:
        """Return the function that samples each step. ``order`` indexes this rank's inputs."""

    def add_metadata(self, nodes: Storages, edges: Storages, metadata: Any) -> None:
        """Record in a batch's storages which inputs it is for, from its subgraph's metadata."""


class PartialBatch(NamedTuple):
    """What has been made of a batch before the user asks for it."""

    subgraph: TypedSubgraph
    batch: Any
    """None if the user's ``transform_sampler_output`` has yet to see the subgraph."""
    tensors: list[torch.Tensor]
    """All that were made for it, which may have been allocated on another stream."""


class BatchBuilder:
    """Makes a loader's batches from their subgraphs."""

    def __init__(
        self, data: GraphData, inputs: LoaderInputs, transform: Any, transform_sampler_output: Any
    ) -> None:
        self._data = data
        self._inputs = inputs
        self._transform = transform
        self._transform_sampler_output = transform_sampler_output
        self._has_deferred = any(attribute.is_deferred for attribute in data.all_attributes())

    def prepare(self, subgraph: TypedSubgraph) -> PartialBatch:
        """Do the part that runs none of the user's code. Any thread may call this."""
        if self._transform_sampler_output:
            return PartialBatch(subgraph, None, subgraph.tensors())
        batch, gathered = self._assemble(subgraph)
        return PartialBatch(subgraph, batch, subgraph.tensors() + gathered)

    def finish(self, partial: PartialBatch) -> Any:
        """Take the deferred attributes and run the user's transforms, on the user's thread."""
        subgraph, batch = partial.subgraph, partial.batch
        if self._transform_sampler_output:
            subgraph = TypedSubgraph.from_pyg(self._transform_sampler_output(subgraph.to_pyg()))
            batch, _ = self._assemble(subgraph)
        if self._has_deferred:
            nodes, edges = storages_of(batch)
            self._gather_attributes(subgraph, nodes, edges, deferred=True)
            self._inputs.add_metadata(nodes, edges, subgraph.metadata)
        return batch if self._transform is None else self._transform(batch)

    def _assemble(self, subgraph: TypedSubgraph) -> tuple[Any, list[torch.Tensor]]:
        """Return a batch with all but the deferred attributes, and the tensors gathered for it."""
        batch = copy.copy(self._data.template)
        nodes, edges = storages_of(batch)
        _set_by_type(nodes, "num_nodes", {kind: len(ids) for kind, ids in subgraph.nodes.items()})
        _set_by_type(nodes, "n_id", subgraph.nodes)
        _set_by_type(nodes, "num_sampled_nodes", subgraph.num_sampled_nodes)
        _set_by_type(edges, "edge_index", subgraph.edge_index)
        _set_by_type(edges, "e_id", subgraph.edge_ids)
        _set_by_type(edges, "num_sampled_edges", subgraph.num_sampled_edges)
        # As in PyG, the data's own n_id and e_id replace the sampler's, but its batch does not.
        gathered = self._gather_attributes(subgraph, nodes, edges, deferred=False)
        _set_by_type(nodes, "batch", subgraph.batch)
        self._inputs.add_metadata(nodes, edges, subgraph.metadata)
        return batch, gathered

    def _gather_attributes(
        self, subgraph: TypedSubgraph, nodes: Storages, edges: Storages, *, deferred: bool
    ) -> list[torch.Tensor]:
        """Put either the deferred attributes or the others into the storages, and return them."""
        gathered = []
        for storages, attributes, ids in (
            (nodes, self._data.node_attrs, subgraph.nodes),
            (edges, self._data.edge_attrs, subgraph.edge_ids),
        ):
            for kind, group in attributes.items():
                if kind not in ids:
                    continue
                for name, attribute in group.items():
                    if attribute.is_deferred == deferred:
                        rows = attribute.take(ids[kind])
                        storages[kind][name] = rows
                        gathered.append(rows)
        return gathered


def _set_by_type(storages: Storages, name: str, by_type: dict[Any, Any]) -> None:
    for kind, value in by_type.items():
        storages[kind][name] = value
