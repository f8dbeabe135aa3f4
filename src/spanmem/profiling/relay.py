"""Profiles ranks that have no session: one of them writes the trace, from all their updates."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial

from spanmem.comm.groups.runtime import CommRuntime
from spanmem.errors import failure_summary
from spanmem.profiling.output_file import ProfileOutputFile
from spanmem.profiling.profiler import Profiler
from spanmem.profiling.records import ProfileUpdate
from spanmem.profiling.trace_writer import TraceWriter
from spanmem.runtime.runtime import Runtime
from spanmem.stats import Stats

FAILURE_SECONDS = 5.0
"""The longest that the writing rank waits for the others once the job has failed."""


class ProfileRelay:
    """Profiles a rank from now until `close`. All ranks make one together.

    Each sends its updates to rank ``writer``, which alone has a ``target``. On closing, that rank
    waits ``patience`` seconds for the others, or less after a failure. They may be waiting for it
    by some other means, so it cannot wait for ever.
    """

    def __init__(
        self,
        comm_runtime: CommRuntime,
        runtime: Runtime,
        totals: Callable[[], Stats],
        job: str,
        writer: int,
        target: ProfileOutputFile | None,
        patience: float,
    ) -> None:
        self._comm = comm = comm_runtime.comm
        self._patience = patience
        self._owner_pid = os.getpid()
        self._lost_ranks: set[int] = set()
        self._trace_writer = TraceWriter(target, comm.size) if target else None
        comm.handle("profile", self._on_update)
        comm.on_loss.append(self._on_loss)
        deliver = partial(comm.post, writer, "profile")
        try:
            self._profiler = Profiler(comm_runtime, runtime, totals, deliver)
        except BaseException:
            if self._trace_writer:
                self._trace_writer.close()
            raise
        self._profiler.begin_job(job)

    def close(self) -> None:
        """End the profile, and finish the trace. Call this before the communicator closes."""
        if os.getpid() != self._owner_pid:
            return
        self._profiler.close()
        if self._trace_writer:
            try:
                self._wait_for_other_ranks(self._trace_writer)
            finally:
                self._trace_writer.close()

    def _wait_for_other_ranks(self, trace_writer: TraceWriter) -> None:
        comm = self._comm
        start = time.monotonic()
        comm.end_job()  # Now no rank waits for this one in a collective call.
        while True:
            late = [rank for rank in trace_writer.running() if rank not in self._lost_ranks]
            if not late:
                return
            patience = min(self._patience, FAILURE_SECONDS) if comm.failure() else self._patience
            if time.monotonic() > start + patience:
                logging.getLogger("spanmem").warning(
                    "spanmem: the trace stops here, while rank %d goes on; end the job with "
                    "sm.barrier() to see all of it",
                    late[0],
                )
                return
            with comm.changed:
                comm.changed.wait(0.05)

    def _on_update(self, rank: int, update: ProfileUpdate) -> None:
        assert self._trace_writer is not None
        self._trace_writer.add(update)
        if update.failure:
            self._trace_writer.fail(update.failure)
        if not update.summary.running:
            self._comm.notify()

    def _on_loss(self, rank: int) -> None:
        self._lost_ranks.add(rank)
        lost = self._comm.lost
        if self._trace_writer and lost:
            self._trace_writer.fail(failure_summary(lost))
