"""Makes batches one step ahead, on a process group's prefetch thread and a side stream."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.context import Context
from spanmem.device.gpu import Gpu
from spanmem.pyg._loaders.batches import PartialBatch

BatchTask = Callable[[], PartialBatch]

_KERNEL_LOADING_STEPS = 2
"""Up to this step, a task that uses the NCCL lane is waited for instead of overlapped.

Loading a kernel may wait for the whole GPU, and a model's first steps load many. With DDP's
kernel waiting on one rank and our NCCL lane's on another, neither rank could launch the other.
"""


def prefetched(
    tasks: Iterable[BatchTask], ctx: Context, group: ProcessGroup, *, is_collective: bool
) -> Iterator[PartialBatch]:
    """Yield the tasks' results. Each task starts when the result of the one before is asked for.

    If ``is_collective``, they make collective calls on ``group``. An iterator that is dropped
    leaves one task to end by itself, as it does on the other ranks.
    """
    gpu = ctx.runtime.gpu
    handoff = _CudaHandoff(gpu) if gpu else _CpuHandoff()
    waits_at_first = is_collective and _uses_nccl(ctx, group)
    current = None
    for step, task in enumerate(tasks):
        previous = current
        current = group.prefetch.start(handoff.send(task), together=is_collective)
        if waits_at_first and step <= _KERNEL_LOADING_STEPS:
            current.wait()
        if previous:
            yield handoff.receive(previous.take())
    if current:
        yield handoff.receive(current.take())


def _uses_nccl(ctx: Context, group: ProcessGroup) -> bool:
    lane_to = ctx.comm_runtime.transfers.lane_to
    return any(lane_to(group.members[rank]) == "nccl" for rank in group.peers())


class _CpuHandoff:
    """Passes a task and its result between the threads unchanged, since a CPU has no streams."""

    def send(self, task: BatchTask) -> Callable[[], Any]:
        return task

    def receive(self, partial: PartialBatch) -> PartialBatch:
        return partial


class _CudaHandoff:
    """Runs a task on the side stream, and orders that with the user's stream by events."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._torch_stream, self._cupy_stream = _side_stream(gpu)

    def send(self, task: BatchTask) -> Callable[[], Any]:
        """Wrap a task so that it sees what the user has queued, and runs beside what follows."""
        queued = torch.cuda.current_stream(self._gpu.ordinal).record_event()

        def run() -> tuple[PartialBatch, Any]:
            self._gpu.activate()
            # The streams are never set back, since the prefetch thread does nothing else.
            torch.cuda.set_stream(self._torch_stream)
            self._cupy_stream.use()
            self._torch_stream.wait_event(queued)
            return task(), self._torch_stream.record_event()

        return run

    def receive(self, result: tuple[PartialBatch, Any]) -> PartialBatch:
        """Make the user's stream wait for a task's result, and tell torch that it uses that."""
        partial, done = result
        stream = torch.cuda.current_stream(self._gpu.ordinal)
        stream.wait_event(done)
        for tensor in partial.tensors:
            tensor.record_stream(stream)
        return partial


@functools.cache
def _side_stream(gpu: Gpu) -> tuple[Any, Any]:
    """Return one stream, as torch and CuPy know it.

    All loaders share it, because torch pools memory by stream.
    """
    stream = torch.cuda.Stream(gpu.ordinal, priority=-1)
    return stream, gpu.cupy.cuda.Stream.from_external(stream)
