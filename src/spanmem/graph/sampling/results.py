"""What sampling gives. docs/sampling.md is the manual."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from spanmem.device import arrays
from spanmem.graph.sampling.inputs.request import SamplePlan
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample


@dataclass(frozen=True, eq=False)
class _SampleFields:
    nodes: Any
    edge_index: Any
    edge_ids: Any
    batch: Any

    @property
    def row(self) -> Any:
        """Each edge's source, as a place in ``nodes``."""
        return self._side(0)

    @property
    def col(self) -> Any:
        """Each edge's target, as a place in ``nodes``. It never falls."""
        return self._side(1)

    def _side(self, side: int) -> Any:
        if isinstance(self.edge_index, dict):
            return {name: edges[side] for name, edges in self.edge_index.items()}
        return self.edge_index[side]


@dataclass(frozen=True, eq=False)
class Sample(_SampleFields):
    """A subgraph as PyG has it: its ``nodes`` are the seeds, and then what each hop added.

    ``edge_index`` has `row` above `col`, and ``edge_ids`` each edge's id in the graph, or None if
    they were not asked for. ``batch`` has the number of each node's seed if they are disjoint, and
    else is None. All are int64. ``num_sampled_nodes`` counts the seeds and then each hop's nodes,
    and ``num_sampled_edges`` each hop's edges. For a `HeteroGraph`, all fields are dicts by type.
    """

    num_sampled_nodes: Any
    num_sampled_edges: Any


@dataclass(frozen=True, eq=False)
class Block(_SampleFields):
    """The edges of one layer, from its ``nodes`` into the first ``num_targets`` of them.

    ``edge_index``, ``edge_ids`` and ``batch`` are as in a `Sample`.
    """

    num_targets: Any

    @cached_property
    def offsets(self) -> Any:
        """Target i has the edges from ``offsets[i]`` to ``offsets[i + 1]``."""
        if isinstance(self.edge_index, dict):
            return {
                name: _offsets(col, self.num_targets[name[2]]) for name, col in self.col.items()
            }
        return _offsets(self.col, self.num_targets)


def _offsets(col: Any, targets: int) -> Any:
    if arrays.is_tensor(col):
        torch = sys.modules["torch"]
        return torch.searchsorted(col, torch.arange(targets + 1, device=col.device))
    xp = sys.modules["cupy" if arrays.on_device(col) else "numpy"]
    return xp.searchsorted(col, xp.arange(targets + 1))


_Namer = Callable[[Sequence[Any]], Any]


def package(topology: GraphTopology, plan: SamplePlan, outcome: PackedSample) -> Any:
    """A `Sample`, or `Block`s. Their arrays are views of the outcome's."""
    _, counts, edges = outcome
    by_type = list(zip(*edges, strict=True)) or [()] * len(topology.relations)
    runs = [size for sizes in edges for size in sizes] if plan.blocks else list(map(sum, by_type))
    nodes, batch, indices, ids = _split(outcome.words, plan, counts[-1], runs)
    of_sources, of_targets, of_edges = _namers(topology)
    if not plan.blocks:
        added = [[b - a for a, b in pairwise((0, *each))] for each in zip(*counts, strict=True)]
        fields = of_edges(indices), ids and of_edges(ids), batch and of_sources(batch)
        sizes = of_sources(added), of_edges([list(each) for each in by_type])
        return Sample(of_sources(nodes), *fields, *sizes)
    blocks, width = [], len(topology.relations)
    for hop in reversed(range(len(edges))):
        own = slice(hop * width, (hop + 1) * width)
        if hop + 1 < len(edges):
            nodes = [each[:count] for each, count in zip(nodes, counts[hop + 1], strict=True)]
            batch = batch and [each[: len(cut)] for each, cut in zip(batch, nodes, strict=True)]
        fields = of_edges(indices[own]), ids and of_edges(ids[own]), batch and of_sources(batch)
        blocks.append(Block(of_sources(nodes), *fields, of_targets(counts[hop])))
    return blocks


def _split(
    words: Any, plan: SamplePlan, nodes: list[int], runs: list[int]
) -> tuple[Any, Any, Any, Any]:
    """The nodes and their batch by type, and the edges and their ids by run; None if absent."""
    each, per_run = 1 + plan.disjoint, 1 + plan.edge_ids
    sizes = [count for count in nodes for _ in range(each)]
    sizes += [size for count in runs for size in (2 * count, count)[:per_run]]
    if arrays.is_tensor(words):
        parts = words.split_with_sizes(sizes)
    else:
        parts = [words[start:stop] for start, stop in pairwise((0, *accumulate(sizes)))]
    first = each * len(nodes)
    indices = [part.reshape(2, n) for part, n in zip(parts[first::per_run], runs, strict=True)]
    batch = parts[1:first:2] if plan.disjoint else None
    return parts[:first:each], batch, indices, parts[first + 1 :: 2] if plan.edge_ids else None


def _namers(topology: GraphTopology) -> tuple[_Namer, _Namer, _Namer]:
    """From values by type to a field, for sources, targets and edges."""
    if (names := topology.names) is None:
        return _first, _last, _first

    def of_nodes(values: Sequence[Any]) -> Any:
        return dict(zip(names, values, strict=True))

    def of_edges(values: Sequence[Any]) -> Any:
        return {each.name: value for each, value in zip(topology.relations, values, strict=True)}

    return of_nodes, of_nodes, of_edges


def _first(values: Sequence[Any]) -> Any:
    return values[0]


def _last(values: Sequence[Any]) -> Any:
    return values[-1]
