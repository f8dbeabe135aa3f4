"""Compiles CPU kernels with Numba, and makes its disk cache safe for several ranks and upgrades."""

import contextlib
import fcntl
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from spanmem.device import forks
from spanmem.device.kernels.cache import python_digest


def jit(function: Callable[..., Any], **options: bool) -> Any:
    """Return a Numba function that runs without the GIL, and is cached on disk if it can be."""
    # Numba names a cache file after the function, and watches only the function's own source file.
    # With a digest of everything that the kernel could call in that name, no entry is ever stale.
    digest = python_digest(Path(function.__code__.co_filename))
    function.__qualname__ += f"_{digest[:16]}"
    compiler = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        dispatcher = compiler(cache=True)
    except RuntimeError:  # Numba can write neither beside the source nor in the home folder.
        _warn_of_no_cache()
        return compiler()
    _cached_kernels.add(dispatcher)
    return dispatcher


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger("spanmem").warning(
        "spanmem: each process compiles its CPU kernels anew; set NUMBA_CACHE_DIR to a folder "
        "that it can write"
    )


class _CompilerListener(event.Listener):  # type: ignore[misc]
    """Follows Numba's events, to keep other processes from two hazards.

    Two ranks that save different signatures of a kernel at once can give both the same file, and
    a later run would load the wrong code. So a file lock is held from the end of a compilation
    until the compiler's lock is next released, which is when Numba saves.

    A process that is forked while another thread has the compiler's lock would wait for it for
    ever. It gets an error instead.
    """

    def __init__(self) -> None:
        self._depth_by_thread: dict[int, int] = {}
        self._file_lock_by_thread: dict[int, int] = {}
        self._lock_is_lost = False
        forks.in_child(self, _CompilerListener._after_fork)

    def _after_fork(self) -> None:
        if self._depth_by_thread.keys() - {threading.get_ident()}:
            self._lock_is_lost = True

    def on_start(self, started: event.Event) -> None:
        if started.kind != "numba:compiler_lock":
            return
        if self._lock_is_lost:
            raise forks.forked_while(forks.LOADING)
        thread = threading.get_ident()
        self._depth_by_thread[thread] = self._depth_by_thread.get(thread, 0) + 1

    def on_end(self, ended: event.Event) -> None:
        thread = threading.get_ident()
        self._unlock_cache(thread)
        if ended.kind == "numba:compiler_lock":
            depth = self._depth_by_thread.get(thread, 0)
            if depth > 1:
                self._depth_by_thread[thread] = depth - 1
            elif depth:
                del self._depth_by_thread[thread]
        elif ended.data["dispatcher"] in _cached_kernels:
            self._lock_cache(thread, ended.data["dispatcher"].stats.cache_path)

    def _lock_cache(self, thread: int, folder: str) -> None:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            descriptor = os.open(Path(folder, "kernels.lock"), os.O_CREAT | os.O_WRONLY, 0o666)
            self._file_lock_by_thread[thread] = descriptor
            fcntl.lockf(descriptor, fcntl.LOCK_EX)

    def _unlock_cache(self, thread: int) -> None:
        if thread in self._file_lock_by_thread:
            os.close(self._file_lock_by_thread.pop(thread))


_cached_kernels: set[object] = set()
_listener = _CompilerListener()
event.register("numba:compiler_lock", _listener)
event.register("numba:compile", _listener)
