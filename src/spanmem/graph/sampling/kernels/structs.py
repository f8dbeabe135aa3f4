"""The arguments of the kernels, word for word as in structs.cuh. An absent address is 0.

A cell is the address of a word that kernels pass on to each other. It is -1 until one is written.
"""

from enum import IntEnum
from typing import NamedTuple

from spanmem.store.kernels.rows import StridedRows

THREADS, MOST_BLOCKS = 256, 1024
MOST_ITEMS = (1 << 31) - 2
"""Of a sample's nodes, or of a hop's edges, since a mark has a bit to tell which it numbers."""
BATCH_STEP = 0x2545F4914F6CDD1D
"""What each disjoint subgraph adds to the random seed of the one before."""


class SampleFault(IntEnum):
    """Places in a row of cells. Each gets a target, or for the first two a seed's place."""

    SEED = 0
    SEED_TIME = 1
    OFFSETS = 2
    NEIGHBOUR = 3
    WEIGHT = 4
    DEGREE = 5


class EdgeColumn(NamedTuple):
    """Item i is row ``i + shift``. With no stride, there is no such column."""

    rows: StridedRows = StridedRows(0, 0, 0, 0)
    shift: int = 0


class CsrEdges(NamedTuple):
    """An `Adjacency`. With no ``offsets``, the targets bring their own ``spans``."""

    places: int
    targets: int
    sources: int
    offsets: EdgeColumn = EdgeColumn()
    neighbours: EdgeColumn = EdgeColumn()
    ids: EdgeColumn = EdgeColumn()
    weights: EdgeColumn = EdgeColumn()
    times: EdgeColumn = EdgeColumn()
    real_times: int = 0


class DrawRule(NamedTuple):
    """``salt`` tells hops and edge types apart.

    The time window is there twice: as the bits of a uint64 for integers, and of a float64.
    """

    fanout: int
    salt: int
    replace: int
    last: int
    real_limits: int
    strict: int
    whole_window: int
    real_window: int


class HopTargets(NamedTuple):
    """Those from the cell ``start`` to the cell ``stop``. Target i has the random seed at
    ``i * seed_step``, and the latest time at ``batch[i]``, or with no ``batch`` at i.

    Where targets come from several ranks, ``real_limits`` says for each whether its time is a
    float, in place of the rule, and ``link_keys`` has its key in the `LinkTable`, in place of
    its id.
    """

    ids: int
    batch: int
    start: int
    stop: int
    limits: int
    seeds: int
    seed_step: int = 0
    spans: int = 0
    real_limits: int = 0
    link_keys: int = 0


class LinkTable(NamedTuple):
    """The excluded links: ``size`` keys of targets, and then as many sources, sorted by both."""

    keys: int
    size: int


class NodeTable(NamedTuple):
    """The nodes of one type so far, and a table that finds them, with all bits set at first.

    A key is ``batch * span + node``. With no ``keys``, a node's slot is its id. A slot's 32-bit
    mark is the node's number; until it has one, it is 2**31 plus the first edge that named it.
    """

    ids: int = 0
    batch: int = 0
    marks: int = 0
    keys: int = 0
    slots: int = 0
    span: int = 0


class DrawnEdges(NamedTuple):
    """Room for a hop's edges. The cell ``size`` gets their number, even if they do not fit.

    ``slots`` (of their sources) and ``cols`` have 32 bits. ``ids`` holds places until edge ids take
    over. The cells ``before`` and ``after`` count the nodes of the sources' type.
    """

    size: int
    capacity: int = 0
    slots: int = 0
    cols: int = 0
    ids: int = 0
    before: int = 0
    after: int = 0


class HopScratch(NamedTuple):
    """``sums`` has a word a block. Where edges are scanned, ``takes`` has 32 bits a target."""

    faults: int
    sums: int
    takes: int = 0


class Hop(NamedTuple):
    """``excluded`` is the address of a `LinkTable`. With no ``nodes``, sources are not numbered."""

    edges: CsrEdges
    rule: DrawRule
    targets: HopTargets
    nodes: NodeTable
    drawn: DrawnEdges
    scratch: HopScratch
    excluded: int = 0

    @property
    def scans(self) -> bool:
        return bool(self.edges.weights.rows.stride or self.edges.times.rows.stride or self.excluded)


class SeedArray(NamedTuple):
    """One type's, of ``width`` bytes each. The first is number ``first`` among all types'."""

    ids: int
    width: int
    times: int = 0
    first: int = 0
    seed: int = 0


class SeedOutputs(NamedTuple):
    """Where seeds go: their number and the random seed to cells, their times to ``limits``."""

    faults: int
    size: int
    seed: int
    limits: int = 0
    real_limits: int = 0


class OutputSegment(NamedTuple):
    """As many items as the cell ``size`` says, of ``width`` bytes; with ``marks``, slots there."""

    size: int
    items: int
    width: int
    marks: int = 0
