"""Lays a whole sample out in one block of memory, and lists the kernels that fill it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spanmem.graph.sampling.inputs.plan import SamplePlan, Stage
from spanmem.graph.sampling.inputs.topology import GraphTopology, csr_edges, edge_column
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.launches import SamplerLaunch
from spanmem.graph.sampling.kernels.structs import (
    MAX_BLOCKS,
    MAX_ITEMS,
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

_DEFAULT_EDGE_CAPACITY = 1 << 12


@dataclass(frozen=True)
class SampleCapacity:
    """A program's room for the seeds of each node type, and for the edges of each stage."""

    seeds: tuple[int, ...]
    edges: Mapping[Stage, int] = field(default_factory=dict)
    """A stage that has never overflowed is absent, and gets a small default."""

    def with_seeds(self, node_type: int, count: int) -> "SampleCapacity":
        """Return a copy with room for ``count`` seeds of a type, and some headroom."""
        seeds = list(self.seeds)
        seeds[node_type] = _with_headroom(count)
        return SampleCapacity(tuple(seeds), self.edges)

    def with_edges(self, counts: Mapping[Stage, int]) -> "SampleCapacity":
        """Return a copy with room for so many edges in these stages, and some headroom."""
        grown = {stage: _with_headroom(count) for stage, count in counts.items()}
        return SampleCapacity(self.seeds, {**self.edges, **grown})


