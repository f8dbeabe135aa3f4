"""Keeps the calls on one store in order, across threads, streams and forks."""

import contextlib
import os
import threading
from collections.abc import Iterator

from spanmem.context import Context

_PER_THREAD_STREAM = 2  # the same pointer stands for a different stream on each thread


class OrderedStore:
    """The part of a backend that a `StoreCall` needs.

    Threads take turns by ``lock``. Streams take turns by an event, recorded after each call.
    """

    def __init__(self, ctx: Context, kind: str) -> None:
        self.ctx = ctx
        self.runtime = ctx.runtime
        self.gpu = ctx.runtime.gpu
        self.kind = kind
        """The name of the public class, for messages."""
        self.label = f"the {kind} of call {ctx.process_group.call_count}"
        """A name for this store that is the same on all ranks."""
        self.lock = threading.RLock()
        self.closed = False
        self.active_writers = 0
        self._pid = os.getpid()
        self._last_stream: int | None = None
        self._last_call_done = self.gpu and self.gpu.record(self.gpu.default_stream)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError(f"this {self.kind} is closed")

    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Tell a process that is forked meanwhile not to trust its copy. Hold ``lock`` for this."""
        self.active_writers += 1
        try:
            yield
        finally:
            self.active_writers -= 1

    def wait_for_last_call(self, stream: int) -> None:
        """Make a stream wait for the store's last call. Hold ``lock`` for this."""
        if stream != self._last_stream or stream == _PER_THREAD_STREAM:
            assert self.gpu and self._last_call_done
            self.gpu.cupy.cuda.runtime.streamWaitEvent(stream, self._last_call_done.ptr)

    def record_call(self, stream: int) -> None:
        """Make what a stream has queued so far the store's last call. Hold ``lock`` for this."""
        assert self.gpu and self._last_call_done
        self.gpu.cupy.cuda.runtime.eventRecord(self._last_call_done.ptr, stream)
        self._last_stream = stream

    def synchronize(self) -> None:
        """Block until the GPU has run the store's last call."""
        if self._last_call_done:
            self._last_call_done.synchronize()

    def write_count(self) -> int:
        """Return a number that grows whenever this rank may have changed rows."""
        return 0
