"""Gives a worker's process its GPU before the user's script is imported there.

Python imports the script in a spawned process first, and Dask sets the environment only then. If
the script touches CUDA, every worker has GPU 0 by that time. The one thing that is unpickled
sooner is the process's name, so here that carries the environment.

This relies on private attributes of Dask's ``WorkerProcess`` and ``AsyncProcess``.
"""

import operator
from typing import Any

from distributed.nanny import WorkerProcess

# It runs before ``sys.path`` is set, so it can use only the standard library. After cuInit nothing
# can change the devices, and the context is made while Python goes on importing.
_PRELUDE = """
import contextlib, ctypes, os, threading
os.environ.update(environment)
if on_a_gpu:
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) == 0:
            first = ctypes.byref(ctypes.c_void_p()), 0
            threading.Thread(target=cuda.cuDevicePrimaryCtxRetain, args=first).start()
"""


class _Prelude:
    def __init__(self, environment: dict[str, str], on_a_gpu: bool) -> None:
        self._names = {"environment": environment, "on_a_gpu": on_a_gpu}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_PRELUDE, self._names)


class _Name(str):
    prelude: _Prelude

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self.prelude, "".join(self)], 1)


class _Process(WorkerProcess):
    on_a_gpu: bool

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "process" and value is not None:
            name = value._process.name = _Name(value._process.name)
            name.prelude = _Prelude(self.env, self.on_a_gpu)
        super().__setattr__(attribute, value)


def set_environment_first(process: WorkerProcess, on_a_gpu: bool) -> None:
    process.__class__ = _Process
    assert isinstance(process, _Process)
    process.on_a_gpu = on_a_gpu
