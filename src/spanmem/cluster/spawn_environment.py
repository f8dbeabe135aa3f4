"""Gives a worker's process its GPU before the user's script is imported there.

Python imports the script in a spawned process first, and Dask sets the environment only then. If
the script touches CUDA, every worker has GPU 0 by that time. The one thing that is unpickled
sooner is the process's name, so here that carries the environment.

This relies on private attributes of Dask's ``WorkerProcess`` and ``AsyncProcess``.
"""

import operator
from typing import Any

from distributed.nanny import WorkerProcess

from spanmem.device.early_context import FIX_THE_DEVICES

_SET_THE_ENVIRONMENT = "import os; os.environ.update(environment)"


class _RunOnUnpickle:
    """Unpickling this sets the environment and, on a GPU, starts the CUDA context."""

    def __init__(self, environment: dict[str, str], on_a_gpu: bool) -> None:
        self._source = _SET_THE_ENVIRONMENT + (FIX_THE_DEVICES if on_a_gpu else "")
        self._names = {"environment": environment}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._source, self._names)


class _ProcessName(str):
    """A name that unpickles as a plain string, once its ``prelude`` has been unpickled."""

    prelude: _RunOnUnpickle

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ([self.prelude, "".join(self)], 1)


class _WorkerProcessWithEnvironment(WorkerProcess):
    """Gives each process that Dask makes a `_ProcessName`, just before Dask starts it."""

    on_a_gpu: bool

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "process" and value is not None:
            spawned = value._process  # noqa: SLF001
            name = _ProcessName(spawned.name)
            name.prelude = _RunOnUnpickle(self.env, self.on_a_gpu)
            spawned.name = name
        super().__setattr__(attribute, value)


def set_environment_first(process: WorkerProcess, on_a_gpu: bool) -> None:
    """Make a nanny's ``process`` set its environment before anything else is imported there."""
    process.__class__ = _WorkerProcessWithEnvironment
    assert isinstance(process, _WorkerProcessWithEnvironment)
    process.on_a_gpu = on_a_gpu
