"""A sample by type, in one form for both kinds of graph, and as PyG's samplers give it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from spanmem.pyg._data.graph_data import GraphType


@dataclass
class TypedSubgraph:
    """All but ``nodes`` and ``edge_index`` may lack a type. ``metadata`` is PyG's."""

    nodes: dict[GraphType, torch.Tensor]
    edge_index: dict[GraphType, torch.Tensor]
    edge_ids: dict[GraphType, torch.Tensor]
    batch: dict[GraphType, torch.Tensor]
    num_sampled_nodes: dict[GraphType, list[int]]
    num_sampled_edges: dict[GraphType, list[int]]
    metadata: tuple[Any, ...] = ()

    @classmethod
    def of(cls, hetero: bool, *fields: Any) -> "TypedSubgraph":
        """From a value or None for each field, or for a heterogeneous graph a dict or None."""
        groups: list[Any] = [field or {} if hetero else {None: field} for field in fields]
        kept: list[Any] = [{k: v for k, v in group.items() if v is not None} for group in groups]
        return cls(*kept)

    @classmethod
    def from_pyg(cls, out: Any) -> "TypedSubgraph":
        if not isinstance(out, SamplerOutput | HeteroSamplerOutput):
            raise TypeError(f"transform_sampler_output must give a sampler output, not {out!r:.80}")
        if hetero := isinstance(out, HeteroSamplerOutput):
            edge_index = {kind: torch.stack([row, out.col[kind]]) for kind, row in out.row.items()}
        else:
            edge_index = torch.stack([out.row, out.col])
        counts = out.num_sampled_nodes, out.num_sampled_edges
        subgraph = cls.of(hetero, out.node, edge_index, out.edge, out.batch, *counts)
        subgraph.metadata = out.metadata
        return subgraph

    def to_pyg(self) -> Any:
        fields: dict[str, dict[GraphType, Any]] = {
            "node": self.nodes,
            "row": {kind: edges[0] for kind, edges in self.edge_index.items()},
            "col": {kind: edges[1] for kind, edges in self.edge_index.items()},
            "edge": {kind: self.edge_ids.get(kind) for kind in self.edge_index},
            "batch": self.batch,
            "num_sampled_nodes": self.num_sampled_nodes,
            "num_sampled_edges": self.num_sampled_edges,
        }
        if None in self.nodes:
            plain = {name: field.get(None) for name, field in fields.items()}
            return SamplerOutput(**plain, metadata=self.metadata)
        # PyG reads the edges' fields even if there are no edge types.
        required = "row", "col", "edge"
        typed = {
            name: field or ({} if name in required else None) for name, field in fields.items()
        }
        return HeteroSamplerOutput(**typed, metadata=self.metadata)

    @property
    def tensors(self) -> list[torch.Tensor]:
        groups = self.nodes, self.edge_index, self.edge_ids, self.batch
        found = [tensor for group in groups for tensor in group.values()]
        return found + [tensor for tensor in self.metadata if tensor is not None]
