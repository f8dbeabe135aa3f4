"""Chooses how a graph is sampled, on which stream, and with which other ranks."""

from typing import Any

from spanmem.context import Context
from spanmem.device.gpu import Gpu, Stream
from spanmem.graph.sampling.direct.sampler import DirectSampler
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.request import SampleArguments, SampleRequest, parse_request
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.output import PackedSample
from spanmem.graph.sampling.remote.sampler import RemoteSampler
from spanmem.graph.sampling.results import unpack_blocks, unpack_sample
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.scratch import ScratchSpace


class NeighborSampler:
    """Draws the samples of one graph.

    Constructing a sampler is not collective, but sampling may be: `Graph.sample` says when.
    A sampler keeps no tensor's memory alive between calls.
    """

    def __init__(self, ctx: Context, topology: GraphTopology) -> None:
        self._ctx = ctx
        self._runtime = ctx.runtime
        self._topology = topology
        self._closed = False
        self.tensors = topology.tensors
        """Every tensor that a sample may read."""
        self.needs_no_other_rank = all(tensor.is_read_alone(check=False) for tensor in self.tensors)
        """Whether a sample with ``check=False`` needs no other rank."""
        self._alone_if_checked = all(tensor.is_read_alone(check=True) for tensor in self.tensors)
        kernels_reach_all = all(tensor.column().reader.direct for tensor in self.tensors)
        self._direct = DirectSampler(self._runtime, topology) if kernels_reach_all else None

    def close(self) -> None:
        """Free the cached workspaces. Later samples raise."""
        self._closed = True
        if self._direct:
            self._direct.close()
        self._runtime.memory.collect()

    def sample(self, given: SampleArguments, check: bool) -> Any:
        """Return a `Sample`, or a list of `Block`s. `Graph.sample` says which ranks call this."""
        alone = self._alone_if_checked if check else self.needs_no_other_rank
        with self._runtime.recorder.span("sample"):
            if self._direct and alone:
                plan, packed = self._sample_directly(self._direct, given)
            else:
                plan, packed = self._sample_in_store_call(given, alone)
            if plan.blocks:
                return unpack_blocks(self._topology, plan, packed)
            return unpack_sample(self._topology, plan, packed)

    def _sample_directly(
        self, direct: DirectSampler, given: SampleArguments
    ) -> tuple[SamplePlan, PackedSample]:
        """Take the fast path. It needs no store's lock, as the graph is read before it returns."""
        gpu = self._runtime.gpu
        if self._ctx.size > 1:
            self._ctx.process_group.check(alone=True)
        if gpu:
            gpu.activate()
        request = parse_request(self._topology, gpu, given)
        stream = _stream_after_inputs(gpu, request, given) if gpu else None
        with ScratchSpace(self._runtime, stream) as scratch:
            self._keep_tensors(scratch)
            return request.plan, direct.sample(scratch, request)

    def _sample_in_store_call(
        self, given: SampleArguments, alone: bool
    ) -> tuple[SamplePlan, PackedSample]:
        """Sample inside a `StoreCall`. Unless it is ``alone``, all ranks raise the same error."""
        with StoreCall(self.tensors[0].backend, "sample()", given.arrays, alone=alone) as call:
            if self._direct:
                with call.validating():
                    plan, packed = self._sample_directly(self._direct, given)
                return plan, packed
            with call.scratch.arrays_in_budget():
                with call.validating():
                    self._keep_tensors(call.scratch)
                    request = parse_request(self._topology, self._runtime.gpu, given)
                    remote = RemoteSampler(call, self._topology, request)
                if call.is_collective:
                    self._check_same_plan(call, request.plan)
                return request.plan, remote.sample()

    def _keep_tensors(self, scratch: ScratchSpace) -> None:
        """Keep the tensors while ``scratch`` lasts, and make its stream wait for their writes."""
        if self._closed:
            raise ValueError("this graph is closed")
        for tensor in self.tensors:
            backend = tensor.backend
            if tensor.is_closed or not scratch.keep(backend.columns):
                raise ValueError("a tensor of this graph is closed, or the graph that it came from")
            if scratch.gpu:
                backend.wait_for_last_call(scratch.stream.ptr)

    def _check_same_plan(self, call: StoreCall, plan: SamplePlan) -> None:
        """Raise on all ranks unless their plans agree, since each draws for the others."""
        options = plan._asdict()
        del options["float_seed_times"]  # which may differ, and is sent with each target
        own = ", ".join(f"{name}={value}" for name, value in options.items())
        plans = self._ctx.process_group.all_gather_small("sample()", own)
        differing = [rank for rank, theirs in enumerate(plans) if theirs != plans[0]]
        if differing:
            rank = differing[0]
            with call.deferring_errors():
                raise ValueError(
                    f"rank 0 samples with {plans[0]}, but rank {rank} with {plans[rank]}; all "
                    "must give the same but for their seeds"
                )
            call.all_gather_or_raise()


def _stream_after_inputs(gpu: Gpu, request: SampleRequest, given: SampleArguments) -> Stream:
    """Return the seeds' stream, made to wait for the streams of all other arrays of the call."""
    seeds = request.like
    stream = streams_of(gpu, (seeds.value,))[0]
    inputs = given.arrays
    if len(inputs) > 1 or not seeds.on_device:
        for other in streams_of(gpu, inputs):
            if other.ptr != stream.ptr:
                stream.wait_event(gpu.record(other))
    return stream
