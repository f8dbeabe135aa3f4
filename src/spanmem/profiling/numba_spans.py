"""Records Numba's compiling as spans, so that a first run does not blame a kernel's caller."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from spanmem.stats import Recorder

_EVENT = "numba:compiler_lock"  # Numba holds this lock while it loads from its cache too.


class _CompilerLockDepth(threading.local):
    """How many times a thread holds Numba's compiler lock, and the span that is open meanwhile.

    Numba takes the lock again for each function that a kernel calls.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.span = ExitStack()


def listen(recorder: Recorder) -> Callable[[], object] | None:
    """Start recording a span whenever Numba compiles, and return the function that stops it.

    Returns None while the job has not imported Numba, which it may never do.
    """
    events = sys.modules.get("numba.core.event")
    if not (events and hasattr(events, "install_listener")):
        return None
    lock = _CompilerLockDepth()

    def on_start(*_: object) -> None:
        if not lock.depth:
            lock.span.enter_context(recorder.span("compile", "Numba"))
        lock.depth += 1

    def on_end(*_: object) -> None:
        lock.depth = max(lock.depth - 1, 0)
        if not lock.depth:
            lock.span.close()

    # The base class exists only once Numba has been imported.
    listener_type = type("Listener", (events.Listener,), {"on_start": on_start, "on_end": on_end})
    listener = listener_type()
    events.register(_EVENT, listener)
    return partial(events.unregister, _EVENT, listener)
