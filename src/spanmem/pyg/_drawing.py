"""Draws the subgraph around some seeds, as a loader's arguments ask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.sampler import NumNeighbors

from spanmem.context import Context
from spanmem.files.agreement import alike
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.pyg._contents import Attributes, Contents, Kind, ends_of
from spanmem.pyg._holdings import Holdings
from spanmem.pyg._induced import edges_among
from spanmem.pyg._subgraph import Subgraph
from spanmem.pyg._tensors import as_tensor, device_of
from spanmem.store.tensor import DistTensor

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
Seeds = dict[Kind, torch.Tensor]


@dataclass(frozen=True)
class Wishes:
    """The arguments of these names, unchecked."""

    num_neighbors: Any
    replace: bool
    subgraph_type: Any
    disjoint: bool
    temporal_strategy: str
    time_attr: str | None
    weight_attr: str | None
    directed: bool


class Drawer:
    """All ranks make one together. ``node_times`` has the times of each type of node with any."""

    def __init__(self, ctx: Context, contents: Contents, wishes: Wishes, holdings: Holdings):
        self.temporal = wishes.time_attr is not None
        self.disjoint = bool(wishes.disjoint) or self.temporal
        self._hetero = contents.hetero

        def read() -> tuple[Any, str, dict[Kind, Any], dict[Kind, Any], dict[Kind, Any]]:
            weights = _named(contents.edge_attrs, wishes.weight_attr)
            times = [
                _named(a, wishes.time_attr) for a in (contents.node_attrs, contents.edge_attrs)
            ]
            _check_found(contents, "weight_attr", wishes.weight_attr, bool(weights))
            _check_found(contents, "time_attr", wishes.time_attr, any(times))
            if all(times):
                raise ValueError(f"both nodes and edges have a {wishes.time_attr!r}; rename one")
            fanouts = _fanouts(contents, wishes.num_neighbors)
            return fanouts, _subgraph_type(wishes, self.disjoint), weights, times[0], times[1]

        found = alike(ctx, read, lambda found: f"{found[1]} subgraphs of {found[0]} neighbours")
        self._fanouts, self._type, weights, self.node_times, edge_times = found
        self._graphs = graphs = dict(contents.graphs)
        for kind in graphs:
            if kind in weights:
                graphs[kind] = holdings.own(graphs[kind].with_weights(weights[kind]))
            if kind in edge_times:
                graphs[kind] = holdings.own(graphs[kind].with_times(edge_times[kind]))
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


def _named(attributes: Attributes, name: str | None) -> dict[Kind, Any]:
    found = {kind: group[name].values for kind, group in attributes.items() if name in group}
    return {
        kind: values if isinstance(values, DistTensor) else as_tensor(values, repr(name))
        for kind, values in found.items()
    }


def _check_found(contents: Contents, argument: str, name: str | None, found: bool) -> None:
    """Weights and times that a graph was built with serve under any name."""
    role, of_nodes = ("times", True) if argument == "time_attr" else ("weights", False)
    built_in = (getattr(graph._adjacency, role) is not None for graph in contents.graphs.values())
    if name is not None and not found and not any(built_in):
        groups = [
            *(contents.node_attrs.values() if of_nodes else ()),
            *contents.edge_attrs.values(),
        ]
        known = ", ".join(sorted({each for group in groups for each in group})) or "none"
        owners = "nodes and edges" if of_nodes else "edges"
        error = KeyError(f"{argument} is {name!r}, but the attributes of the {owners} are {known}")
        if name in contents.node_attrs.get(None, ()):
            error.add_note("It is taken to be of the nodes. Put 'edge' in its name if it is not.")
        raise error


def _subgraph_type(wishes: Wishes, disjoint: bool) -> str:
    name = getattr(wishes.subgraph_type, "value", wishes.subgraph_type)
    if name not in _SUBGRAPH_TYPES:
        raise ValueError(f"subgraph_type must be one of {_SUBGRAPH_TYPES}, not {name!r}")
    name = name if wishes.directed else "induced"
    if name == "induced" and disjoint:
        raise ValueError("an induced subgraph cannot be disjoint or temporal; choose another type")
    return str(name)


def _fanouts(contents: Contents, given: Any) -> Any:
    default = None
    if isinstance(given, NumNeighbors):
        given, default = given.values, given.default
    if not isinstance(given, dict):
        return given
    if not contents.hetero:
        raise TypeError("num_neighbors is a dict, but the graph has no edge types; give a list")
    named, fanouts = NumNeighbors(given).get_values(), {}
    for kind in (*named, *contents.graphs):
        if kind not in contents.graphs:
            known = ", ".join(map(str, contents.graphs))
            raise KeyError(f"num_neighbors has edge type {kind}, but the graph has {known}")
        if kind not in named and default is None:
            raise ValueError(f"num_neighbors lacks edge type {kind}; give it zeros to leave it out")
        fanouts[kind] = named.get(kind, default)
    return fanouts
