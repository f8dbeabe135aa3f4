"""Numba's compiling as spans, or a first run would blame whatever called the kernel."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from spanmem.stats import Recorder

_EVENT = "numba:compiler_lock"  # held while loading from the cache too


class _CompilerLockDepth(threading.local):
    """The lock is taken again for each function that a kernel calls."""

    def __init__(self) -> None:
        self.depth, self.span = 0, ExitStack()


def listen(recorder: Recorder) -> Callable[[], object] | None:
    """Gives what stops it, or None while the job has not imported Numba, which it may never do."""
    events = sys.modules.get("numba.core.event")
    if not (events and hasattr(events, "install_listener")):
        return None
    held = _CompilerLockDepth()

    def on_start(*_: object) -> None:
        if not held.depth:
            held.span.enter_context(recorder.span("compile", "Numba"))
        held.depth += 1

    def on_end(*_: object) -> None:
        held.depth = max(held.depth - 1, 0)
        if not held.depth:
            held.span.close()

    listener = type("Listener", (events.Listener,), {"on_start": on_start, "on_end": on_end})()
    events.register(_EVENT, listener)
    return partial(events.unregister, _EVENT, listener)
