"""Makes batches one step ahead, on a team's errand thread and a side stream."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.context import Context
from spanmem.device.gpu import Gpu
from spanmem.pyg._loaders.batches import PartialBatch

Task = Callable[[], PartialBatch]
_STEPS_THAT_LOAD = 2
"""Loading a kernel may wait for the whole GPU, and a model's first steps load many. With DDP's
kernel waiting on one rank and our NCCL lane's on another, neither rank could launch the other.
"""


def ahead(
    tasks: Iterable[Task], ctx: Context, team: ProcessGroup, together: bool
) -> Iterator[PartialBatch]:
    """Each task starts when the result of the one before is asked for.

    If ``together``, they make collective calls on the team. An iterator that is dropped leaves one
    task to end by itself, as it does on the other ranks.
    """
    gpu, lane_to = ctx.runtime.gpu, ctx.comm_runtime.transfers.lane_to
    place = _CudaHandoff(gpu) if gpu else _CpuHandoff()
    by_nccl = together and any(lane_to(team.members[rank]) == "nccl" for rank in team.peers())
    current = None
    for step, task in enumerate(tasks):
        previous, current = current, team.prefetch.start(place.send(task), together=together)
        if by_nccl and step <= _STEPS_THAT_LOAD:
            current.wait()
        if previous:
            yield place.receive(previous.take())
    if current:
        yield place.receive(current.take())


class _CpuHandoff:
    def send(self, task: Task) -> Callable[[], Any]:
        return task

    def receive(self, draft: PartialBatch) -> PartialBatch:
        return draft


@functools.cache
def _streams(gpu: Gpu) -> tuple[Any, Any]:
    """One stream, as torch and CuPy know it. Loaders share it, as torch pools memory by stream."""
    stream = torch.cuda.Stream(gpu.ordinal, priority=-1)
    return stream, gpu.cupy.cuda.Stream.from_external(stream)


class _CudaHandoff:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._torchs, self._cupys = _streams(gpu)

    def send(self, task: Task) -> Callable[[], Any]:
        """The task sees what the caller has queued so far, and runs beside what it queues next."""
        queued = torch.cuda.current_stream(self._gpu.ordinal).record_event()

        def run() -> tuple[PartialBatch, Any]:
            self._gpu.activate()
            torch.cuda.set_stream(self._torchs)  # for good, since the thread does nothing else
            self._cupys.use()
            self._torchs.wait_event(queued)
            return task(), self._torchs.record_event()

        return run

    def receive(self, result: tuple[PartialBatch, Any]) -> PartialBatch:
        draft, made = result
        stream = torch.cuda.current_stream(self._gpu.ordinal)
        stream.wait_event(made)
        for tensor in draft.tensors:
            tensor.record_stream(stream)
        return draft
