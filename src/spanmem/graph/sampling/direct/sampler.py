"""Samples a graph that kernels can reach, and learns how much room its samples need.

The worst case is the product of the fanouts, so each hop's room is a guess from earlier calls.
A sample that does not fit is drawn again with more room, and comes out the same.
"""

import contextlib
import weakref
from functools import partial

from spanmem.errors import OutOfMemory
from spanmem.graph.sampling.direct.program import SampleCapacity
from spanmem.graph.sampling.direct.workspace import SamplerWorkspace
from spanmem.graph.sampling.inputs.plan import SamplePlan, Stage
from spanmem.graph.sampling.inputs.request import SampleRequest
from spanmem.graph.sampling.inputs.seeds import find_seed_error
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample, write_output
from spanmem.graph.sampling.kernels.structs import SampleFault
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.scratch import ScratchSpace

_MAX_CACHED_PLANS = 4
_MAX_UNDERUSED_CALLS = 8  # after so many in a row, a capacity is learned anew
_BUDGET_DIVISOR = 8  # a workspace is cached only if it takes at most this part of the budget
_SMALL_WORKSPACE_BYTES = 1 << 20


class DirectSampler:
    """Draws samples in workspaces, of which it caches one for each recent plan.

    Any number of threads may sample at once, since a call takes its workspace out of the cache.
    Cached workspaces are freed before anything spills. On a CPU only their capacities are kept.
    """

    def __init__(self, runtime: Runtime, topology: GraphTopology) -> None:
        self._runtime = runtime
        self._topology = topology
        self._workspaces: dict[SamplePlan, SamplerWorkspace] = {}
        self._learned: dict[SamplePlan, tuple[SampleCapacity, int]] = {}
        """For each plan, its capacity, and how many calls in a row have used little of it."""
        self._nothing_learned = SampleCapacity(seeds=(0,) * len(topology.node_counts)), 0
        caches = runtime.memory.caches
        caches.append(self._workspaces.clear)
        self._unregister_cache = weakref.finalize(self, caches.remove, self._workspaces.clear)

    def close(self) -> None:
        self._unregister_cache()
        self._workspaces.clear()

    def sample(self, scratch: ScratchSpace, request: SampleRequest) -> PackedSample:
        """Draw a sample on the stream of ``scratch``. The graph has been read when this returns."""
        if request.plan in self._learned:
            # Earlier samples may have been larger. A failure forgets them, so try once more.
            with contextlib.suppress(OutOfMemory):
                return self._sample(scratch, request)
        return self._sample(scratch, request)

    def _sample(self, scratch: ScratchSpace, request: SampleRequest) -> PackedSample:
        """Draw until the sample fits. What was learned of the plan is kept only on success."""
        plan = request.plan
        workspace = self._workspaces.pop(plan, None)
        capacity, underused_calls = self._learned.pop(plan, self._nothing_learned)
        for typed in request.seeds:
            if typed.ids.shape[0] > capacity.seeds[typed.node_type]:
                capacity = capacity.with_seeds(typed.node_type, typed.ids.shape[0])
        while True:
            if workspace is None or workspace.capacity is not capacity:
                workspace = None  # free the old one first, so that its memory can be used again
                with scratch.inner() as inner:
                    workspace = SamplerWorkspace(inner, self._topology, plan, capacity)
            try:
                cells = workspace.run(scratch, request)
                if max(cells[: workspace.layout.fault_cell_count]) >= 0:
                    raise self._fault_error(request, cells)
                overflows = _overflowing_stages(workspace, cells)
                if not overflows:
                    packed = self._pack(scratch, request, workspace, cells)
                    break
            finally:
                workspace.release(scratch)
            capacity = capacity.with_edges(overflows)
        underused_calls = underused_calls + 1 if _is_underused(workspace, cells) else 0
        self._remember(plan, workspace, underused_calls)
        return packed

    def _pack(
        self,
        scratch: ScratchSpace,
        request: SampleRequest,
        workspace: SamplerWorkspace,
        cells: list[int],
    ) -> PackedSample:
        """Copy a sample out of its workspace, into a new array of the caller's library."""
        plan = request.plan
        layout = workspace.layout
        node_counts = [[max(cells[cell], 0) for cell in row] for row in layout.node_count_cells]
        edge_counts = [[0] * len(fanouts) for fanouts in plan.fanouts]
        word_count = sum(node_counts[-1]) * (2 if plan.disjoint else 1)
        words_per_edge = 3 if plan.edge_ids else 2
        for (hop, edge_type), stage in layout.stages.items():
            edge_count = cells[stage.edge_count_cell]
            edge_counts[hop][edge_type] = edge_count
            word_count += edge_count * words_per_edge
        write = partial(workspace.pack_output, scratch, word_count)
        words = write_output(scratch, request.like, word_count, write)
        return PackedSample(words, node_counts, edge_counts)

    def _remember(
        self, plan: SamplePlan, workspace: SamplerWorkspace, underused_calls: int
    ) -> None:
        """Cache a workspace unless it is too large, and forget the least recently used plans."""
        memory = self._runtime.memory
        max_bytes = memory.pools[memory.compute_tier].budget // _BUDGET_DIVISOR
        if underused_calls >= _MAX_UNDERUSED_CALLS or workspace.nbytes > max_bytes:
            return
        self._learned[plan] = workspace.capacity, underused_calls
        if self._runtime.gpu and self._unregister_cache.alive:
            self._workspaces[plan] = workspace
        if len(self._learned) > _MAX_CACHED_PLANS:
            for old_plan in list(self._learned)[:-_MAX_CACHED_PLANS]:
                self._learned.pop(old_plan, None)
                self._workspaces.pop(old_plan, None)

    def _fault_error(self, request: SampleRequest, cells: list[int]) -> Exception:
        """Return the error for the first fault. Row 0 has the seeds', and then each edge type's."""
        cell = next(cell for cell, value in enumerate(cells) if value >= 0)
        row, fault = divmod(cell, len(SampleFault))
        if row:
            return self._topology.relations[row - 1].error(SampleFault(fault), cells[cell])
        error = find_seed_error(self._topology, request.seeds)
        return error or ValueError("the seeds changed meanwhile")


def _overflowing_stages(workspace: SamplerWorkspace, cells: list[int]) -> dict[Stage, int]:
    """Return the number of edges of each stage that had too little room for them."""
    overflows = {}
    for stage, layout in workspace.layout.stages.items():
        if cells[layout.edge_count_cell] > layout.max_edges:
            overflows[stage] = cells[layout.edge_count_cell]
    return overflows


def _is_underused(workspace: SamplerWorkspace, cells: list[int]) -> bool:
    """Return whether a sample filled less than a quarter of a large workspace's room for edges."""
    if workspace.nbytes <= _SMALL_WORKSPACE_BYTES:
        return False
    room = used = 0
    for layout in workspace.layout.stages.values():
        room += layout.max_edges
        used += cells[layout.edge_count_cell]
    return room > 4 * used
