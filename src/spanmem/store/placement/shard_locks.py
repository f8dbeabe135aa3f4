"""Lets the ranks of one host write a mapped tensor without a collective call."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import time
import weakref
from collections.abc import Iterator

import numpy as np

from spanmem.context import Context
from spanmem.store.placement.shared_memory import all_gather_descriptors

_POLL_SECONDS = 0.0002


class _FileLockRequest(ctypes.Structure):
    """Linux's ``struct flock``."""

    _fields_ = (
        ("l_type", ctypes.c_short),
        ("l_whence", ctypes.c_short),
        ("l_start", ctypes.c_int64),
        ("l_len", ctypes.c_int64),
        ("l_pid", ctypes.c_int),
    )


class ShardLocks:
    """A lock for each shard and a count of each rank's writes, in a file that the ranks share.

    All ranks make one together. Shard r's lock is a lock on byte r of the file, so the system frees
    the locks of a rank that dies.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        nbytes = 8 * ctx.size
        with contextlib.ExitStack() as stack:
            own = -1
            if ctx.rank == 0:
                own = os.memfd_create("spanmem-shard-locks")
                stack.callback(os.close, own)
                os.ftruncate(own, nbytes)
            shared = stack.enter_context(all_gather_descriptors(ctx, own))[0]
            # Opened again, since duplicates of one descriptor would share their locks.
            self._file = os.open(f"/proc/self/fd/{shared}", os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self.write_counts = np.frombuffer(mmap.mmap(self._file, nbytes), np.int64)
        """How often each rank has written. A reader's cache is stale once their sum changes."""

    @contextlib.contextmanager
    def holding(self, shard: int) -> Iterator[None]:
        """Hold a shard's lock. While it waits for that, it raises if the job fails."""
        while not self._try_to_set(shard, fcntl.F_WRLCK):
            self._ctx.process_group.check(alone=True)
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._try_to_set(shard, fcntl.F_UNLCK)

    def _try_to_set(self, shard: int, lock_type: int) -> bool:
        request = _FileLockRequest(l_type=lock_type, l_whence=os.SEEK_SET, l_start=shard, l_len=1)
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, bytes(request))
        except (BlockingIOError, PermissionError):
            return False
        return True
