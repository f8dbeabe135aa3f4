"""Draws the subgraph around some seeds, as a loader's arguments ask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from spanmem.context import Context
from spanmem.files.agreement import alike
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._contents import Contents, Kind, ends_of
from spanmem.pyg._holdings import Holdings
from spanmem.pyg._induced import edges_among
from spanmem.pyg._subgraph import Subgraph
from spanmem.pyg._wishes import Wishes, checked
from spanmem.store.tensor import DistTensor
from spanmem.torch._device import device_of

Seeds = dict[Kind, torch.Tensor]


class Drawer:
    """All ranks make one together. ``node_times`` has the times of each type of node with any."""

    def __init__(self, ctx: Context, contents: Contents, wishes: Wishes, holdings: Holdings):
        self.temporal, self.disjoint = wishes.time_attr is not None, wishes.keeps_seeds_apart
        self._hetero = contents.hetero

        found = alike(ctx, lambda: checked(contents, wishes), str)
        self._fanouts, self._type, self.node_times = found.fanouts, found.type, found.node_times
        self._graphs = graphs = dict(contents.graphs)
        for kind in graphs:
            if kind in found.weights:
                graphs[kind] = holdings.own(graphs[kind].with_weights(found.weights[kind]))
            if kind in found.edge_times:
                graphs[kind] = holdings.own(graphs[kind].with_times(found.edge_times[kind]))
            elif (times := self.node_times.get(ends_of(kind)[0])) is not None:
                graphs[kind] = holdings.own(graphs[kind].with_times(times, of="sources"))
        self.graph: Graph | HeteroGraph = (
            holdings.own(HeteroGraph(graphs, contents.counts)) if self._hetero else graphs[None]
        )
        sampler, strategy = self.graph._sampler, wishes.temporal_strategy
        self._locks = [] if sampler.alone else [t._store.lock for t in sampler._tensors]
        self._options = {
            "weighted": wishes.weight_attr is not None,
            "replace": bool(wishes.replace),
            "disjoint": self.disjoint,
            "temporal_strategy": "uniform"
            if strategy == "last" and not self.temporal
            else strategy,
        }
        # So that the sampler refuses its arguments now, rather than in the first batch.
        none = {next(iter(contents.counts)): torch.arange(0, device=device_of(ctx))}
        times = none if self.temporal else None
        alike(ctx, lambda: self._sample(none, self._fanouts, times, 0, **self._options))

    def times_of(self, kind: Kind, ids: torch.Tensor) -> torch.Tensor:
        """Of some nodes, on the host. All ranks call this together."""
        times = self.node_times[kind]
        return times.gather(ids) if isinstance(times, DistTensor) else times.cpu()[ids]

    def draw(self, seeds: Seeds, times: Seeds | None, seed: int) -> Subgraph:
        """The seeds are on the rank's device, and known to be in range."""
        with self._kept_open() if self._locks else nullcontext():
            subgraph = self._sample(seeds, self._fanouts, times, seed, check=False, **self._options)
            if self._type == "induced":
                return self._induced(subgraph.nodes)
        if self._type == "bidirectional":
            return Subgraph.from_pyg(subgraph.to_pyg().to_bidirectional())
        return subgraph

    @contextmanager
    def _kept_open(self) -> Iterator[None]:
        """The caller may close the graph meanwhile, and other ranks rely on this one to go on."""
        self.graph._ctx._team.errands.give_way()
        with ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            yield

    def _induced(self, nodes: Seeds) -> Subgraph:
        subgraph = Subgraph(nodes, {}, {}, {}, {}, {})
        for kind, graph in self._graphs.items():
            found = edges_among(graph, *(nodes[end] for end in ends_of(kind)))
            subgraph.edge_index[kind], subgraph.edge_ids[kind] = found
        return subgraph

    def _sample(self, seeds: Any, fanouts: Any, times: Any, seed: int, **options: Any) -> Subgraph:
        if not self._hetero:
            seeds, times = seeds[None], times and times[None]
        s = self.graph.sample(seeds, fanouts, seed, seed_times=times, **options)
        counts = s.num_sampled_nodes, s.num_sampled_edges
        return Subgraph.of(self._hetero, s.nodes, s.edge_index, s.edge_ids, s.batch, *counts)
