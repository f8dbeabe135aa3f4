"""Compiles CPU kernels with Numba, and makes its disk cache safe for several ranks and upgrades."""

import contextlib
import fcntl
import functools
import hashlib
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

# These variables change the code that Numba makes, but are no part of its cache's key.
_CODE_OPTIONS = ("NUMBA_OPT", "NUMBA_DEBUGINFO", "NUMBA_BOUNDSCHECK", "NUMBA_LOOP_VECTORIZE")
_DIGEST_LENGTH = 16


def jit(function: Callable[..., Any], **options: bool) -> Any:
    """Return a Numba function that runs without the GIL, and is cached on disk if it can be."""
    # Numba names a cache file after the function, and watches only the function's own source file.
    # With a digest of everything that the kernel depends on in that name, no entry is ever stale.
    source = Path(function.__code__.co_filename)
    inputs = python_digest(source), [os.environ.get(name) for name in _CODE_OPTIONS]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:_DIGEST_LENGTH]
    function.__qualname__ += f"_{digest}"
    compiler = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write.
        dispatcher = compiler(cache=True)
        if _has_locks(dispatcher.stats.cache_path):
            _cached_kernels[dispatcher] = f"{source.stem}.{function.__qualname__}"
            return dispatcher
    _warn_of_no_cache()
    return compiler()


def _open_lock_file(folder: str) -> int:
    return os.open(Path(folder, "kernels.lock"), os.O_CREAT | os.O_RDWR, 0o666)


@functools.cache
def _has_locks(folder: str) -> bool:
    """Return whether a cache folder can be locked, which some network file systems cannot."""
    try:
        with open(_open_lock_file(folder), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True


def _remove_other_versions(folder: str, cache_name: str) -> None:
    """Delete a kernel's cache files from before an upgrade, which have another digest."""
    any_digest = "?" * _DIGEST_LENGTH
    for file in Path(folder).glob(f"{cache_name[:-_DIGEST_LENGTH]}{any_digest}-*.nb[ic]"):
        if not file.name.startswith(cache_name):
            file.unlink(missing_ok=True)


@functools.cache
def _warn_of_no_cache() -> None:
    logging.getLogger("spanmem").warning(
        "spanmem: each process compiles its CPU kernels anew; set NUMBA_CACHE_DIR to a folder "
        "that it can write and lock"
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
            self._prepare_to_save(thread, ended.data["dispatcher"])

    def _prepare_to_save(self, thread: int, dispatcher: Any) -> None:
        folder = dispatcher.stats.cache_path
        with contextlib.suppress(OSError):  # The cache was deleted, or is another user's.
            descriptor = self._file_lock_by_thread[thread] = _open_lock_file(folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            _remove_other_versions(folder, _cached_kernels[dispatcher])

    def _unlock_cache(self, thread: int) -> None:
        if thread in self._file_lock_by_thread:
            descriptor = self._file_lock_by_thread.pop(thread)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a fork has a copy.
            os.close(descriptor)


_cached_kernels: dict[object, str] = {}
"""The name with which each cached kernel's files begin."""
_listener = _CompilerListener()
event.register("numba:compiler_lock", _listener)
event.register("numba:compile", _listener)
