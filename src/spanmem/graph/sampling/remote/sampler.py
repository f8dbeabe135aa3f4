"""Samples a graph that lies on other ranks or on the disk, a hop at a time."""

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.direct.sampler import seeds_error
from spanmem.graph.sampling.inputs.request import SampleRequest
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample, words_like
from spanmem.graph.sampling.kernels.structs import BATCH_STEP
from spanmem.graph.sampling.kernels.unique import appended, operand
from spanmem.graph.sampling.remote.chooser import Frontier
from spanmem.graph.sampling.remote.hop import RemoteHop
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.operands import InputArray


class RemoteSampler:
    """Making one checks the request, and needs no other rank. All ranks then call `sample`.

    Nodes are kept as keys: ``batch * span + node``, or where seeds are not disjoint just the node.
    """

    def __init__(self, call: StoreCall, topology: GraphTopology, request: SampleRequest) -> None:
        if error := seeds_error(topology, request):
            raise error
        self._call, self._topology, self._request = call, topology, request
        self._xp = xp = arrays.namespace(call.scratch.gpu)
        self._askers = [
            RemoteHop(call, relation, request.plan, excluding=number in request.excluded)
            for number, relation in enumerate(topology.relations)
        ]
        self._spans = [max(count, 1) for count in topology.counts]
        self._keys = [xp.empty(0, np.int64) for _ in topology.counts]
        limits = [xp.empty(0, np.int64)]
        for kind, first, ids, times in request.seeds:
            self._keys[kind] = self._here(ids)
            if request.plan.disjoint:
                self._keys[kind] += xp.arange(first, first + ids.size) * self._spans[kind]
            limits += [self._here(times)] if times else []
        self._limits = xp.concatenate(limits)

    def _here(self, values: InputArray) -> Array:
        with self._call.scratch.inner() as step:
            address = values.ids(step, 0, values.size) if values.size else 0
            return step.view(address, values.size, np.int64).copy()

    def sample(self) -> PackedSample:
        plan, relations = self._request.plan, self._topology.relations
        nodes, none = [[len(keys) for keys in self._keys]], self._xp.empty(0, np.int64)
        starts, stages = [0] * len(self._keys), {}
        for number, links in self._request.excluded.items():
            self._askers[number].exclude(links)
        for hop, fanouts in enumerate(plan.fanouts):
            for number, relation in enumerate(relations):
                targets = range(starts[relation.target], nodes[-1][relation.target])
                found = self._hop(hop, number, targets) if fanouts[number] else [none] * 3
                stages[hop, number] = found[: 2 + plan.edge_ids]
            starts = starts if plan.blocks else nodes[-1]
            nodes.append([len(keys) for keys in self._keys])
        self._call.compare()
        parts = []
        for keys, span in zip(self._keys, self._spans, strict=True):
            parts += [keys % span, keys // span] if plan.disjoint else [keys]
        for run in plan.runs(len(relations)):
            parts += [part for same in zip(*map(stages.get, run), strict=True) for part in same]
        numbers, hops = range(len(relations)), range(len(plan.fanouts))
        edges = [[len(stages[hop, number][0]) for number in numbers] for hop in hops]
        return PackedSample(self._joined(parts), nodes, edges)

    def _hop(self, hop: int, number: int, targets: range) -> list[Array]:
        """Gives rows, columns and edge ids."""
        xp, step = self._xp, self._call.scratch
        plan, seed = self._request.plan, self._request.seed
        relation = self._topology.relations[number]
        keys, span = self._keys[relation.target], self._spans[relation.target]
        keys = keys[targets.start : targets.stop]
        batch, ids = (keys // span, keys % span) if plan.disjoint else (None, keys)
        seeds = xp.full(len(ids), seed, np.int64) if batch is None else seed + batch * BATCH_STEP
        frontier = Frontier(ids, seeds)
        if plan.timed and relation.adjacency.times is not None:
            real_limits = xp.full(len(ids), int(plan.real_limits), np.int64)
            frontier = Frontier(ids, seeds, self._limits[batch], real_limits)
        found = self._askers[number].ask(plan.rule(hop, number, relation.adjacency), frontier)
        keys, span = found.sources, self._spans[relation.source]
        if batch is not None:
            keys, span = batch[found.cols] * span + keys, span * max(self._seed_count(), 1)
        known = operand(step, self._keys[relation.source])
        self._keys[relation.source], rows = appended(step, known, operand(step, keys), span)
        return [rows, found.cols + targets.start, found.ids]

    def _seed_count(self) -> int:
        return sum(each.ids.size for each in self._request.seeds)

    def _joined(self, parts: list[Array]) -> Array:
        step, count = self._call.scratch, sum(map(len, parts))

        def write(address: int) -> None:
            self._xp.concatenate(parts, out=step.view(address, count, np.int64))

        return words_like(step, self._request.like, count, write)
