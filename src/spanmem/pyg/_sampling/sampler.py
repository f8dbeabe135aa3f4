"""Samples the subgraph around some seeds, as a loader's arguments ask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._conversion.dist_tensors import dist_tensor_from_rows
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._sampling.exclusion import ExcludedLinks, remove_links
from spanmem.pyg._sampling.induced import edges_among
from spanmem.pyg._sampling.options import SamplerOptions, resolve_options
from spanmem.pyg._sampling.subgraph import TensorsByType, TypedSubgraph
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of


class SubgraphSampler:
    """Samples subgraphs of a `GraphData`. All ranks make one together.

    Whatever it builds, such as a graph with weights or times, is added to ``resources``.
    """

    def __init__(
        self, ctx: Context, data: GraphData, options: SamplerOptions, resources: LoaderResources
    ) -> None:
        resolved = check_consistent(ctx, lambda: resolve_options(data, options), str)
        self._ctx = ctx
        self._is_hetero = data.is_hetero
        self._num_nodes = data.num_nodes
        self._fanouts = resolved.fanouts
        self._subgraph_type = resolved.subgraph_type
        self.is_temporal = options.time_attr is not None
        self.is_disjoint = options.is_disjoint

        weights = _flatten_each(resolved.weights, resources)
        edge_times = _flatten_each(resolved.edge_times, resources)
        self.node_times = _flatten_each(resolved.node_times, resources)
        """The times of each node type that has any."""
        self._graphs = {}
        for edge_type, graph in data.graphs.items():
            source_type, _ = endpoint_types(edge_type)
            if edge_type in weights:
                graph = resources.own(graph.with_weights(weights[edge_type]))
            if edge_type in edge_times:
                graph = resources.own(graph.with_times(edge_times[edge_type]))
            elif source_type in self.node_times:
                graph = resources.own(graph.with_times(self.node_times[source_type], of="sources"))
            self._graphs[edge_type] = graph
        self._graph: Graph | HeteroGraph | None = self._graphs.get(None)
        if self._is_hetero and self._graphs:
            self._graph = resources.own(HeteroGraph(self._graphs, data.num_nodes))

        self.process_group: ProcessGroup | None = None
        """The group on which sampling makes collective calls, or None if it makes none."""
        self._tensor_locks = []
        if self._graph is not None and not self._graph.sampler.needs_no_other_rank:
            self.process_group = self._graph.ctx.process_group
            self._tensor_locks = [tensor.backend.lock for tensor in self._graph.sampler.tensors]

        strategy = options.temporal_strategy
        if strategy == "last" and not self.is_temporal:
            strategy = "uniform"
        self._sample_options: dict[str, Any] = {
            "weighted": options.weight_attr is not None,
            "replace": bool(options.replace),
            "disjoint": self.is_disjoint,
            "temporal_strategy": strategy,
            "strict_time": resolved.strict_time,
            "time_window": options.time_window,
        }
        self.check_arguments()

    def check_arguments(self, excluded: ExcludedLinks | None = None) -> None:
        """Sample around no seeds, so that bad arguments raise now. All ranks call this."""
        any_type = next(iter(self._num_nodes))
        no_seeds = {any_type: torch.arange(0, device=device_of(self._ctx))}
        times = no_seeds if self.is_temporal else None
        check_consistent(
            self._ctx, lambda: self._sample_directional(no_seeds, times, 0, excluded, check=True)
        )

    def times_of(self, node_type: GraphType, ids: torch.Tensor) -> torch.Tensor:
        """Return the times of some nodes, on the host. All ranks call this together."""
        times = self.node_times[node_type]
        return times.gather(ids) if isinstance(times, DistTensor) else times.cpu()[ids]

    def sample(
        self,
        seeds: TensorsByType,
        times: TensorsByType | None,
        random_seed: int,
        excluded: ExcludedLinks | None = None,
    ) -> TypedSubgraph:
        """Return the subgraph around seeds that are on the rank's device, and known to be in range.

        The ranks of `process_group` call this together, if there is one.
        """
        group = self.process_group
        with self._keep_graph_open(group) if group else nullcontext():
            subgraph = self._sample_directional(seeds, times, random_seed, excluded, check=False)
            if self._subgraph_type == "directional":
                return subgraph
            if self._subgraph_type == "induced":
                subgraph = self._induced_subgraph(subgraph.nodes)
        if self._subgraph_type == "bidirectional":
            subgraph = TypedSubgraph.from_pyg(subgraph.to_pyg().to_bidirectional())
        # Both kinds add edges to those that were sampled, and so may bring a link back.
        remove_links(subgraph, excluded or {})
        return subgraph

    @contextmanager
    def _keep_graph_open(self, group: ProcessGroup) -> Iterator[None]:
        """Hold off any close of the graph, since other ranks rely on this one to finish."""
        group.prefetch.wait_for_collective_tasks()
        with ExitStack() as held:
            for lock in self._tensor_locks:
                held.enter_context(lock)
            yield

    def _induced_subgraph(self, nodes: TensorsByType) -> TypedSubgraph:
        subgraph = TypedSubgraph(nodes)
        for edge_type, graph in self._graphs.items():
            source_type, target_type = endpoint_types(edge_type)
            edge_index, edge_ids = edges_among(graph, nodes[source_type], nodes[target_type])
            subgraph.edge_index[edge_type] = edge_index
            subgraph.edge_ids[edge_type] = edge_ids
        return subgraph

    def _sample_directional(
        self, seeds: Any, times: Any, random_seed: int, excluded: Any, *, check: bool
    ) -> TypedSubgraph:
        if self._graph is None:
            return self._subgraph_of_seeds(seeds)
        if not self._is_hetero:
            # A homogeneous graph's sampler takes the values of its one type, without the dicts.
            seeds = seeds[None]
            times = times[None] if times else None
            excluded = excluded[None] if excluded else None
        sample = self._graph.sample(
            seeds,
            self._fanouts,
            random_seed,
            seed_times=times,
            exclude_links=excluded,
            check=check,
            **self._sample_options,
        )
        return TypedSubgraph.from_fields(
            self._is_hetero,
            nodes=sample.nodes,
            edge_index=sample.edge_index,
            edge_ids=sample.edge_ids,
            batch=sample.batch,
            num_sampled_nodes=sample.num_sampled_nodes,
            num_sampled_edges=sample.num_sampled_edges,
        )

    def _subgraph_of_seeds(self, seeds: TensorsByType) -> TypedSubgraph:
        """Return the sample of a graph that has no edge types."""
        empty = next(iter(seeds.values()))[:0]
        nodes = {node_type: seeds.get(node_type, empty).clone() for node_type in self._num_nodes}
        empty_hops = [0] * len(self._fanouts)
        counts = {node_type: [len(ids), *empty_hops] for node_type, ids in nodes.items()}
        batch = {}
        if self.is_disjoint:
            sizes = [len(ids) for ids in seeds.values()]
            seed_numbers = torch.arange(sum(sizes), device=empty.device).split(sizes)
            batch = dict.fromkeys(nodes, empty) | dict(zip(seeds, seed_numbers, strict=True))
        return TypedSubgraph(nodes, batch=batch, num_sampled_nodes=counts)


def _flatten_each(
    by_type: dict[GraphType, Any], resources: LoaderResources
) -> dict[GraphType, Any]:
    return {kind: _flatten(values, resources) for kind, values in by_type.items()}


def _flatten(values: Any, resources: LoaderResources) -> Any:
    """Return times or weights of shape (N, 1) in one dimension. All ranks call this together."""
    if values.shape[1:] != (1,):
        return values
    if not isinstance(values, DistTensor):
        return values[:, 0]
    own = torch.arange(values.local_range.start, values.local_range.stop)
    flat = dist_tensor_from_rows(values.ctx, len(values), own, values.gather(own)[:, 0])
    return resources.own(flat)
