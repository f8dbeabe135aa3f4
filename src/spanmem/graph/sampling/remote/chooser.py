"""Runs the kernels that choose edges, for targets whose ranges of edges were looked up already."""

from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.topology import EdgeRelation, csr_edges, edge_column
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.structs import (
    MAX_BLOCKS,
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

# The cells: a row of faults, and then these.
_EDGE_COUNT, _TARGET_START, _TARGET_STOP = range(len(SampleFault), len(SampleFault) + 3)


class Frontier(NamedTuple):
    """The targets of a hop. Each field is that of `HopTargets`, as an int64 array or None."""

    ids: Array
    rng_seeds: Array
    seed_times: Array = None
    float_seed_times: Array = None
    link_keys: Array = None


class EdgeChooser:
    """Chooses the positions of one edge type's sampled edges. No other rank takes part.

    Its kernels read weights and times where they lie, and so the neighbours if it is ``excluding``
    links. With ``own_shard`` it reads only this rank's shard of each. If one lies on the disk, the
    CPU's kernels run, even on a rank with a GPU.
    """

    def __init__(
        self,
        scratch: ScratchSpace,
        relation: EdgeRelation,
        plan: SamplePlan,
        *,
        own_shard: bool,
        excluding: bool,
    ) -> None:
        adjacency = relation.adjacency
        weights, times = plan.weights_and_times(adjacency)
        neighbours = adjacency.neighbours if excluding else None
        self._relation = relation
        self._edges = csr_edges(
            adjacency,
            weights=_column_in_place(weights, own_shard),
            times=_column_in_place(times, own_shard),
            neighbours=_column_in_place(neighbours, own_shard),
        )
        self._links: Array = None
        self._weights_unchecked = weights is not None and not adjacency.aligned
        self._stored_columns = [
            tensor.column() for tensor in (weights, times, neighbours) if tensor is not None
        ]
        locations = {column.location for column in self._stored_columns}
        if locations == {"cuda", "disk"}:
            raise ValueError(
                "of the weights, times and neighbours that this draw reads, one lies on the GPU "
                "and one on the disk; build the graph with location='cpu' or 'disk'"
            )
        self._moves_to_host = scratch.gpu is not None and "disk" in locations

    def exclude(self, links: Array) -> None:
        """Leave these links out of every draw: a `LinkTable`'s two rows, on the rank's device."""
        if links.size:
            self._links = links.get() if self._moves_to_host else links

    def choose(
        self, outer: ScratchSpace, rule: DrawRule, frontier: Frontier, edge_ranges: Array
    ) -> tuple[Array, Array]:
        """Return each chosen edge's target, as an index into ``frontier``, and its position.

        ``edge_ranges`` has the start and the end of each target's edges. This waits for the GPU.
        """
        if not self._moves_to_host:
            with outer.inner() as scratch:
                return self._choose(scratch, rule, frontier, edge_ranges)
        with outer.on_host() as scratch:
            on_host = Frontier._make(None if array is None else array.get() for array in frontier)
            cols, positions = self._choose(scratch, rule, on_host, edge_ranges.get())
        xp = arrays.namespace(outer.gpu)
        return xp.asarray(cols), xp.asarray(positions)

    def _choose(
        self, scratch: ScratchSpace, rule: DrawRule, frontier: Frontier, edge_ranges: Array
    ) -> tuple[Array, Array]:
        target_count = len(frontier.ids)
        hop = self._hop_without_room(scratch, rule, frontier, edge_ranges)

        # With no room for edges, the drawing kernel only adds up their number.
        launches.count_launch(hop, target_count).run(scratch)
        launches.draw_launch(hop, target_count).run(scratch)
        edge_count = self._read_edge_count(scratch, hop)
        launches.check_size(edge_count)

        xp = arrays.namespace(scratch.gpu)
        cols = xp.empty(edge_count, np.int32)
        positions = xp.empty(edge_count, np.int64)
        if edge_count:
            drawn = DrawnEdges(
                size=hop.drawn.size,
                capacity=edge_count,
                cols=arrays.address_of(cols),
                edge_ids=arrays.address_of(positions),
            )
            launches.draw_launch(hop._replace(drawn=drawn), target_count).run(scratch)
            if self._weights_unchecked:  # counting stops early, so the draw may meet a bad weight
                self._read_edge_count(scratch, hop)
        for column in self._stored_columns:
            column.region.drop_mapped_pages()
        return cols, positions

    def _hop_without_room(
        self, scratch: ScratchSpace, rule: DrawRule, frontier: Frontier, edge_ranges: Array
    ) -> Hop:
        """Return the kernels' arguments, with no room for edges and no table for their sources."""
        target_count = len(frontier.ids)
        cells = upload_words(scratch, [[-1] * len(SampleFault), [0, 0, target_count]])
        targets = HopTargets(
            ids=_address_of(scratch, frontier.ids),
            batch=0,
            start=cells + 8 * _TARGET_START,
            stop=cells + 8 * _TARGET_STOP,
            seed_times=_address_of(scratch, frontier.seed_times),
            rng_seeds=_address_of(scratch, frontier.rng_seeds),
            rng_seed_stride=1,
            edge_ranges=_address_of(scratch, edge_ranges),
            float_seed_times=_address_of(scratch, frontier.float_seed_times),
            link_keys=_address_of(scratch, frontier.link_keys),
        )
        excluded = 0
        if self._links is not None:
            table = LinkTable(keys=_address_of(scratch, self._links), size=self._links.shape[1])
            excluded = upload_words(scratch, [table])
        hop_scratch = HopScratch(
            faults=cells,
            block_sums=scratch.take(8 * MAX_BLOCKS),
            draw_counts=scratch.take(4 * target_count + 4),
        )
        return Hop(
            edges=self._edges,
            rule=rule,
            targets=targets,
            nodes=NodeTable(),
            drawn=DrawnEdges(size=cells + 8 * _EDGE_COUNT),
            scratch=hop_scratch,
            excluded=excluded,
        )

    def _read_edge_count(self, scratch: ScratchSpace, hop: Hop) -> int:
        """Wait for the kernels, raise the first fault that they found, and return their count."""
        cells = read_words(scratch, hop.scratch.faults, _EDGE_COUNT + 1)
        for fault in SampleFault:
            if cells[fault] >= 0:
                raise self._relation.error(fault, cells[fault])
        return cells[_EDGE_COUNT]


def _address_of(scratch: ScratchSpace, values: Array) -> int:
    """Return where kernels can read the values while ``scratch`` lasts, or 0 for None."""
    if values is None:
        return 0
    return scratch.adopt(arrays.namespace(scratch.gpu).ascontiguousarray(values))


def _column_in_place(tensor: DistTensor | None, own_shard: bool) -> EdgeColumn:
    """Describe a tensor, or this rank's shard of it, to kernels that read it where it lies."""
    if tensor is None:
        return EdgeColumn()
    source = tensor.column().shard if own_shard else tensor.column().reader
    if not isinstance(source, MemoryRowSource | DiskRowSource):
        raise ValueError(
            "to draw by weights or times, or to exclude links, where the tensors are distributed "
            "or cached, build the graph with from_edges or from_dataset; or give from_csr mapped "
            "tensors with no cache"
        )
    return edge_column(tensor, source.rows)
