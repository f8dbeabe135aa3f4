"""One hop on edges that this rank's kernels cannot reach."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from spanmem.collectives.values import all_to_all
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.request import SamplePlan
from spanmem.graph.sampling.inputs.topology import EdgeRelation
from spanmem.graph.sampling.kernels.structs import DrawRule, SampleFault
from spanmem.graph.sampling.remote.chooser import EdgeChooser, Frontier
from spanmem.store.backend.call import StoreCall
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.tensor import DistTensor


class HopEdges(NamedTuple):
    """For each edge, the place of its target among those asked for, its source, and its id."""

    cols: Array
    sources: Array
    ids: Array


class RemoteHop:
    """Where each rank holds its targets' edges, it draws for them, and only the sample travels.
    Otherwise the rank that asks draws, and gathers what it needs.

    What is wrong with the graph waits for the call's next comparison, so that all ranks go on.
    """

    def __init__(
        self, call: StoreCall, relation: EdgeRelation, plan: SamplePlan, excluding: bool
    ) -> None:
        self._call, self._relation, self._edge_ids = call, relation, plan.edge_ids
        given = self._given = relation.adjacency
        self._ctx, self._xp = given.offsets.ctx, arrays.namespace(call.scratch.gpu)
        self._routed = given.aligned and not all(t._column().is_read_alone for t in given.tensors)
        self._chooser = EdgeChooser(
            call.scratch, relation, plan, whole=not self._routed, excluding=excluding
        )
        self._excluding = excluding

    def exclude(self, links: Array) -> None:
        """Takes this rank's link table to the ranks that draw. All ranks call this together.

        A rank's links are left out of its own sample only, so their keys hold its number.
        """
        xp = self._xp
        if not self._routed:
            self._chooser.exclude(xp.asarray(links))
            return
        bounds = self._given.offsets.backend.sharding.bounds
        cuts = np.searchsorted(links[0], bounds).tolist()
        pairs = xp.asarray(np.ascontiguousarray(links.T))
        came = self._trade({rank: pairs[a:b] for rank, (a, b) in enumerate(pairwise(cuts))})
        none, ranks = xp.empty(0, np.int64), sorted(came)
        keys = [self._link_keys(rank, came[rank][:, 0]) for rank in ranks]
        sources = [came[rank][:, 1] for rank in ranks]
        self._chooser.exclude(
            xp.concatenate([none, *keys, *sources]).reshape(2, sum(map(len, keys)))
        )

    def _link_keys(self, rank: int, targets: Array) -> Array:
        return targets + rank * self._given.targets

    def ask(self, rule: DrawRule, frontier: Frontier) -> HopEdges:
        """All ranks call this together. Edges come in the order of their targets."""
        if not self._routed:
            return self._draw(rule, frontier)
        xp, bounds = self._xp, self._given.offsets.backend.sharding.bounds
        owners = xp.searchsorted(xp.asarray(bounds[1:-1]), frontier.ids, side="right")
        order = xp.argsort(owners, kind="stable")
        cuts = xp.searchsorted(owners[order], xp.arange(len(bounds))).tolist()
        table = xp.stack([column for column in frontier if column is not None], axis=1)[order]
        came = self._trade({rank: table[a:b] for rank, (a, b) in enumerate(pairwise(cuts))})
        asked = xp.concatenate([table[:0], *came.values()])
        frontier = Frontier(*asked.T)
        if self._excluding:
            keys = [self._link_keys(rank, part[:, 0]) for rank, part in came.items()]
            frontier = frontier._replace(link_keys=xp.concatenate([frontier.ids[:0], *keys]))
        found = xp.stack(self._draw(rule, frontier)[: 2 + self._edge_ids], axis=1)
        firsts = [0, *accumulate(map(len, came.values()))]
        ends = xp.searchsorted(xp.ascontiguousarray(found[:, 0]), xp.asarray(firsts)).tolist()
        replies = {rank: found[a:b] for rank, (a, b) in zip(came, pairwise(ends), strict=True)}
        for reply, first in zip(replies.values(), firsts, strict=False):
            reply[:, 0] -= first
        replies = self._trade(replies)
        for rank, reply in replies.items():
            reply[:, 0] = order[reply[:, 0] + cuts[rank]]
        found = xp.concatenate([found[:0], *replies.values()])
        found = found[xp.argsort(found[:, 0], kind="stable")]
        return HopEdges(found[:, 0], found[:, 1], found[:, -1])

    def _trade(self, parts: dict[int, Array]) -> dict[int, Array]:
        parts, rank = {rank: part for rank, part in parts.items() if len(part)}, self._ctx.rank
        own = {rank: parts.pop(rank)} if rank in parts else {}
        return all_to_all(parts, self._ctx) | own

    def _draw(self, rule: DrawRule, frontier: Frontier) -> HopEdges:
        xp, given = self._xp, self._given
        ends = xp.stack([frontier.ids, frontier.ids + 1], axis=1).reshape(-1)
        if self._routed:  # the offset after this rank's last is the next rank's
            beyond, last = ends == given.offsets.local_range.stop, given.neighbours.local_range.stop
            spans = xp.where(beyond, last, self._read(given.offsets, xp.where(beyond, -1, ends)))
        else:
            spans = self._read(given.offsets, ends)
        cols = places = xp.empty(0, np.int64)
        with self._call.deferring_errors():
            cols, places = self._chooser.choose(self._call.scratch, rule, frontier, spans)
        sources = self._read(given.neighbours, places)
        if self._edge_ids and given.edge_ids is not None:
            places = self._read(given.edge_ids, places)
        if not given.aligned and (bad := (sources < 0) | (sources >= given.sources)).any():
            with self._call.deferring_errors():
                raise self._relation.error(
                    SampleFault.NEIGHBOUR, int(frontier.ids[cols[bad.argmax()]])
                )
            return HopEdges(cols[:0].astype(np.int64), sources[:0], places[:0])
        return HopEdges(cols.astype(np.int64), sources, places)

    def _read(self, tensor: DistTensor, ids: Array) -> Array:
        if not self._routed:
            return tensor.gather(ids, check=False).astype(np.int64, copy=False)
        values, span = self._xp.empty(len(ids), tensor.numpy_dtype), tensor.window.span
        if len(ids):
            with self._call.scratch.inner() as step:
                out = StridedRows(arrays.address_of(values), span.width, 0, len(ids))
                tensor._column().shard.read(step, len(ids), step.adopt(ids), out, span)
        return values.astype(np.int64, copy=False)
