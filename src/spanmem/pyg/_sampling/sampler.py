"""Draws the subgraph around some seeds, as a loader's arguments ask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.context import Context
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._conversion.dist_tensors import written
from spanmem.pyg._data.graph_data import GraphData, GraphType, ends_of
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._sampling.exclusion import Excluded, remove_links
from spanmem.pyg._sampling.induced import edges_among
from spanmem.pyg._sampling.options import SamplerOptions, checked
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of

Seeds = dict[GraphType, torch.Tensor]


class SubgraphSampler:
    """All ranks make one together.

    ``node_times`` has the times of each type of node with any. ``team`` is the one on which a draw
    makes collective calls, or None.
    """

    def __init__(
        self, ctx: Context, contents: GraphData, wishes: SamplerOptions, holdings: LoaderResources
    ):
        self.temporal, self.disjoint = wishes.time_attr is not None, wishes.keeps_seeds_apart
        self._ctx, self._hetero = ctx, contents.hetero

        found = check_consistent(ctx, lambda: checked(contents, wishes), str)
        self._fanouts, self._type, self._counts = found.fanouts, found.type, contents.counts
        weights, edge_times, self.node_times = (
            {kind: _flat(values, holdings) for kind, values in group.items()}
            for group in (found.weights, found.edge_times, found.node_times)
        )
        self._graphs = graphs = dict(contents.graphs)
        for kind in graphs:
            if kind in weights:
                graphs[kind] = holdings.own(graphs[kind].with_weights(weights[kind]))
            if kind in edge_times:
                graphs[kind] = holdings.own(graphs[kind].with_times(edge_times[kind]))
            elif (times := self.node_times.get(ends_of(kind)[0])) is not None:
                graphs[kind] = holdings.own(graphs[kind].with_times(times, of="sources"))
        self._graph: Graph | HeteroGraph | None = graphs.get(None)
        if self._hetero and graphs:
            self._graph = holdings.own(HeteroGraph(graphs, contents.counts))
        self.team: ProcessGroup | None = None
        self._locks = []
        if self._graph is not None and not self._graph.sampler.alone:
            self.team = self._graph.ctx.process_group
            self._locks = [tensor.backend.lock for tensor in self._graph.sampler.gives_tensors]
        strategy = wishes.temporal_strategy
        self._options: dict[str, Any] = {
            "weighted": wishes.weight_attr is not None,
            "replace": bool(wishes.replace),
            "disjoint": self.disjoint,
            "temporal_strategy": "uniform"
            if strategy == "last" and not self.temporal
            else strategy,
            "strict_time": found.strict_time,
            "time_window": wishes.time_window,
        }
        self.check_arguments()

    def check_arguments(self, excluded: Excluded | None = None) -> None:
        """Have the sampler refuse them now, not in the first batch. All ranks call this."""
        none = {next(iter(self._counts)): torch.arange(0, device=device_of(self._ctx))}
        times = none if self.temporal else None
        check_consistent(self._ctx, lambda: self._sample(none, times, 0, excluded, check=True))

    def times_of(self, kind: GraphType, ids: torch.Tensor) -> torch.Tensor:
        """Of some nodes, on the host. All ranks call this together."""
        times = self.node_times[kind]
        return times.gather(ids) if isinstance(times, DistTensor) else times.cpu()[ids]

    def draw(
        self, seeds: Seeds, times: Seeds | None, seed: int, excluded: Excluded | None = None
    ) -> TypedSubgraph:
        """The seeds are on the rank's device, and known to be in range."""
        with self._kept_open(self.team) if self.team else nullcontext():
            subgraph = self._sample(seeds, times, seed, excluded, check=False)
            if self._type == "directional":
                return subgraph
            if self._type == "induced":
                subgraph = self._induced(subgraph.nodes)
        if self._type == "bidirectional":
            subgraph = TypedSubgraph.from_pyg(subgraph.to_pyg().to_bidirectional())
        # Both kinds add edges to those that were drawn, and so may bring a link back.
        remove_links(subgraph, excluded or {})
        return subgraph

    @contextmanager
    def _kept_open(self, team: ProcessGroup) -> Iterator[None]:
        """The caller may close the graph meanwhile, and other ranks rely on this one to go on."""
        team.prefetch.wait_for_collective_tasks()
        with ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            yield

    def _induced(self, nodes: Seeds) -> TypedSubgraph:
        subgraph = TypedSubgraph(nodes, {}, {}, {}, {}, {})
        for kind, graph in self._graphs.items():
            found = edges_among(graph, *(nodes[end] for end in ends_of(kind)))
            subgraph.edge_index[kind], subgraph.edge_ids[kind] = found
        return subgraph

    def _sample(
        self, seeds: Any, times: Any, seed: int, excluded: Any, check: bool
    ) -> TypedSubgraph:
        if self._graph is None:
            return self._only_seeds(seeds)
        if not self._hetero:
            # A homogeneous graph's sampler takes the values of its one type, without the dicts.
            seeds = seeds[None]
            times = times[None] if times else None
            excluded = excluded[None] if excluded else None
        s = self._graph.sample(
            seeds,
            self._fanouts,
            seed,
            seed_times=times,
            exclude_links=excluded,
            check=check,
            **self._options,
        )
        counts = s.num_sampled_nodes, s.num_sampled_edges
        return TypedSubgraph.of(self._hetero, s.nodes, s.edge_index, s.edge_ids, s.batch, *counts)

    def _only_seeds(self, seeds: Seeds) -> TypedSubgraph:
        """Return the sample of a graph that has no edge types."""
        none = next(iter(seeds.values()))[:0]
        nodes = {kind: seeds.get(kind, none).clone() for kind in self._counts}
        counts = {kind: [len(ids)] + [0] * len(self._fanouts) for kind, ids in nodes.items()}
        batch = {}
        if self.disjoint:
            sizes = [len(ids) for ids in seeds.values()]
            numbers = torch.arange(sum(sizes), device=none.device).split(sizes)
            batch = dict.fromkeys(nodes, none) | dict(zip(seeds, numbers, strict=True))
        return TypedSubgraph(nodes, {}, {}, batch, counts, {})


def _flat(values: Any, holdings: LoaderResources) -> Any:
    """Return times or weights of shape (N, 1) in one dimension. All ranks call this together."""
    if values.shape[1:] != (1,):
        return values
    if not isinstance(values, DistTensor):
        return values[:, 0]
    own = torch.arange(values.local_range.start, values.local_range.stop)
    return holdings.own(written(values.ctx, len(values), own, values.gather(own)[:, 0]))
