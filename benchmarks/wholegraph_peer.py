"""The store cases on WholeGraph, in a process of its own.

Reads ``[job, options]`` as a line of JSON, and prints ``[note, seconds, answer]`` for each
measurement as it ends. An empty line says that it holds no table and waits for the next job.
"""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import store_work as work
from benchmarks.store_work import ROWS, WIDTH
from benchmarks.wholegraph_start import start

_PATIENCE_SECONDS = 120

Measurements = Iterator[tuple[str, float, list[Any]]]


class Jobs:
    """What they allocate is freed with ``stack``."""

    def __init__(self, wg: Any, stack: ExitStack) -> None:
        self._wg, self._stack = wg, stack

    def tensor(self, width: int, layout: str, location: str) -> Measurements:
        comm, shape = self._wg.get_global_communicator(), [ROWS, width]
        x = self._wg.create_wholememory_tensor(comm, layout, location, shape, torch.float32, None)
        self._stack.callback(self._wg.destroy_wholememory_tensor, x)
        _fill(x, location)
        yield "", *work.time_gather(x.gather, work.batches(ROWS))

    def embedding(self, width: int, layout: str, location: str, sms: int) -> Measurements:
        x = self._embedding(self._communicator(), layout, location, [ROWS, width], gather_sms=sms)
        yield "", *work.time_gather(x.gather, work.batches(ROWS))

    def cached(self, local: bool) -> Measurements:
        """A cache is local if it has a communicator to itself; at one rank no built-in one does."""
        comm = self._communicator()
        policy = self._wg.create_wholememory_cache_policy(
            self._communicator() if local else comm,
            memory_type="continuous",
            ratio=work.CACHED_SHARE,
        )
        x = self._embedding(comm, "continuous", "cpu", [ROWS, WIDTH], cache_policy=policy)
        work.warm_cache(x.gather)
        ids = work.batches(ROWS, zipf=True)
        # Frozen first, so that the batches are new to the cache both times.
        for adjust, note in [(False, ", frozen once warm"), (True, ", adjusting")]:
            x.set_adjust_cache(adjust)
            yield note, *work.time_gather(x.gather, ids)

    def adam(self, layout: str, zipf: bool) -> Measurements:
        x = self._embedding(self._communicator(), layout, "cuda", [work.TRAINED_ROWS, WIDTH])
        self._wg.create_wholememory_optimizer(x, "adam", {})

        def step(ids: torch.Tensor, gradients: torch.Tensor) -> None:
            x.add_gradients(ids, gradients)
            x.apply_gradients(work.LEARNING_RATE)  # the optimizer's step, less its barrier

        yield "", *work.time_adam(step, x.gather, zipf)

    def _communicator(self) -> Any:
        """An embedding's memory is freed with its communicator, not by ``destroy_embedding``."""
        comm = self._wg.create_group_communicator()
        self._stack.callback(self._wg.destroy_communicator, comm)
        return comm

    def _embedding(
        self, comm: Any, layout: str, location: str, shape: list[int], **options: Any
    ) -> Any:
        x = self._wg.create_embedding(comm, layout, location, torch.float32, shape, **options)
        _fill(x.get_embedding_tensor(), location)
        return x


def _fill(tensor: Any, location: str) -> None:
    work.fill(*tensor.get_local_tensor(host_view=location == "cpu"))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # WholeGraph and NCCL log to the standard output
    signal.alarm(_PATIENCE_SECONDS)
    wg = start()
    while True:
        signal.alarm(0)
        print(file=answers)
        request = sys.stdin.readline()
        signal.alarm(_PATIENCE_SECONDS)
        if not request:
            break
        job, options = json.loads(request)
        with ExitStack() as stack:
            for measurement in getattr(Jobs(wg, stack), job)(**options):
                print(json.dumps(measurement), file=answers)
        torch.cuda.empty_cache()
    wg.finalize()


if __name__ == "__main__":
    main()
