"""Samples a graph that kernels can reach, with no wait between hops.

Room for each hop is a guess from earlier calls. A sample that does not fit is drawn again in more,
and comes out the same.
"""

import contextlib
import weakref
from functools import partial

from spanmem.errors import OutOfMemory
from spanmem.graph.sampling.direct.program import SampleCapacity, roomy
from spanmem.graph.sampling.direct.workspace import SamplerWorkspace
from spanmem.graph.sampling.inputs.request import SamplePlan, SampleRequest
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample, words_like
from spanmem.graph.sampling.kernels.structs import SampleFault
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.scratch import ScratchSpace

_MOST_PLANS, _MOST_IDLE = 4, 8
_SHARES_OF_BUDGET = 8
_SMALL_BYTES = 1 << 20


class DirectSampler:
    """Any number of threads may sample at once, since a call takes its workspace away.

    Those kept on a GPU are freed before anything spills. A CPU keeps only their sizes.
    """

    def __init__(self, runtime: Runtime, topology: GraphTopology) -> None:
        self._runtime, self._topology = runtime, topology
        self._kept: dict[SamplePlan, SamplerWorkspace] = {}
        self._learned: dict[SamplePlan, tuple[SampleCapacity, int]] = {}
        self._unknown = SampleCapacity((0,) * len(topology.counts)), 0
        runtime.memory.caches.append(self._kept.clear)
        self._unlist = weakref.finalize(self, runtime.memory.caches.remove, self._kept.clear)

    def close(self) -> None:
        self._unlist()
        self._kept.clear()

    def sample(self, step: ScratchSpace, request: SampleRequest) -> PackedSample:
        if request.plan in self._learned:
            with contextlib.suppress(OutOfMemory):  # earlier samples may have been larger
                return self._sample(step, request)
        return self._sample(step, request)

    def _sample(self, step: ScratchSpace, request: SampleRequest) -> PackedSample:
        """What was learned is kept only if it succeeds."""
        plan = request.plan
        space = self._kept.pop(plan, None)
        sizes, idle = self._learned.pop(plan, self._unknown)
        for kind, _, ids, _ in request.seeds:
            if ids.shape[0] > sizes.seeds[kind]:
                seeds = *sizes.seeds[:kind], roomy(ids.shape[0]), *sizes.seeds[kind + 1 :]
                sizes = SampleCapacity(seeds, sizes.edges)
        while True:
            if space is None or space.sizes is not sizes:
                space = None  # first, so that its memory can be used again
                with step.inner() as inner:
                    space = SamplerWorkspace(inner, self._topology, plan, sizes)
            try:
                cells = space.run(step, request)
                if max(cells[: space.shape.seed]) >= 0:
                    raise self._error(request, cells)
                if not (short := _shortfalls(space, cells)):
                    outcome = self._outcome(step, request, space, cells)
                    break
            finally:
                space.release(step)
            sizes = SampleCapacity(sizes.seeds, {**sizes.edges, **short})
        self._remember(plan, space, idle + 1 if _is_idle(space, cells) else 0)
        return outcome

    def _outcome(
        self, step: ScratchSpace, request: SampleRequest, space: SamplerWorkspace, cells: list[int]
    ) -> PackedSample:
        plan = request.plan
        nodes = [[max(cells[cell], 0) for cell in ends] for ends in space.shape.ends]
        edges = [[0] * len(fanouts) for fanouts in plan.fanouts]
        count = sum(nodes[-1]) * (1 + plan.disjoint)
        for (hop, relation), slot in space.shape.slots.items():
            edges[hop][relation] = cells[slot.size]
            count += cells[slot.size] * (2 + plan.edge_ids)
        write = partial(space.hand_over, step, count=count)
        return PackedSample(words_like(step, request.like, count, write), nodes, edges)

    def _remember(self, plan: SamplePlan, space: SamplerWorkspace, idle: int) -> None:
        budget = self._runtime.memory.pools[self._runtime.memory.compute_tier].budget
        if idle >= _MOST_IDLE or space.nbytes > budget // _SHARES_OF_BUDGET:
            return
        self._learned[plan] = space.sizes, idle
        if self._runtime.gpu and self._unlist.alive:
            self._kept[plan] = space
        if len(self._learned) > _MOST_PLANS:
            for old in list(self._learned)[:-_MOST_PLANS]:
                self._learned.pop(old, None)
                self._kept.pop(old, None)

    def _error(self, request: SampleRequest, cells: list[int]) -> Exception:
        cell = next(cell for cell, value in enumerate(cells) if value >= 0)
        group, fault = divmod(cell, len(SampleFault))
        if group:
            return self._topology.relations[group - 1].error(SampleFault(fault), cells[cell])
        return seeds_error(self._topology, request) or ValueError("the seeds changed meanwhile")


def seeds_error(topology: GraphTopology, request: SampleRequest) -> Exception | None:
    """The slow way to tell."""
    for kind, _, ids, times in request.seeds:
        if ids.size:
            values = ids.value.tolist()
            for seed in min(values), max(values):
                if not 0 <= seed < topology.counts[kind]:
                    return topology.seed_error(kind, seed)
        if times and bool((times.value != times.value).any()):
            return ValueError("seed_times has a NaN; give each seed a time, or infinity")
    return None


def _shortfalls(space: SamplerWorkspace, cells: list[int]) -> dict[tuple[int, int], int]:
    slots = space.shape.slots.items()
    return {stage: roomy(cells[s.size]) for stage, s in slots if cells[s.size] > s.capacity}


def _is_idle(space: SamplerWorkspace, cells: list[int]) -> bool:
    slots = space.shape.slots.values()
    return space.nbytes > _SMALL_BYTES and sum(s.capacity - 4 * cells[s.size] for s in slots) > 0
