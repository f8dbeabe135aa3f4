"""Draws one hop on edges that this rank's kernels cannot reach."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from spanmem.collectives.values import all_to_all
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.topology import EdgeRelation
from spanmem.graph.sampling.kernels.structs import DrawRule, SampleFault
from spanmem.graph.sampling.remote.chooser import EdgeChooser, Frontier
from spanmem.store.backend.call import StoreCall
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.tensor import DistTensor


class HopEdges(NamedTuple):
    """The edges that a hop drew, as int64 arrays in the order of their targets."""

    cols: Array
    """Each edge's target, as an index into the frontier."""
    sources: Array
    edge_ids: Array
    """These have no meaning unless the plan asks for edge ids."""


class RemoteHop:
    """Draws the hops of one sample on one edge type.

    If each rank holds all the edges of its targets, targets are sent to their owners, who draw and
    send only the sample back. Otherwise the rank that wants the sample draws, and gathers the
    offsets and neighbours that it needs.

    An error about the graph's values is deferred to the call's next comparison, so that every rank
    still makes the collective calls that the others wait for.
    """

    def __init__(
        self, call: StoreCall, relation: EdgeRelation, plan: SamplePlan, excluding: bool
    ) -> None:
        adjacency = relation.adjacency
        self._call = call
        self._relation = relation
        self._adjacency = adjacency
        self._ctx = adjacency.offsets.ctx
        self._xp = arrays.namespace(call.scratch.gpu)
        self._wants_edge_ids = plan.edge_ids
        self._excluding = excluding
        self._owners_draw = adjacency.aligned and not all(
            tensor.column().is_read_alone for tensor in adjacency.tensors
        )
        self._chooser = EdgeChooser(
            call.scratch, relation, plan, own_shard=self._owners_draw, excluding=excluding
        )

    def exclude(self, links: Array) -> None:
        """Give this rank's `link_table` to the ranks that draw. All ranks call this together."""
        xp = self._xp
        if not self._owners_draw:
            self._chooser.exclude(xp.asarray(links))
            return
        bounds = np.searchsorted(links[0], self._owner_bounds()).tolist()
        pairs = xp.asarray(np.ascontiguousarray(links.T))
        received = self._exchange(_split_by_rank(pairs, bounds))
        ranks = sorted(received)
        keys = [self._link_keys(rank, received[rank][:, 0]) for rank in ranks]
        sources = [received[rank][:, 1] for rank in ranks]
        table = xp.concatenate([xp.empty(0, np.int64), *keys, *sources])
        self._chooser.exclude(table.reshape(2, sum(map(len, keys))))

    def _link_keys(self, rank: int, targets: Array) -> Array:
        """Return keys that hold the rank, since its links are left out of its own sample only."""
        return targets + rank * self._adjacency.num_targets

    def _owner_bounds(self) -> Sequence[int]:
        """Return the first target of each rank, and the end of the last rank's."""
        return self._adjacency.offsets.backend.sharding.bounds

    def draw(self, rule: DrawRule, frontier: Frontier) -> HopEdges:
        """Draw edges for this rank's frontier. All ranks call this together."""
        if not self._owners_draw:
            return self._draw_here(rule, frontier)
        xp = self._xp

        # Send each target to its owner, as a row with an item for each field of the frontier.
        owner_bounds = self._owner_bounds()
        owners = xp.searchsorted(xp.asarray(owner_bounds[1:-1]), frontier.ids, side="right")
        order = xp.argsort(owners, kind="stable")
        bounds = xp.searchsorted(owners[order], xp.arange(len(owner_bounds))).tolist()
        targets = xp.stack([array for array in frontier if array is not None], axis=1)[order]
        requests = self._exchange(_split_by_rank(targets, bounds))

        no_edges, replies = self._answer(rule, requests, no_targets=targets[:0])
        replies = self._exchange(replies)

        # A reply's first column indexes the request. Make it index the frontier, and sort by that.
        for rank, reply in replies.items():
            reply[:, 0] = order[reply[:, 0] + bounds[rank]]
        edges = xp.concatenate([no_edges, *replies.values()])
        edges = edges[xp.argsort(edges[:, 0], kind="stable")]
        return HopEdges(cols=edges[:, 0], sources=edges[:, 1], edge_ids=edges[:, -1])

    def _answer(
        self, rule: DrawRule, requests: dict[int, Array], no_targets: Array
    ) -> tuple[Array, dict[int, Array]]:
        """Draw for all ranks' requests at once. Return an empty reply, and the reply to each rank.

        A reply has a row for each edge: its target's index in the request, its source, and its id
        if that is wanted. ``no_targets`` is an empty request.
        """
        xp = self._xp
        targets = xp.concatenate([no_targets, *requests.values()])
        frontier = Frontier(*targets.T)  # the fields that were not sent are the last ones
        if self._excluding:
            keys = [self._link_keys(rank, request[:, 0]) for rank, request in requests.items()]
            frontier = frontier._replace(link_keys=xp.concatenate([frontier.ids[:0], *keys]))
        drawn = self._draw_here(rule, frontier)
        columns = [drawn.cols, drawn.sources]
        if self._wants_edge_ids:
            columns.append(drawn.edge_ids)
        edges = xp.stack(columns, axis=1)

        target_bounds = [0, *accumulate(map(len, requests.values()))]
        cols = xp.ascontiguousarray(edges[:, 0])
        edge_bounds = xp.searchsorted(cols, xp.asarray(target_bounds)).tolist()
        replies = {}
        for index, rank in enumerate(requests):
            reply = edges[edge_bounds[index] : edge_bounds[index + 1]]
            reply[:, 0] -= target_bounds[index]
            replies[rank] = reply
        return edges[:0], replies

    def _exchange(self, parts: dict[int, Array]) -> dict[int, Array]:
        """Send each rank its part, and return those received. Empty parts are left out."""
        rank = self._ctx.rank
        outgoing = {peer: part for peer, part in parts.items() if len(part)}
        own = {rank: outgoing.pop(rank)} if rank in outgoing else {}
        return all_to_all(outgoing, self._ctx) | own

    def _draw_here(self, rule: DrawRule, frontier: Frontier) -> HopEdges:
        """Choose the targets' edges on this rank, and read their sources and ids."""
        adjacency = self._adjacency
        edge_ranges = self._read_edge_ranges(frontier.ids)
        cols = positions = self._xp.empty(0, np.int64)
        with self._call.deferring_errors():
            cols, positions = self._chooser.choose(self._call.scratch, rule, frontier, edge_ranges)
        sources = self._read(adjacency.neighbours, positions)
        edge_ids = positions
        if self._wants_edge_ids and adjacency.edge_ids is not None:
            edge_ids = self._read(adjacency.edge_ids, positions)
        if not adjacency.aligned:  # a caller's own tensors, whose values were never checked
            is_bad = (sources < 0) | (sources >= adjacency.num_sources)
            if is_bad.any():
                with self._call.deferring_errors():
                    target = int(frontier.ids[cols[is_bad.argmax()]])
                    raise self._relation.error(SampleFault.NEIGHBOUR, target)
                return HopEdges(cols[:0].astype(np.int64), sources[:0], edge_ids[:0])
        return HopEdges(cols.astype(np.int64), sources, edge_ids)

    def _read_edge_ranges(self, targets: Array) -> Array:
        """Return the start and the end of each target's edges, one after the other."""
        xp = self._xp
        offsets = self._adjacency.offsets
        indices = xp.stack([targets, targets + 1], axis=1).reshape(-1)
        if not self._owners_draw:
            return self._read(offsets, indices)
        # The offset after this rank's last target lies on the next rank, but its value is known.
        is_remote = indices == offsets.local_range.stop
        end_of_own_edges = self._adjacency.neighbours.local_range.stop
        local_values = self._read(offsets, xp.where(is_remote, -1, indices))
        return xp.where(is_remote, end_of_own_edges, local_values)

    def _read(self, tensor: DistTensor, indices: Array) -> Array:
        """Return some items as int64: from this rank's shard if owners draw, else by a gather."""
        if not self._owners_draw:
            return tensor.gather(indices, check=False).astype(np.int64, copy=False)
        count = len(indices)
        values = self._xp.empty(count, tensor.numpy_dtype)
        if count:
            span = tensor.window.byte_range
            with self._call.scratch.inner() as scratch:
                out = StridedRows.packed(arrays.address_of(values), width=span.width, count=count)
                tensor.column().shard.read(scratch, count, scratch.adopt(indices), out, span)
        return values.astype(np.int64, copy=False)


def _split_by_rank(rows: Array, bounds: list[int]) -> dict[int, Array]:
    return {rank: rows[start:stop] for rank, (start, stop) in enumerate(pairwise(bounds))}
