"""Which edges are drawn for targets whose runs of edges are known."""

from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling import launches
from spanmem.graph.sampling.request import Plan
from spanmem.graph.sampling.structs import (
    MOST_BLOCKS,
    Column,
    Drawn,
    Fault,
    Hop,
    LinkTable,
    Nodes,
    Rule,
    Scratch,
    Targets,
)
from spanmem.graph.sampling.topology import Relation, column_of, edges_of
from spanmem.store.sources import InMemory, OnDisk
from spanmem.store.step import Step
from spanmem.store.tensor import DistTensor
from spanmem.table.twins import fetch, upload


class Frontier(NamedTuple):
    """The columns of `Targets`, as int64 arrays with an item for each target."""

    ids: Array
    seeds: Array
    limits: Array = None
    real_limits: Array = None
    link_keys: Array = None


class Chooser:
    """Reads weights and times where they lie: this rank's shard of them, or if ``whole`` all.

    If it is ``excluding`` links, it reads the neighbours in the same way.
    """

    def __init__(
        self, step: Step, relation: Relation, plan: Plan, whole: bool, excluding: bool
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
        self, outer: Step, rule: Rule, frontier: Frontier, spans: Array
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
        self, step: Step, rule: Rule, frontier: Frontier, spans: Array
    ) -> tuple[Array, Array]:
        xp, count = arrays.namespace(step.gpu), len(frontier.ids)
        faults = upload(step, [[-1] * len(Fault), [0, 0, count]])
        total, start, stop = (faults + 8 * (len(Fault) + k) for k in range(3))
        ids, seeds, limits, real_limits, link_keys = (_address(step, column) for column in frontier)
        targets = Targets(
            ids, 0, start, stop, limits, seeds, 1, _address(step, spans), real_limits, link_keys
        )
        excluded = 0
        if self._links is not None:
            excluded = upload(step, [LinkTable(_address(step, self._links), self._links.shape[1])])
        scratch = Scratch(faults, step.take(8 * MOST_BLOCKS), step.take(4 * count + 4))
        hop = Hop(self._edges, rule, targets, Nodes(), Drawn(total), scratch, excluded)
        for launch in launches.drawing(hop, count):  # with no room, this only counts
            launch.run(step)
        size = self._checked_size(step, faults)
        launches.check_size(size)
        cols, places = xp.empty(size, np.int32), xp.empty(size, np.int64)
        if size:
            drawn = Drawn(total, size, 0, arrays.address_of(cols), arrays.address_of(places))
            launches.drawing(hop._replace(drawn=drawn), count)[-1].run(step)
            if self._unchecked_weights:  # counting stops short of those that a draw reads
                self._checked_size(step, faults)
        for placed in self._placed:
            placed.region.loosen()
        return cols, places

    def _checked_size(self, step: Step, faults: int) -> int:
        *found, size = fetch(step, faults, len(Fault) + 1)
        for fault in Fault:
            if found[fault] >= 0:
                raise self._relation.error(fault, found[fault])
        return size


def _address(step: Step, values: Array) -> int:
    """Gives an address at which the step's kernels read the values, or 0 for None."""
    if values is None:
        return 0
    return step.adopt(arrays.namespace(step.gpu).ascontiguousarray(values))


def _in_place(tensor: DistTensor | None, whole: bool) -> Column:
    if tensor is None:
        return Column()
    source = tensor._column().reader if whole else tensor._column().shard
    if not isinstance(source, InMemory | OnDisk):
        raise ValueError(
            "to draw by weights or times, or to exclude links, where the tensors are distributed "
            "or cached, build the graph with from_edges or from_dataset; or give from_csr mapped "
            "tensors with no cache"
        )
    return column_of(tensor, source.rows)
