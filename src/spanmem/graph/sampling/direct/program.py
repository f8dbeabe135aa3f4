"""Where a whole sample lies in one block of memory, and the kernels that fill it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spanmem.graph.sampling.inputs.request import SamplePlan
from spanmem.graph.sampling.inputs.topology import EdgeRelation, GraphTopology, column_of, edges_of
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.launches import SamplerLaunch
from spanmem.graph.sampling.kernels.structs import (
    MOST_BLOCKS,
    MOST_ITEMS,
    DrawnEdges,
    Hop,
    HopScratch,
    HopTargets,
    LinkTable,
    NodeTable,
    OutputSegment,
    SampleFault,
    SeedOutputs,
)
from spanmem.memory.block import ALIGNMENT
from spanmem.memory.pools.ranges import round_up
from spanmem.store.kernels.scratch import ScratchSpace

Stage = tuple[int, int]
"""A hop and an edge type."""

_FIRST_GUESS = 1 << 12


@dataclass(frozen=True)
class SampleCapacity:
    """The room for seeds by type, and for edges by stage."""

    seeds: tuple[int, ...]
    edges: Mapping[Stage, int] = field(default_factory=dict)


class StageLayout(NamedTuple):
    """A stage's room for edges and for targets, and the numbers of its cells."""

    capacity: int
    targets: int
    size: int
    start: int
    stop: int
    before: int
    after: int


class CellLayout:
    """The stages that can have edges, and the cells through which they pass their sizes.

    The cells are the faults of the seeds and then of each edge type, the random seed, a zero, and
    then counts. ``ends`` has those for each type's nodes, before the first hop and after each.
    """

    def __init__(self, topology: GraphTopology, plan: SamplePlan, sizes: SampleCapacity) -> None:
        self.seed = len(SampleFault) * (1 + len(topology.relations))
        self.zero, kinds = self.seed + 1, range(len(topology.counts))
        self.ends = [[self.zero + 1 + kind for kind in kinds]]
        self.cells, self.room = self.ends[0][-1] + 1, list(sizes.seeds)
        self.slots: dict[Stage, StageLayout] = {}
        most = [seeds + max(n, 1) for seeds, n in zip(sizes.seeds, topology.counts, strict=True)]
        starts, fresh = [self.zero for _ in kinds], list(sizes.seeds)
        for hop, fanouts in enumerate(plan.fanouts):
            stops, ends = self.ends[-1], list(self.ends[-1])
            targets, fresh = list(self.room if plan.blocks else fresh), [0 for _ in kinds]
            for number, relation in enumerate(topology.relations):
                source, target, fanout = relation.source, relation.target, fanouts[number]
                if not (fanout and targets[target] and len(relation.adjacency.neighbours)):
                    continue
                capacity = sizes.edges.get((hop, number), _FIRST_GUESS)
                capacity = capacity if fanout < 0 else min(capacity, targets[target] * fanout)
                cells = self.cells, starts[target], stops[target], ends[source], self.cells + 1
                self.slots[hop, number] = StageLayout(capacity, targets[target], *cells)
                ends[source], self.cells = self.cells + 1, self.cells + 2
                fresh[source] += capacity
                self.room[source] += capacity
                if not plan.disjoint:
                    fresh[source] = min(fresh[source], most[source])
                    self.room[source] = min(self.room[source], most[source])
            starts = starts if plan.blocks else stops
            self.ends.append(ends)
        launches.check_size(max(self.room))


