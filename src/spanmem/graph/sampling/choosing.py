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


class Asks(NamedTuple):
    """For each target, its id, its random seed, and the bits of its latest time."""

    ids: Array
    seeds: Array
    limits: Array


class Chooser:
    """Reads weights and times where they lie: this rank's shard of them, or if ``whole`` all."""

    def __init__(self, step: Step, relation: Relation, plan: Plan, whole: bool) -> None:
        given, self._relation = relation.adjacency, relation
        weights, times = plan.steering(given)
        self._edges = edges_of(given, _in_place(weights, whole), _in_place(times, whole))
        self._unchecked_weights = weights is not None and not given.aligned
        self._placed = [tensor._column() for tensor in (weights, times) if tensor is not None]
        locations = {placed.location for placed in self._placed}
        if locations == {"cuda", "disk"}:
            raise ValueError(
                "of the weights and the times, one lies on the GPU and one on the disk; build the "
                "graph with location='cpu' or 'disk' to draw by both"
            )
        self._on_host = step.gpu is not None and "disk" in locations

    def choose(self, outer: Step, rule: Rule, asks: Asks, spans: Array) -> tuple[Array, Array]:
        """For each edge that is drawn, the place of its target in ``asks``, and its own place."""
        if not self._on_host:
            with outer.inner() as step:
                return self._choose(step, rule, asks, spans)
        with outer.on_host() as step:
            found = self._choose(step, rule, Asks(*(each.get() for each in asks)), spans.get())
        xp = arrays.namespace(outer.gpu)
        return xp.asarray(found[0]), xp.asarray(found[1])

    def _choose(self, step: Step, rule: Rule, asks: Asks, spans: Array) -> tuple[Array, Array]:
        xp, count = arrays.namespace(step.gpu), len(asks.ids)
        faults = upload(step, [[-1] * len(Fault), [0, 0, count]])
        total, start, stop = (faults + 8 * (len(Fault) + k) for k in range(3))
        ids, seeds, limits, runs = (step.adopt(xp.ascontiguousarray(a)) for a in (*asks, spans))
        targets = Targets(ids, 0, start, stop, limits, seeds, 1, runs)
        scratch = Scratch(faults, step.take(8 * MOST_BLOCKS), step.take(4 * count + 4))
        hop = Hop(self._edges, rule, targets, Nodes(), Drawn(total), scratch)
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


def _in_place(tensor: DistTensor | None, whole: bool) -> Column:
    if tensor is None:
        return Column()
    source = tensor._column().reader if whole else tensor._column().shard
    if not isinstance(source, InMemory | OnDisk):
        raise ValueError(
            "to draw by weights or times that are distributed or cached, build the graph with "
            "from_edges or from_dataset; or give from_csr mapped tensors with no cache"
        )
    return column_of(tensor, source.rows)
