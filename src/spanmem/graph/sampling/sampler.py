"""Chooses how a graph is sampled, on which stream, and with which other ranks."""

from collections.abc import Mapping
from typing import Any

from spanmem.context import Context
from spanmem.graph.sampling.direct.sampler import DirectSampler
from spanmem.graph.sampling.inputs.request import SampleArguments, SamplePlan, read
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample
from spanmem.graph.sampling.remote.sampler import RemoteSampler
from spanmem.graph.sampling.results import package
from spanmem.graph.storage.adjacency import Adjacency, EdgeType
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.scratch import ScratchSpace


class NeighbourSampler:
    """No other rank takes part in making one. It keeps no tensor's memory alive between calls.

    ``alone`` is whether a sample that is not checked needs no other rank.
    """

    def __init__(
        self,
        ctx: Context,
        relations: Adjacency | Mapping[EdgeType, Adjacency],
        num_nodes: Mapping[str, int] | None = None,
        *,
        bipartite: bool = False,
    ) -> None:
        if isinstance(relations, Adjacency):
            self._topology = GraphTopology.plain(relations, bipartite)
        else:
            self._topology = GraphTopology.typed(relations, num_nodes or {})
        self._ctx, self._runtime, self._closed = ctx, ctx.runtime, False
        self.tensors = tensors = self._topology.tensors
        self.gives_tensors = tensors
        self.alone = all(t.is_read_alone(check=False) for t in tensors)
        self._alone_if_checked = all(t.is_read_alone(check=True) for t in tensors)
        at_hand = all(t._column().reader.direct for t in tensors)
        self._direct = DirectSampler(self._runtime, self._topology) if at_hand else None

    def close(self) -> None:
        self._closed = True
        if self._direct:
            self._direct.close()
        self._runtime.memory.collect()

    def sample(self, given: SampleArguments, check: bool) -> Any:
        alone = self._alone_if_checked if check else self.alone
        with self._runtime.recorder.span("sample"):
            if self._direct and alone:
                plan, outcome = self._by_itself(self._direct, given)
            else:
                plan, outcome = self._in_a_call(given, alone)
            return package(self._topology, plan, outcome)

    def _by_itself(
        self, direct: DirectSampler, given: SampleArguments
    ) -> tuple[SamplePlan, PackedSample]:
        """The short way. The graph has been read when it returns, so it needs no store's lock."""
        gpu, stream = self._runtime.gpu, None
        if self._ctx.size > 1:
            self._ctx.process_group.check(alone=True)
        if gpu:
            gpu.activate()
        request = read(self._topology, gpu, given)
        if gpu:
            stream = streams_of(gpu, (request.like.value,))[0]
            if len(values := given.arrays) > 1 or not request.like.on_device:
                for other in streams_of(gpu, values):
                    if other.ptr != stream.ptr:
                        stream.wait_event(gpu.record(other))
        with ScratchSpace(self._runtime, stream) as step:
            self._hold(step)
            return request.plan, direct.sample(step, request)

    def _in_a_call(self, given: SampleArguments, alone: bool) -> tuple[SamplePlan, PackedSample]:
        with StoreCall(
            self.tensors[0].backend, "sample()", given.arrays, alone=alone
        ) as call:
            if self._direct:
                with call.validating():
                    plan, outcome = self._by_itself(self._direct, given)
                return plan, outcome
            with call.scratch.arrays_in_budget():
                with call.validating():
                    self._hold(call.scratch)
                    request = read(self._topology, self._runtime.gpu, given)
                    staged = RemoteSampler(call, self._topology, request)
                if call.is_collective:
                    self._compare(call, request.plan)
                return request.plan, staged.sample()

    def _hold(self, step: ScratchSpace) -> None:
        """Keeps the tensors until the step ends, and puts it behind their last writes."""
        if self._closed:
            raise ValueError("this graph is closed")
        for tensor in self.tensors:
            store = tensor.backend
            if tensor.is_closed or not step.keep(store.columns):
                raise ValueError("a tensor of this graph is closed, or the graph that it came from")
            if step.gpu:
                store.follow(step.stream.ptr)

    def _compare(self, call: StoreCall, plan: SamplePlan) -> None:
        """Since a rank draws for the others."""
        ours = ", ".join(f"{k}={v}" for k, v in plan._asdict().items() if k != "real_limits")
        found = self._ctx.process_group.all_gather_small("sample()", ours)
        with call.deferring_errors():
            if len(set(found)) > 1:
                rank = next(rank for rank, theirs in enumerate(found) if theirs != found[0])
                raise ValueError(
                    f"rank 0 samples with {found[0]}, but rank {rank} with {found[rank]}; all "
                    "must give the same but for their seeds"
                )
        if len(set(found)) > 1:
            call.compare()
