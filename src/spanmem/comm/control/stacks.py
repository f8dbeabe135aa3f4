"""The one place that reads other threads' stacks, which needs a private function of CPython's."""

import sys
import traceback
from types import FrameType


def function_of(frame: FrameType) -> str:
    """Return the name of a frame's function, as "module:qualified name"."""
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"


def thread_stacks() -> dict[int, list[str]]:
    """Return the functions that each thread is in, innermost first, by the thread's ``ident``."""
    return {
        ident: [function_of(frame) for frame, _ in traceback.walk_stack(innermost)]
        for ident, innermost in sys._current_frames().items()  # noqa: SLF001
    }
