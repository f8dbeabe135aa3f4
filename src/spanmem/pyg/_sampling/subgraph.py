"""A sampled subgraph, in one form for homogeneous and heterogeneous graphs."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from spanmem.pyg._conversion.graph_types import GraphType

TensorsByType = dict[GraphType, torch.Tensor]


@dataclass
class TypedSubgraph:
    """The fields of PyG's sampler output, each by type.

    All but ``nodes`` and ``edge_index`` may lack a type. ``metadata`` is PyG's.
    """

    nodes: TensorsByType
    edge_index: TensorsByType = field(default_factory=dict)
    edge_ids: TensorsByType = field(default_factory=dict)
    batch: TensorsByType = field(default_factory=dict)
    num_sampled_nodes: dict[GraphType, list[int]] = field(default_factory=dict)
    num_sampled_edges: dict[GraphType, list[int]] = field(default_factory=dict)
    metadata: tuple[Any, ...] = ()

    @classmethod
    def from_fields(cls, is_hetero: bool, **fields: Any) -> Self:
        """Make one from a value or None for each field, or a dict or None if ``is_hetero``."""
        typed: dict[str, Any] = {}
        for name, given in fields.items():
            by_type = (given or {}) if is_hetero else {None: given}
            typed[name] = {kind: value for kind, value in by_type.items() if value is not None}
        return cls(**typed)

    @classmethod
    def from_pyg(cls, out: Any) -> Self:
        if not isinstance(out, SamplerOutput | HeteroSamplerOutput):
            raise TypeError(f"transform_sampler_output must give a sampler output, not {out!r:.80}")
        is_hetero = isinstance(out, HeteroSamplerOutput)
        if is_hetero:
            edge_index = {kind: torch.stack([row, out.col[kind]]) for kind, row in out.row.items()}
        else:
            edge_index = torch.stack([out.row, out.col])
        subgraph = cls.from_fields(
            is_hetero,
            nodes=out.node,
            edge_index=edge_index,
            edge_ids=out.edge,
            batch=out.batch,
            num_sampled_nodes=out.num_sampled_nodes,
            num_sampled_edges=out.num_sampled_edges,
        )
        subgraph.metadata = out.metadata
        return subgraph

    def to_pyg(self) -> Any:
        """Return PyG's ``SamplerOutput`` or ``HeteroSamplerOutput``, on the same memory."""
        # PyG reads the edges' fields even if there are no edge types.
        required: dict[str, dict[GraphType, Any]] = {
            "node": self.nodes,
            "row": {kind: edges[0] for kind, edges in self.edge_index.items()},
            "col": {kind: edges[1] for kind, edges in self.edge_index.items()},
            "edge": {kind: self.edge_ids.get(kind) for kind in self.edge_index},
        }
        optional: dict[str, dict[GraphType, Any]] = {
            "batch": self.batch,
            "num_sampled_nodes": self.num_sampled_nodes,
            "num_sampled_edges": self.num_sampled_edges,
        }
        if None in self.nodes:
            fields = {name: by_type.get(None) for name, by_type in (required | optional).items()}
            return SamplerOutput(**fields, metadata=self.metadata)
        fields = {name: by_type or None for name, by_type in optional.items()}
        return HeteroSamplerOutput(**required, **fields, metadata=self.metadata)

    def tensors(self) -> list[torch.Tensor]:
        """Return every tensor that it holds."""
        fields = self.nodes, self.edge_index, self.edge_ids, self.batch
        found = [tensor for by_type in fields for tensor in by_type.values()]
        return found + [tensor for tensor in self.metadata if tensor is not None]
