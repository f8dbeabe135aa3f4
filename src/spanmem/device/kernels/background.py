"""Compiles CUDA sources into the disk cache on background threads, before they are needed.

A thread that needs one of them meanwhile waits for that one alone, through the cache's lock.
"""

import atexit
import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from spanmem.device.kernels.cuda_compiler import Compilation
from spanmem.threads import start_thread


class BackgroundCompiler:
    """Compiles those of ``sources`` that the cache lacks, in order, on all cores but one.

    A failure is ignored here, and is raised when the kernel is first called.
    """

    def __init__(self, sources: Sequence[Path], arch: str, cache_dir: str) -> None:
        # Import on this thread, as two threads that enter a package at once may each get half.
        import cuda.bindings.nvrtc  # noqa: F401

        self._arch, self._cache_dir = arch, cache_dir
        self._waiting = deque[Compilation]()
        self._is_stopped = False
        self._thread = start_thread("compile", self._compile_missing, sources)
        # NVRTC's destructors run at exit, and would crash a compilation that is under way.
        atexit.register(self.stop)

    def wait(self) -> None:
        """Return when the threads have ended. A forked process has none."""
        self._thread.join()

    def stop(self) -> None:
        """Start no more compilations, and wait for those under way."""
        self._is_stopped = True
        self.wait()

    def _compile_missing(self, sources: Sequence[Path]) -> None:
        helpers: list[threading.Thread] = []
        with contextlib.suppress(Exception):
            os.makedirs(self._cache_dir, exist_ok=True)
            if not os.access(self._cache_dir, os.W_OK):
                return
            compilations = [Compilation.of_file(source, self._arch) for source in sources]
            self._waiting.extend(one for one in compilations if not one.is_cached(self._cache_dir))
            threads = min(len(self._waiting), len(os.sched_getaffinity(0)) - 1)
            for _ in range(threads - 1):
                helpers.append(start_thread("compile", self._compile_waiting))
        self._compile_waiting()
        for helper in helpers:
            helper.join()

    def _compile_waiting(self) -> None:
        while self._waiting and not self._is_stopped:
            with contextlib.suppress(Exception):  # Another thread may have taken the last one.
                self._waiting.popleft().cubin(self._cache_dir)
