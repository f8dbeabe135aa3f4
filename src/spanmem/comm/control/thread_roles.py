"""Tells the threads that may make a collective call from those that never do.

Ranks that wait for each other are deadlocked only if none has another thread that may yet call.
"""

import threading

from spanmem.comm.control.stacks import thread_stacks

_INFRASTRUCTURE_PACKAGES = {"distributed", "multiprocessing", "spanmem", "tornado", "ucxx"}


def is_dask_thread(thread: threading.Thread) -> bool:
    return "Dask-" in thread.name


def never_makes_calls(thread: threading.Thread) -> bool:
    """Return whether a thread is spanmem's own, Dask's, or that of a progress bar."""
    draws_progress_bars = type(thread).__module__.startswith("tqdm.")
    return thread.name.startswith("spanmem-") or is_dask_thread(thread) or draws_progress_bars


def dask_internal_threads() -> set[threading.Thread]:
    """Return the threads of a Dask worker that cannot be given a job's work.

    The threads of a pool are left out, since a job may submit to a pool that a module keeps.
    """
    stacks = thread_stacks()
    internal = {threading.main_thread()}
    for thread in threading.enumerate():
        functions = stacks.get(thread.ident or 0, ())
        modules = [function.partition(":")[0] for function in functions]
        outermost = next((name for name in reversed(modules) if name != "threading"), "")
        package = outermost.partition(".")[0]
        is_infrastructure = package in _INFRASTRUCTURE_PACKAGES and ".pool" not in outermost
        if is_infrastructure or thread.name.startswith("asyncio_"):
            internal.add(thread)
    return internal
