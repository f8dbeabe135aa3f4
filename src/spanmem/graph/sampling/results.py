"""The results of sampling, and their unpacking from one array. docs/sampling.md is the manual."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from spanmem.device import arrays
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample


@dataclass(frozen=True, eq=False)
class _SampleFields:
    """The fields that a `Sample` and a `Block` share."""

    nodes: Any
    edge_index: Any
    edge_ids: Any
    batch: Any

    @property
    def row(self) -> Any:
        """Each edge's source, as an index into ``nodes``."""
        return self._side(0)

    @property
    def col(self) -> Any:
        """Each edge's target, as an index into ``nodes``. Edges are sorted by it."""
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
        """The CSR offsets: target i has the edges from ``offsets[i]`` to ``offsets[i + 1]``."""
        if isinstance(self.edge_index, dict):
            return {
                name: _offsets(col, self.num_targets[name[2]]) for name, col in self.col.items()
            }
        return _offsets(self.col, self.num_targets)


def _offsets(col: Any, targets: int) -> Any:
    """Return the CSR offsets of a sorted ``col``, in its library and on its device."""
    if arrays.is_tensor(col):
        torch = sys.modules["torch"]
        return torch.searchsorted(col, torch.arange(targets + 1, device=col.device))
    xp = sys.modules["cupy" if arrays.on_device(col) else "numpy"]
    return xp.searchsorted(col, xp.arange(targets + 1))


def unpack_sample(topology: GraphTopology, plan: SamplePlan, packed: PackedSample) -> Sample:
    """Return a `Sample` whose arrays are views of the packed words."""
    if packed.edge_counts:
        edges_per_hop = [list(counts) for counts in zip(*packed.edge_counts, strict=True)]
    else:
        edges_per_hop = [[] for _ in topology.relations]
    nodes_per_hop = [
        [after - before for before, after in pairwise((0, *totals))]
        for totals in zip(*packed.node_counts, strict=True)
    ]
    nodes, batch, edge_index, edge_ids = _split_words(packed, plan, list(map(sum, edges_per_hop)))
    return Sample(
        nodes=topology.by_node_type(nodes),
        edge_index=topology.by_edge_type(edge_index),
        edge_ids=topology.by_edge_type(edge_ids),
        batch=topology.by_node_type(batch),
        num_sampled_nodes=topology.by_node_type(nodes_per_hop),
        num_sampled_edges=topology.by_edge_type(edges_per_hop),
    )


def unpack_blocks(topology: GraphTopology, plan: SamplePlan, packed: PackedSample) -> list[Block]:
    """Return a `Block` for each hop, the last hop first. Their arrays are views of the words."""
    group_sizes = [count for counts in packed.edge_counts for count in counts]
    nodes, batch, edge_index, edge_ids = _split_words(packed, plan, group_sizes)
    hop_count = len(packed.edge_counts)
    edge_type_count = len(topology.relations)
    blocks = []
    for hop in reversed(range(hop_count)):
        if hop + 1 < hop_count:  # an earlier hop's nodes are the first of a later one's
            nodes = _prefixes(nodes, packed.node_counts[hop + 1])
            batch = batch and _prefixes(batch, packed.node_counts[hop + 1])
        groups = slice(hop * edge_type_count, (hop + 1) * edge_type_count)
        block = Block(
            nodes=topology.by_node_type(nodes),
            edge_index=topology.by_edge_type(edge_index[groups]),
            edge_ids=topology.by_edge_type(edge_ids and edge_ids[groups]),
            batch=topology.by_node_type(batch),
            num_targets=topology.by_node_type(packed.node_counts[hop], of_targets=True),
        )
        blocks.append(block)
    return blocks


def _prefixes(by_type: Sequence[Any], counts: list[int]) -> list[Any]:
    return [values[:count] for values, count in zip(by_type, counts, strict=True)]


def _split_words(
    packed: PackedSample, plan: SamplePlan, group_sizes: list[int]
) -> tuple[Any, Any, Any, Any]:
    """Return the nodes and their batch by node type, and the edges and their ids by edge group.

    The batch and the ids are None if the plan has none. ``group_sizes`` counts the edges of each of
    `SamplePlan.edge_groups`.
    """
    sizes: list[int] = []
    for count in packed.node_counts[-1]:
        sizes += (count, count) if plan.disjoint else (count,)
    node_part_count = len(sizes)
    for count in group_sizes:
        sizes += (2 * count, count) if plan.edge_ids else (2 * count,)

    words = packed.words
    if arrays.is_tensor(words):
        parts = words.split_with_sizes(sizes)
    else:
        parts = [words[start:stop] for start, stop in pairwise((0, *accumulate(sizes)))]

    nodes, batch = parts[:node_part_count], None
    if plan.disjoint:
        nodes, batch = nodes[::2], nodes[1::2]
    edges, edge_ids = parts[node_part_count:], None
    if plan.edge_ids:
        edges, edge_ids = edges[::2], edges[1::2]
    edge_index = [part.reshape(2, count) for part, count in zip(edges, group_sizes, strict=True)]
    return nodes, batch, edge_index, edge_ids