def _with_headroom(count: int) -> int:
    """Add a quarter to a count, so that the next batch is likely to fit too."""
    launches.check_size(count)
    return min(count + count // 4, MAX_ITEMS)


class StageLayout(NamedTuple):
    """A stage's room for edges and for targets, and the indices of the cells that it uses."""

    max_edges: int
    max_targets: int
    edge_count_cell: int
    target_start_cell: int
    target_stop_cell: int
    nodes_before_cell: int
    nodes_after_cell: int


class CellLayout:
    """The stages that can have edges, and the cells through which their kernels pass counts.

    The cells are, in order: a row of faults for the seeds and one for each edge type, the random
    seed, a count that stays 0, the count of each type's seeds, and two counts for each stage.
    """

    def __init__(self, topology: GraphTopology, plan: SamplePlan, capacity: SampleCapacity) -> None:
        self.fault_cell_count = len(SampleFault) * (1 + len(topology.relations))
        self.cell_count = self.fault_cell_count
        self.rng_seed_cell = self._new_cell()
        zero_cell = self._new_cell()
        self.node_count_cells = [[self._new_cell() for _ in topology.node_counts]]
        """The cells that count each type's nodes, before the first hop and after each."""
        self.max_nodes = list(capacity.seeds)
        """The room for each type's nodes."""
        self.stages: dict[Stage, StageLayout] = {}

        # Seeds may repeat, but every other node appears once, unless the subgraphs are disjoint.
        node_limits = [
            seeds + max(count, 1)
            for seeds, count in zip(capacity.seeds, topology.node_counts, strict=True)
        ]
        start_cells = [zero_cell] * len(topology.node_counts)
        max_new_nodes = list(capacity.seeds)
        for hop, fanouts in enumerate(plan.fanouts):
            stop_cells = self.node_count_cells[-1]
            count_cells = list(stop_cells)
            max_targets = list(self.max_nodes if plan.blocks else max_new_nodes)
            max_new_nodes = [0] * len(topology.node_counts)
            for edge_type, relation in enumerate(topology.relations):
                source, target = relation.source_type, relation.target_type
                fanout = fanouts[edge_type]
                if not (fanout and max_targets[target] and len(relation.adjacency.neighbours)):
                    continue
                max_edges = capacity.edges.get((hop, edge_type), _DEFAULT_EDGE_CAPACITY)
                if fanout > 0:
                    max_edges = min(max_edges, max_targets[target] * fanout)
                stage = StageLayout(
                    max_edges=max_edges,
                    max_targets=max_targets[target],
                    edge_count_cell=self._new_cell(),
                    target_start_cell=start_cells[target],
                    target_stop_cell=stop_cells[target],
                    nodes_before_cell=count_cells[source],
                    nodes_after_cell=self._new_cell(),
                )
                self.stages[hop, edge_type] = stage
                count_cells[source] = stage.nodes_after_cell
                max_new_nodes[source] += max_edges
                self.max_nodes[source] += max_edges
                if not plan.disjoint:
                    max_new_nodes[source] = min(max_new_nodes[source], node_limits[source])
                    self.max_nodes[source] = min(self.max_nodes[source], node_limits[source])
            if not plan.blocks:
                start_cells = stop_cells
            self.node_count_cells.append(count_cells)
        launches.check_size(max(self.max_nodes))

    def _new_cell(self) -> int:
        self.cell_count += 1
        return self.cell_count - 1


class SamplingProgram:
    """The addresses of a sample's arrays in a block at ``address``, and the launches of its hops.

    Making one allocates and runs nothing. So it is first made with no address, to learn `nbytes`.
    """

    def __init__(
        self,
        scratch: ScratchSpace,
        topology: GraphTopology,
        plan: SamplePlan,
        capacity: SampleCapacity,
        address: int = ALIGNMENT,
    ) -> None:
        self._topology = topology
        self._plan = plan
        self._address = address
        self.layout = CellLayout(topology, plan, capacity)
        self.nbytes = 0
        """The size of the block."""

        self.cells = self._take(8 * self.layout.cell_count)
        tables = list(map(self._take_node_table, self.layout.max_nodes, topology.node_counts))
        self.cleared_bytes = self.nbytes
        """The size of the cells and node tables, which each run first sets to 0xFF."""

        self.node_tables = list(map(self._add_node_arrays, tables, self.layout.max_nodes))
        self._seed_times = self._take(8 * sum(capacity.seeds)) if plan.timed else 0
        self.link_tables = {
            edge_type: self._take(8 * len(LinkTable._fields)) for edge_type in plan.excluding
        }
        may_read_every_edge = plan.weighted or plan.timed or plan.excluding
        self._draw_counts = self._take(4 * max(self.layout.max_nodes)) if may_read_every_edge else 0
        self._block_sums = self._take(8 * MAX_BLOCKS)
        self.seed_outputs = list(map(self._seed_outputs, self.layout.node_count_cells[0]))

        hops = {stage: self._take_hop(scratch, stage) for stage in self.layout.stages}
        self.launches: list[SamplerLaunch] = []
        """The kernels of all hops. They follow ``load_seeds``, and ``pack_output`` follows them."""
        for stage, hop in hops.items():
            max_targets = self.layout.stages[stage].max_targets
            self.launches.append(launches.count_launch(hop, max_targets))
            self.launches.append(launches.draw_launch(hop, max_targets))
            self.launches += launches.numbering_launches(scratch, hop.nodes, hop.drawn, hop.scratch)

        self.segments = self._output_segments(hops)
        self.segment_table = self._take(8 * len(OutputSegment._fields) * len(self.segments))
        """The address to which the `segments` must be copied, for ``pack_output``."""

    def _take(self, nbytes: int) -> int:
        """Return the address of the block's next ``nbytes``."""
        address = self._address + self.nbytes
        self.nbytes = round_up(self.nbytes + nbytes, 256)
        return address

    def _cell_address(self, cell: int) -> int:
        return self.cells + 8 * cell

    def _take_node_table(self, max_nodes: int, id_bound: int) -> NodeTable:
        num_slots, is_hashed = launches.node_table_size(max_nodes, id_bound, self._plan.disjoint)
        return NodeTable(
            marks=self._take(4 * num_slots),
            keys=self._take(8 * num_slots) if is_hashed else 0,
            num_slots=num_slots,
            id_bound=id_bound,
        )

    def _add_node_arrays(self, table: NodeTable, max_nodes: int) -> NodeTable:
        return table._replace(
            ids=self._take(8 * max_nodes),
            batch=self._take(4 * max_nodes) if self._plan.disjoint else 0,
        )

    def _seed_outputs(self, count_cell: int) -> SeedOutputs:
        return SeedOutputs(
            faults=self.cells,
            size=self._cell_address(count_cell),
            rng_seed=self._cell_address(self.layout.rng_seed_cell),
            seed_times=self._seed_times,
            float_seed_times=int(self._plan.float_seed_times),
        )

    def _take_hop(self, scratch: ScratchSpace, stage: Stage) -> Hop:
        """Return the arguments of a stage's kernels, with room for its edges."""
        _, edge_type = stage
        plan = self._plan
        layout = self.layout.stages[stage]
        relation = self._topology.relations[edge_type]
        adjacency = relation.adjacency
        weights, times = plan.weights_and_times(adjacency)
        excluded = self.link_tables.get(edge_type, 0)

        edges = csr_edges(
            adjacency,
            offsets=edge_column(adjacency.offsets),
            neighbours=edge_column(adjacency.neighbours),
            edge_ids=edge_column(adjacency.edge_ids if plan.edge_ids else None),
            weights=edge_column(weights),
            times=edge_column(times),
        )
        target_nodes = self.node_tables[relation.target_type]
        targets = HopTargets(
            ids=target_nodes.ids,
            batch=target_nodes.batch,
            start=self._cell_address(layout.target_start_cell),
            stop=self._cell_address(layout.target_stop_cell),
            seed_times=self._seed_times,
            rng_seeds=self._cell_address(self.layout.rng_seed_cell),
        )
        # CPU kernels, and full scans on a GPU, keep the edges' positions in edge_ids meanwhile.
        full_scan = weights is not None or times is not None or excluded
        needs_edge_ids = plan.edge_ids or not scratch.gpu or full_scan
        drawn = DrawnEdges(
            size=self._cell_address(layout.edge_count_cell),
            capacity=layout.max_edges,
            slots=self._take(4 * layout.max_edges),
            cols=self._take(4 * layout.max_edges),
            edge_ids=self._take(8 * layout.max_edges) if needs_edge_ids else 0,
            nodes_before=self._cell_address(layout.nodes_before_cell),
            nodes_after=self._cell_address(layout.nodes_after_cell),
        )
        hop_scratch = HopScratch(
            faults=self._cell_address(len(SampleFault) * (1 + edge_type)),
            block_sums=self._block_sums,
            draw_counts=self._draw_counts,
        )
        return Hop(
            edges=edges,
            rule=plan.rule(stage, adjacency),
            targets=targets,
            nodes=self.node_tables[relation.source_type],
            drawn=drawn,
            scratch=hop_scratch,
            excluded=excluded,
        )

    def _output_segments(self, hops: Mapping[Stage, Hop]) -> list[OutputSegment]:
        """Return the arrays that make up `PackedSample.words`, in its order."""
        segments = []
        for nodes, cell in zip(self.node_tables, self.layout.node_count_cells[-1], strict=True):
            size = self._cell_address(cell)
            segments.append(OutputSegment(size=size, items=nodes.ids, width=8))
            if nodes.batch:
                segments.append(OutputSegment(size=size, items=nodes.batch, width=4))
        for stages in self._plan.edge_groups(len(self._topology.relations)):
            rows, cols, edge_ids = [], [], []
            for hop in (hops[stage] for stage in stages if stage in hops):
                drawn, marks = hop.drawn, hop.nodes.marks
                rows.append(OutputSegment(size=drawn.size, items=drawn.slots, width=4, marks=marks))
                cols.append(OutputSegment(size=drawn.size, items=drawn.cols, width=4))
                if self._plan.edge_ids:
                    edge_ids.append(OutputSegment(size=drawn.size, items=drawn.edge_ids, width=8))
            segments += [*rows, *cols, *edge_ids]
        return segments
