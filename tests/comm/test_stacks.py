"""Fails if CPython's private ``sys._current_frames`` no longer shows other threads' stacks."""

import threading

from spanmem.comm.control.stacks import thread_stacks
from spanmem.threads import start_thread


def parked(entered, release):
    entered.set()
    release.wait()


def test_another_threads_functions_are_named_innermost_first():
    entered, release = threading.Event(), threading.Event()
    thread = start_thread("parked", parked, entered, release)
    entered.wait()
    try:
        stack = thread_stacks()[thread.ident]
    finally:
        release.set()
    assert stack.index(f"{__name__}:parked") < stack.index("threading:Thread.run")
