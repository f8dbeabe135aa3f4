"""The arguments of the sampler's kernels. structs.cuh has the same fields in the same order.

Every field is a 64-bit word: a number, or an address, which is 0 if the array is absent.

A *cell* is a word of the kernels' memory through which they pass a count or a fault to each other,
so that the host need not wait between them. It holds -1 until it is written, which as a count means
0. A *position* is an edge's index in the CSR arrays. A node's *batch* is, as in PyG, the number of
the seed whose disjoint subgraph it belongs to.
"""

from enum import IntEnum
from typing import NamedTuple

from spanmem.store.kernels.rows import NO_ROWS, StridedRows

THREADS = 256
MAX_BLOCKS = 1024
MAX_ITEMS = (1 << 31) - 2
"""The limit on a sample's nodes and on a hop's edges. A 32-bit mark must hold either and a flag."""
BATCH_SEED_STEP = 0x2545F4914F6CDD1D
"""What each disjoint subgraph adds to the random seed of the one before."""


class SampleFault(IntEnum):
    """The kinds of bad input that kernels detect. Each is the index of a cell in a row of faults.

    A kernel writes the target's id to the cell, or for the first two kinds the seed's index.
    """

    SEED = 0
    SEED_TIME = 1
    OFFSETS = 2
    NEIGHBOUR = 3
    WEIGHT = 4
    DEGREE = 5


class EdgeColumn(NamedTuple):
    """One CSR array, whose item i is row ``i + shift``. A stride of 0 means that it is absent."""

    rows: StridedRows = NO_ROWS
    shift: int = 0


class CsrEdges(NamedTuple):
    """An `Adjacency`, as kernels read it."""

    num_edges: int
    num_targets: int
    num_sources: int
    offsets: EdgeColumn = EdgeColumn()
    """If this is absent, the kernels read `HopTargets.edge_ranges` instead."""
    neighbours: EdgeColumn = EdgeColumn()
    edge_ids: EdgeColumn = EdgeColumn()
    weights: EdgeColumn = EdgeColumn()
    times: EdgeColumn = EdgeColumn()
    float_times: int = 0
    """Whether ``times`` is float64 rather than int64."""


class DrawRule(NamedTuple):
    """How one hop draws the edges of one type."""

    fanout: int
    salt: int
    """Mixed into the random seed, so that each hop and edge type draws differently."""
    replace: int
    last: int
    """Whether to take the latest edges rather than random ones."""
    float_seed_times: int
    """Whether the seeds' times are float64 rather than int64."""
    strict: int
    """Whether an edge must be earlier than its seed, rather than no later."""
    int_window: int
    """The time window as the bits of a uint64, for comparing integers."""
    float_window: int
    """The time window as the bits of a float64."""


class HopTargets(NamedTuple):
    """The nodes for which a hop draws: the ``ids`` from the cell ``start`` to the cell ``stop``."""

    ids: int
    batch: int
    start: int
    stop: int
    seed_times: int
    """Target i has the time at ``batch[i]``, or at i if there is no ``batch``."""
    rng_seeds: int
    """Target i has the random seed at ``i * rng_seed_stride``."""
    rng_seed_stride: int = 0
    edge_ranges: int = 0
    """The first position and the end of each target's edges, if they were looked up already."""
    float_seed_times: int = 0
    """A flag for each target that overrides the rule's, where targets come from several ranks."""
    link_keys: int = 0
    """Each target's key in the `LinkTable`, where targets come from several ranks; else its id."""


class LinkTable(NamedTuple):
    """The excluded links: ``size`` keys of targets, and then as many sources, sorted by both."""

    keys: int
    size: int


class NodeTable(NamedTuple):
    """The sampled nodes of one type, and a table that finds them, which starts with all bits set.

    With ``keys`` it is a hash table. Without, it is dense, and a node's slot is its id.
    """

    ids: int = 0
    batch: int = 0
    marks: int = 0
    """32 bits a slot: the node's index in ``ids``, or until it has one, 2**31 plus the index of the
    first drawn edge that leads from it."""
    keys: int = 0
    """The key in each slot, which is ``batch * id_bound + node``."""
    num_slots: int = 0
    id_bound: int = 0
    """All ids of this node type are below this."""


class DrawnEdges(NamedTuple):
    """The output of a hop, with room for ``capacity`` edges."""

    size: int
    """The cell that gets the number of edges, even if they do not fit."""
    capacity: int = 0
    slots: int = 0
    """32 bits an edge: its source's slot in the `NodeTable`."""
    cols: int = 0
    """32 bits an edge: its target's index in `HopTargets.ids`."""
    edge_ids: int = 0
    """64 bits an edge: first its position, which is then replaced by its id."""
    nodes_before: int = 0
    """The cell that counts the nodes of the sources' type before this hop."""
    nodes_after: int = 0
    """The cell that gets their count after it."""


class HopScratch(NamedTuple):
    """The memory that a hop's kernels pass on to each other."""

    faults: int
    """A row of cells, one for each `SampleFault`."""
    block_sums: int
    """A word for each block of threads."""
    draw_counts: int = 0
    """32 bits a target: how many edges it gets. Only hops that read every edge need this."""


class Hop(NamedTuple):
    """All the arguments of the kernels that draw one hop's edges of one type."""

    edges: CsrEdges
    rule: DrawRule
    targets: HopTargets
    nodes: NodeTable
    """The table of the sources' type. If it is empty, sources are neither read nor numbered."""
    drawn: DrawnEdges
    scratch: HopScratch
    excluded: int = 0
    """The address of a `LinkTable`."""

    @property
    def needs_full_scan(self) -> bool:
        """Whether the draw must read a target's edges: for weights, times or excluded links."""
        return bool(self.edges.weights.rows.stride or self.edges.times.rows.stride or self.excluded)


class SeedArray(NamedTuple):
    """The caller's nodes of one type, as ``ids`` of ``width`` bytes each."""

    ids: int
    width: int
    times: int = 0
    first: int = 0
    """The index of the first of these among the seeds of all types."""
    rng_seed: int = 0


class SeedOutputs(NamedTuple):
    """Where ``load_seeds`` writes what later kernels need to know of the seeds."""

    faults: int
    size: int
    """The cell that gets the number of seeds."""
    rng_seed: int
    """The cell that gets the random seed."""
    seed_times: int = 0
    """The array that gets each seed's time, by batch."""
    float_seed_times: int = 0


class OutputSegment(NamedTuple):
    """An array that ``pack_output`` appends to a sample's words."""

    size: int
    """The cell that has the number of items."""
    items: int
    width: int
    """The bytes of an item."""
    marks: int = 0
    """If given, the items are slots of a `NodeTable`, and their marks are written instead."""
