"""Which edges are drawn for targets whose runs of edges are known."""

from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.request import SamplePlan
from spanmem.graph.sampling.inputs.topology import EdgeRelation, column_of, edges_of
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.structs import (
    MOST_BLOCKS,
    DrawnEdges,
    DrawRule,
    EdgeColumn,
    Hop,
    HopScratch,
    HopTargets,
    LinkTable,
    NodeTable,
    SampleFault,
)
from spanmem.runtime.scalars import read_words, upload_words
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.sources.local import DiskRowSource, MemoryRowSource
from spanmem.store.tensor import DistTensor


class Frontier(NamedTuple):
    """The columns of `HopTargets`, as int64 arrays with an item for each target."""

    ids: Array
    seeds: Array
    limits: Array = None
    real_limits: Array = None
    link_keys: Array = None


class EdgeChooser:
    """Reads weights and times where they lie: this rank's shard of them, or if ``whole`` all.

    If it is ``excluding`` links, it reads the neighbours in the same way.
    """

    def __init__(
        self,
        step: ScratchSpace,
        relation: EdgeRelation,
        plan: SamplePlan,
        whole: bool,
        excluding: bool,
    ) -> None:
        given, self._relation = relation.adjacency, relation
        weights, times = plan.steering(given)
        neighbours = given.neighbours if excluding else None
        edges = edges_of(given, _in_place(weights, whole), _in_place(times, whole))
        self._edges = edges._replace(neighbours=_in_place(neighbours, whole))
        self._links: Array = None
        self._unchecked_weights = weights is not None and not given.aligned
        self._placed = [
            tensor._column() for tensor in (weights, times, neighbours) if tensor is not None
        ]
        locations = {placed.location for placed in self._placed}
        if locations == {"cuda", "disk"}:
            raise ValueError(
                "of the weights, times and neighbours that this draw reads, one lies on the GPU "
                "and one on the disk; build the graph with location='cpu' or 'disk'"
            )
        self._on_host = step.gpu is not None and "disk" in locations

    def exclude(self, links: Array) -> None:
        """Takes the two rows of a `LinkTable`, which lie where the frontier will."""
        if links.size:
            self._links = links.get() if self._on_host else links

    def choose(
        self, outer: ScratchSpace, rule: DrawRule, frontier: Frontier, spans: Array
    ) -> tuple[Array, Array]:
        """Gives each drawn edge's target, as an index into ``frontier``, and its own index."""
        if not self._on_host:
            with outer.inner() as step:
                return self._choose(step, rule, frontier, spans)
        with outer.on_host() as step:
            frontier = Frontier(*(None if column is None else column.get() for column in frontier))
            found = self._choose(step, rule, frontier, spans.get())
        xp = arrays.namespace(outer.gpu)
        return xp.asarray(found[0]), xp.asarray(found[1])

    def _choose(
        self, step: ScratchSpace, rule: DrawRule, frontier: Frontier, spans: Array
    ) -> tuple[Array, Array]:
        xp, count = arrays.namespace(step.gpu), len(frontier.ids)
        faults = upload_words(step, [[-1] * len(SampleFault), [0, 0, count]])
        total, start, stop = (faults + 8 * (len(SampleFault) + k) for k in range(3))
        ids, seeds, limits, real_limits, link_keys = (_address(step, column) for column in frontier)
        targets = HopTargets(
            ids, 0, start, stop, limits, seeds, 1, _address(step, spans), real_limits, link_keys
        )
        excluded = 0
        if self._links is not None:
            excluded = upload_words(
                step, [LinkTable(_address(step, self._links), self._links.shape[1])]
            )
        scratch = HopScratch(faults, step.take(8 * MOST_BLOCKS), step.take(4 * count + 4))
        hop = Hop(self._edges, rule, targets, NodeTable(), DrawnEdges(total), scratch, excluded)
        for launch in launches.drawing(hop, count):  # with no room, this only counts
            launch.run(step)
        size = self._checked_size(step, faults)
        launches.check_size(size)
        cols, places = xp.empty(size, np.int32), xp.empty(size, np.int64)
        if size:
            drawn = DrawnEdges(total, size, 0, arrays.address_of(cols), arrays.address_of(places))
            launches.drawing(hop._replace(drawn=drawn), count)[-1].run(step)
            if self._unchecked_weights:  # counting stops short of those that a draw reads
                self._checked_size(step, faults)
        for placed in self._placed:
            placed.region.drop_mapped_pages()
        return cols, places

    def _checked_size(self, step: ScratchSpace, faults: int) -> int:
        *found, size = read_words(step, faults, len(SampleFault) + 1)
        for fault in SampleFault:
            if found[fault] >= 0:
                raise self._relation.error(fault, found[fault])
        return size


def _address(step: ScratchSpace, values: Array) -> int:
    """Gives an address at which the step's kernels read the values, or 0 for None."""
    if values is None:
        return 0
    return step.adopt(arrays.namespace(step.gpu).ascontiguousarray(values))


def _in_place(tensor: DistTensor | None, whole: bool) -> EdgeColumn:
    if tensor is None:
        return EdgeColumn()
    source = tensor._column().reader if whole else tensor._column().shard
    if not isinstance(source, MemoryRowSource | DiskRowSource):
        raise ValueError(
            "to draw by weights or times, or to exclude links, where the tensors are distributed "
            "or cached, build the graph with from_edges or from_dataset; or give from_csr mapped "
            "tensors with no cache"
        )
    return column_of(tensor, source.rows)
