"""Samples a graph that lies on other ranks or on the disk, one hop at a time."""

from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.plan import Stage
from spanmem.graph.sampling.inputs.request import SampleRequest
from spanmem.graph.sampling.inputs.seeds import find_seed_error
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample, write_output
from spanmem.graph.sampling.kernels.structs import BATCH_SEED_STEP
from spanmem.graph.sampling.kernels.unique import append_new_nodes
from spanmem.graph.sampling.remote.chooser import Frontier
from spanmem.graph.sampling.remote.hop import RemoteHop
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.operands import InputArray


class _StageEdges(NamedTuple):
    """A stage's edges. ``rows`` and ``cols`` index the sampled nodes of their types."""

    rows: Array
    cols: Array
    edge_ids: Array


class RemoteSampler:
    """Draws one sample. Making it checks the seeds, with no other rank. All then call `sample`.

    Sampled nodes are kept as keys: ``batch * id_bound + node`` if the seeds are disjoint, and
    otherwise just the node's id.
    """

    def __init__(self, call: StoreCall, topology: GraphTopology, request: SampleRequest) -> None:
        if error := find_seed_error(topology, request.seeds):
            raise error
        xp = arrays.namespace(call.scratch.gpu)
        self._xp = xp
        self._call = call
        self._topology = topology
        self._request = request
        self._hops = [
            RemoteHop(call, relation, request.plan, excluding=edge_type in request.excluded)
            for edge_type, relation in enumerate(topology.relations)
        ]
        self._id_bounds = [max(count, 1) for count in topology.node_counts]
        self._seed_count = sum(typed.ids.size for typed in request.seeds)

        self._keys = [xp.empty(0, np.int64) for _ in topology.node_counts]
        """The nodes of each type so far."""
        seed_times = [xp.empty(0, np.int64)]
        for node_type, first, ids, times in request.seeds:
            keys = self._copy_to_device(ids)
            if request.plan.disjoint:
                keys += xp.arange(first, first + ids.size) * self._id_bounds[node_type]
            self._keys[node_type] = keys
            if times:
                seed_times.append(self._copy_to_device(times))
        self._seed_times = xp.concatenate(seed_times)
        """The bits of each seed's time, by batch."""

    def _copy_to_device(self, values: InputArray) -> Array:
        """Return a caller's ids, or the bits of 64-bit times, as int64 on the rank's device."""
        with self._call.scratch.inner() as scratch:
            address = values.ids(scratch, 0, values.size) if values.size else 0
            return scratch.view(address, values.size, np.int64).copy()

    def sample(self) -> PackedSample:
        """Draw all hops. All ranks call this together, and all ranks raise the same error."""
        plan = self._request.plan
        for edge_type, links in self._request.excluded.items():
            self._hops[edge_type].exclude(links)

        none = self._xp.empty(0, np.int64)
        stages: dict[Stage, _StageEdges] = {}
        node_counts = [[len(keys) for keys in self._keys]]
        edge_counts = []
        starts = [0] * len(self._keys)
        for hop, fanouts in enumerate(plan.fanouts):
            stops = node_counts[-1]
            for edge_type, relation in enumerate(self._topology.relations):
                stage = hop, edge_type
                if fanouts[edge_type]:
                    targets = range(starts[relation.target_type], stops[relation.target_type])
                    stages[stage] = self._draw_stage(stage, targets)
                else:
                    stages[stage] = _StageEdges(rows=none, cols=none, edge_ids=none)
            if not plan.blocks:
                starts = stops
            node_counts.append([len(keys) for keys in self._keys])
            edge_counts.append([len(stages[hop, each].rows) for each in range(len(fanouts))])
        self._call.all_gather_or_raise()
        return PackedSample(self._pack(stages), node_counts, edge_counts)

    def _draw_stage(self, stage: Stage, targets: range) -> _StageEdges:
        """Draw for a range of the nodes of the targets' type, and append the new sources."""
        _, edge_type = stage
        relation = self._topology.relations[edge_type]
        frontier, batch = self._frontier(edge_type, targets)
        rule = self._request.plan.rule(stage, relation.adjacency)
        edges = self._hops[edge_type].draw(rule, frontier)

        keys = edges.sources
        key_bound = self._id_bounds[relation.source_type]
        if batch is not None:
            keys = batch[edges.cols] * key_bound + keys
            key_bound *= max(self._seed_count, 1)
        known = self._as_input(self._keys[relation.source_type])
        self._keys[relation.source_type], rows = append_new_nodes(
            self._call.scratch, known, self._as_input(keys), key_bound
        )
        edge_ids = edges.edge_ids if self._request.plan.edge_ids else None
        return _StageEdges(rows=rows, cols=edges.cols + targets.start, edge_ids=edge_ids)

    def _frontier(self, edge_type: int, targets: range) -> tuple[Frontier, Array]:
        """Return a stage's targets, and their batch, which is None unless seeds are disjoint."""
        xp = self._xp
        plan = self._request.plan
        rng_seed = self._request.rng_seed
        relation = self._topology.relations[edge_type]
        keys = self._keys[relation.target_type][targets.start : targets.stop]
        if not plan.disjoint:
            return Frontier(ids=keys, rng_seeds=xp.full(len(keys), rng_seed, np.int64)), None
        id_bound = self._id_bounds[relation.target_type]
        batch = keys // id_bound
        frontier = Frontier(ids=keys % id_bound, rng_seeds=rng_seed + batch * BATCH_SEED_STEP)
        if plan.timed and relation.adjacency.times is not None:
            frontier = frontier._replace(
                seed_times=self._seed_times[batch],
                float_seed_times=xp.full(len(keys), int(plan.float_seed_times), np.int64),
            )
        return frontier, batch

    def _as_input(self, keys: Array) -> InputArray:
        return InputArray(keys.astype(np.int64, copy=False), self._call.scratch.gpu, "ids")

    def _pack(self, stages: dict[Stage, _StageEdges]) -> Array:
        """Return the sample as `PackedSample.words`."""
        plan = self._request.plan
        scratch = self._call.scratch
        parts = []
        for keys, id_bound in zip(self._keys, self._id_bounds, strict=True):
            parts += [keys % id_bound, keys // id_bound] if plan.disjoint else [keys]
        for group in plan.edge_groups(len(self._topology.relations)):
            parts += [stages[stage].rows for stage in group]
            parts += [stages[stage].cols for stage in group]
            if plan.edge_ids:
                parts += [stages[stage].edge_ids for stage in group]
        count = sum(map(len, parts))

        def write(address: int) -> None:
            self._xp.concatenate(parts, out=scratch.view(address, count, np.int64))

        return write_output(scratch, self._request.like, count, write)
