"""A profile of ranks that have no caller: one of them is the scribe, and the others tell it."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial

from spanmem.comm.groups.runtime import CommRuntime
from spanmem.errors import in_short
from spanmem.profiling.output_file import ProfileOutputFile
from spanmem.profiling.profiler import Profiler
from spanmem.profiling.records import ProfileUpdate
from spanmem.profiling.trace_writer import TraceWriter
from spanmem.runtime.runtime import Runtime
from spanmem.stats import Stats

FAILURE_SECONDS = 5.0


class ProfileRelay:
    """All ranks make one together, and the job begins. Only rank ``writer`` has a ``target``.

    On closing, that rank waits ``patience`` seconds for the others, or after a failure less. They
    may be waiting for it by some other means, so it cannot wait for ever.
    """

    def __init__(
        self,
        group: CommRuntime,
        runtime: Runtime,
        totals: Callable[[], Stats],
        job: str,
        writer: int,
        target: ProfileOutputFile | None,
        patience: float,
    ) -> None:
        self._comm = comm = group.comm
        self._patience, self._owner = patience, os.getpid()
        self._gone: set[int] = set()
        self._scribe = TraceWriter(target, comm.size) if target else None
        comm.handle("profile", self._on_update)
        comm.on_loss.append(self._on_loss)
        try:
            self._profiler = Profiler(group, runtime, totals, partial(comm.post, writer, "profile"))
        except BaseException:
            if self._scribe:
                self._scribe.close()
            raise
        self._profiler.begin_job(job)

    def close(self) -> None:
        """Before the communicator closes."""
        if os.getpid() != self._owner:
            return
        self._profiler.close()
        if scribe := self._scribe:
            try:
                self._await_the_others(scribe)
            finally:
                scribe.close()

    def _await_the_others(self, scribe: TraceWriter) -> None:
        comm, start = self._comm, time.monotonic()
        comm.end_job()  # so that none waits for this one in a call
        while late := [rank for rank in scribe.running() if rank not in self._gone]:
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
        assert self._scribe is not None
        self._scribe.add(update)
        if update.failure:
            self._scribe.fail(update.failure)
        if not update.summary.running:
            self._comm.notify()

    def _on_loss(self, rank: int) -> None:
        self._gone.add(rank)
        if self._scribe and (lost := self._comm.lost):
            self._scribe.fail(in_short(lost))
