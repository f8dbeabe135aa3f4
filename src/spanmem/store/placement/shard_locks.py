"""What the ranks of a host share so that each can write a mapped tensor alone."""

import contextlib
import fcntl
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterator

import numpy as np

from spanmem.context import Context
from spanmem.store.placement.shared_memory import lending

_POLL_SECONDS = 0.0002


class ShardLocks:
    """For ranks that call alone: how often each has written, and a lock on each shard.

    All ranks make one together. The system frees the locks of a rank that dies.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx, own = ctx, -1 if ctx.rank else os.memfd_create("spanmem-board")
        with contextlib.ExitStack() as stack:
            if not ctx.rank:
                stack.callback(os.close, own)
                os.ftruncate(own, 8 * ctx.size)
            first = stack.enter_context(lending(ctx, own))[0]
            self._file = os.open(f"/proc/self/fd/{first}", os.O_RDWR)  # afresh, for its own locks
        weakref.finalize(self, os.close, self._file)
        self.writes = np.frombuffer(mmap.mmap(self._file, 8 * ctx.size), np.int64)

    @contextlib.contextmanager
    def holding(self, shard: int) -> Iterator[None]:
        while not self._set(shard, fcntl.F_WRLCK):
            self._ctx.process_group.check(alone=True)
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._set(shard, fcntl.F_UNLCK)

    def _set(self, shard: int, kind: int) -> bool:
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", kind, 0, shard, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True
