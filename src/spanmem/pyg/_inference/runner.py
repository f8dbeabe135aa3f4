"""Runs one layer over all of a graph's nodes, after trying it on a few small batches."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.pyg._conversion.dist_tensors import write_rows
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._inference.features import FeatureReaders
from spanmem.pyg._inference.layers import Layer
from spanmem.pyg._inference.receptive_field import ReceptiveField, receptive_field, traced_modules
from spanmem.pyg._sampling.options import SamplerOptions
from spanmem.pyg._sampling.sampler import SubgraphSampler
from spanmem.pyg._sampling.subgraph import TensorsByType, TypedSubgraph
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of

_PROBE_FANOUT = 8


@dataclass(frozen=True)
class LayerRunner:
    """Runs a layer over all the nodes in ``steps`` batches a rank. All ranks call it together."""

    ctx: Context
    data: GraphData
    resources: LoaderResources
    steps: int
    edge_attrs: Sequence[str]
    tensor_options: dict[str, Any]

    def trace(
        self, layer: Layer, readers: FeatureReaders, seeds: TensorsByType, hops: int | None
    ) -> ReceptiveField:
        """Run the layer on one small batch, to check its modules and learn how far they read."""
        modules = []

        def traced(*arguments: Any) -> Any:
            with traced_modules() as called:
                rows = layer(*arguments)
            modules.extend(called)
            return rows

        self._apply(traced, self._sampler([_PROBE_FANOUT]), readers, seeds)
        return check_consistent(self.ctx, lambda: receptive_field(modules, hops), str)

    def check_field(
        self,
        number: int,
        layer: Layer,
        field: ReceptiveField,
        readers: FeatureReaders,
        probes: list[TensorsByType],
    ) -> None:
        """Refuse a layer whose rows change when a batch gains a hop and changes its order."""
        fanouts = [_PROBE_FANOUT] * field.hops
        sampler = self._sampler(fanouts)
        deeper_sampler = self._sampler([*fanouts, 2])
        differs = False
        for seeds in probes:
            rows = self._apply(layer, sampler, readers, seeds, field.last_hop_for_degrees)
            # A node gets the same neighbours in a hop, wherever it is in the batch.
            flipped = {node_type: ids.flip(0) for node_type, ids in seeds.items()}
            deeper = self._apply(layer, deeper_sampler, readers, flipped)
            differs |= any(
                _differ(part, deeper[node_type].flip(0)) for node_type, part in rows.items()
            )
        if any(all_gather(differs, self.ctx)):
            raise ValueError(
                f"layer {number} gives a node other rows when the batch reaches beyond "
                f"{field.hops} hop(s), so it would differ from a full pass. If it reads further, "
                "or its neighbours' degrees, give a larger hops=. It cannot drop out, cache its "
                "edges, or normalise over the graph's nodes"
            )

    def run(
        self, layer: Layer, field: ReceptiveField, readers: FeatureReaders
    ) -> dict[GraphType, DistTensor]:
        """Return new tensors with the layer's output for all nodes. The caller owns them."""
        sampler = self._sampler([-1] * field.hops)
        outputs: dict[GraphType, DistTensor] = {}
        with contextlib.ExitStack() as on_error:
            for step in range(self.steps):
                seeds = self._seeds(step)
                rows = self._apply(layer, sampler, readers, seeds, field.last_hop_for_degrees)
                if step == 0:
                    for node_type, part in rows.items():
                        shape = self.data.num_nodes[node_type], *part.shape[1:]
                        tensor = DistTensor(shape, part.dtype, ctx=self.ctx, **self.tensor_options)
                        outputs[node_type] = on_error.enter_context(tensor)
                for node_type, tensor in outputs.items():
                    write_rows(tensor, seeds[node_type], rows[node_type])
            on_error.pop_all()
        return outputs

    def _sampler(self, fanouts: list[int]) -> SubgraphSampler:
        return SubgraphSampler(self.ctx, self.data, SamplerOptions(fanouts), self.resources)

    def _seeds(self, step: int) -> TensorsByType:
        """Return some nodes of each type. Node 0 stands in for none, which a layer may refuse."""
        seeds = {}
        batch_number = self.ctx.rank * self.steps + step
        for node_type, count in self.data.num_nodes.items():
            own = even_share(count, batch_number, self.ctx.size * self.steps)
            own = own or range(min(count, 1))
            seeds[node_type] = torch.arange(own.start, own.stop, device=device_of(self.ctx))
        return seeds

    def _apply(
        self,
        layer: Layer,
        sampler: SubgraphSampler,
        readers: FeatureReaders,
        seeds: TensorsByType,
        merge_last_hop: bool = False,
    ) -> TensorsByType:
        """Return the layer's rows for the seeds, of each type for which it gives any."""
        subgraph = sampler.sample(seeds, times=None, random_seed=0)
        if merge_last_hop:
            _merge_last_hop(subgraph)
        arguments = [
            {node_type: read(subgraph.nodes[node_type]) for node_type, read in readers.items()},
            subgraph.edge_index,
        ]
        for name in self.edge_attrs:
            by_type = {}
            for edge_type, attributes in self.data.edge_attrs.items():
                if name in attributes:
                    by_type[edge_type] = attributes[name].take(subgraph.edge_ids[edge_type])
            arguments.append(by_type)

        def call() -> TensorsByType:
            if self.data.is_hetero:
                rows = layer(*arguments)
            else:
                rows = {None: layer(*(argument[None] for argument in arguments))}
            _check_rows(rows, subgraph.nodes)
            return {
                node_type: rows[node_type][: len(ids)]
                for node_type, ids in seeds.items()
                if node_type in rows
            }

        return on_all_ranks(self.ctx, call)


def _merge_last_hop(subgraph: TypedSubgraph) -> None:
    """Let the first node that the last hop added stand for all of those, in place.

    Every other node keeps its degree, and the features of the merged ones need not be read.
    """
    stand_ins = {
        node_type: sum(by_hop[:-1]) for node_type, by_hop in subgraph.num_sampled_nodes.items()
    }
    for node_type, stand_in in stand_ins.items():
        subgraph.nodes[node_type] = subgraph.nodes[node_type][: stand_in + 1]
    for edge_type, edge_index in subgraph.edge_index.items():
        source_type, _ = endpoint_types(edge_type)
        edge_index[0].clamp_(max=stand_ins[source_type])


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether two results differ by more than rounding can, even under autocast."""
    rounding = 8 * torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    first, second = first.float(), second.float()
    return bool((first - second).norm() > max(0.01, rounding) * first.norm())


def _check_rows(rows: Any, nodes: TensorsByType) -> None:
    if not isinstance(rows, Mapping):
        raise TypeError(f"a layer must give a dict by node type, not {rows!r:.80}")
    for node_type, part in rows.items():
        if node_type not in nodes:
            raise KeyError(
                f"a layer gave rows for {node_type!r}, but the node types are {list(nodes)}"
            )
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"a layer must give a tensor, not {part!r:.80}")
        if part.shape[:1] != (len(nodes[node_type]),):
            raise ValueError(
                f"a layer must give a row for each of its {len(nodes[node_type]):,} nodes, but "
                f"gave shape {tuple(part.shape)}"
            )
