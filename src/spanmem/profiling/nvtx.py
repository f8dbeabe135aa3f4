"""Shows spans as NVTX ranges, for Nsight Systems."""

import os
from collections.abc import Callable

from spanmem.profiling.records import label_of, printable
from spanmem.stats import Recorder


def enable_under_nsight(recorder: Recorder) -> None:
    """Make a range of each of the recorder's spans, if a tool is attached to the process.

    NVTX finds a tool by an environment variable, which Nsight sets. Without one, ranges go nowhere.
    """
    if os.environ.get("NVTX_INJECTION64_PATH"):
        from cupy.cuda import nvtx

        if nvtx.available:
            recorder.watch(_push)


def _push(name: str, detail: str) -> Callable[[], object]:
    """Open a range, and return the function that closes it."""
    from cupy.cuda import nvtx

    nvtx.RangePush(printable(label_of(name, detail)))
    pop: Callable[[], object] = nvtx.RangePop
    return pop