class SamplingProgram:
    """Made once with no ``address``, to learn ``nbytes``. The first ``cleared`` start as 0xFF."""

    def __init__(
        self,
        step: ScratchSpace,
        topology: GraphTopology,
        plan: SamplePlan,
        sizes: SampleCapacity,
        address: int = ALIGNMENT,
    ) -> None:
        self.shape = shape = CellLayout(topology, plan, sizes)
        self._plan, self._address, self.nbytes = plan, address, 0
        self.cells = self._take(8 * shape.cells)
        tables = [self._table(*each) for each in zip(shape.room, topology.counts, strict=True)]
        self.cleared = self.nbytes
        self.nodes = [
            table._replace(ids=self._take(8 * room), batch=self._take(4 * room, plan.disjoint))
            for table, room in zip(tables, shape.room, strict=True)
        ]
        self._limits = self._take(8 * sum(sizes.seeds), plan.timed)
        self.link_tables = {n: self._take(8 * len(LinkTable._fields)) for n in plan.excluding}
        scans = plan.weighted or plan.timed or bool(plan.excluding)
        takes = self._take(4 * max(shape.room), scans)
        self._scratch = HopScratch(0, self._take(8 * MOST_BLOCKS), takes)
        self.beds = [
            SeedOutputs(
                self.cells, self._at(cell), self._at(shape.seed), self._limits, +plan.real_limits
            )
            for cell in shape.ends[0]
        ]
        self.launches: list[SamplerLaunch] = []
        hops = {}
        for stage, slot in shape.slots.items():
            hops[stage] = hop = self._hop(step, stage, slot, topology.relations[stage[1]])
            self.launches += launches.drawing(hop, slot.targets)
            self.launches += launches.numbering(step, hop.nodes, hop.drawn, hop.scratch)
        self.pieces = self._pieces(hops, len(topology.relations))
        self.piece_table = self._take(8 * len(OutputSegment._fields) * len(self.pieces))

    def _take(self, nbytes: int, wanted: bool = True) -> int:
        if not wanted:
            return 0
        address, self.nbytes = self._address + self.nbytes, round_up(self.nbytes + nbytes, 256)
        return address

    def _at(self, cell: int) -> int:
        return self.cells + 8 * cell

    def _table(self, room: int, span: int) -> NodeTable:
        slots, keyed = launches.table_slots(room, span, self._plan.disjoint)
        return NodeTable(0, 0, self._take(4 * slots), self._take(8 * slots, keyed), slots, span)

    def _hop(
        self, step: ScratchSpace, stage: Stage, slot: StageLayout, relation: EdgeRelation
    ) -> Hop:
        plan, given, room = self._plan, relation.adjacency, slot.capacity
        weights, times = plan.steering(given)
        ids = given.edge_ids if plan.edge_ids else None
        edges = edges_of(given, column_of(weights), column_of(times))._replace(
            offsets=column_of(given.offsets),
            neighbours=column_of(given.neighbours),
            ids=column_of(ids),
        )
        count, start, stop, before, after = map(self._at, slot[2:])
        nodes, seed = self.nodes[relation.target], self._at(self.shape.seed)
        targets = HopTargets(nodes.ids, nodes.batch, start, stop, self._limits, seed)
        excluded = self.link_tables.get(stage[1], 0)
        scans = weights is not None or times is not None or bool(excluded)
        places = plan.edge_ids or not step.gpu or scans
        arrays = self._take(4 * room), self._take(4 * room), self._take(8 * room, places)
        scratch = self._scratch._replace(faults=self._at(len(SampleFault) * (1 + stage[1])))
        drawn = DrawnEdges(count, room, *arrays, before, after)
        rule = plan.rule(*stage, given)
        return Hop(edges, rule, targets, self.nodes[relation.source], drawn, scratch, excluded)

    def _pieces(self, hops: Mapping[Stage, Hop], relations: int) -> list[OutputSegment]:
        """In the order of an `Outcome`'s words."""
        pieces = []
        for nodes, cell in zip(self.nodes, map(self._at, self.shape.ends[-1]), strict=True):
            pieces += [OutputSegment(cell, nodes.ids, 8), OutputSegment(cell, nodes.batch, 4)]
        for run in self._plan.runs(relations):
            parts = [(hops[stage].drawn, hops[stage].nodes) for stage in run if stage in hops]
            pieces += [
                OutputSegment(drawn.size, drawn.slots, 4, nodes.marks) for drawn, nodes in parts
            ]
            pieces += [OutputSegment(drawn.size, drawn.cols, 4) for drawn, _ in parts]
            pieces += [OutputSegment(d.size, d.ids, 8) for d, _ in parts if self._plan.edge_ids]
        return [piece for piece in pieces if piece.items]


def roomy(count: int) -> int:
    """So that the next batch is likely to fit too."""
    launches.check_size(count)
    return min(count + count // 4, MOST_ITEMS)
