"""One rank's device, memory, communicator and statistics."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

from spanmem.comm.group import Group
from spanmem.memory import process
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import Manager
from spanmem.memory.reservation import Memory, refuse_pickling
from spanmem.stats import Stats

_lock = threading.Lock()
_running: "Context | None" = None
_default: "Context | None" = None


class Context:
    """What a job gets as its first argument, and what `init` returns.

    ``state`` is a dict that lasts between the calls of a `Session`.
    """

    def __init__(self, _manager: Manager, _group: Group) -> None:
        self._manager, self._group = _manager, _group
        self._comm = _group.comm
        self._report: Callable[[object], None] = lambda news: None
        self._closed = False
        self.memory = Memory(_manager)
        self.state: dict[Any, Any] = {}

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""
        return "cuda" if self._manager.gpu else "cpu"

    def stats(self) -> Stats:
        pools = self._manager.pools
        return self._manager.recorder.snapshot(
            peak_device_bytes=pools[Tier.DEVICE].peak if Tier.DEVICE in pools else 0,
            peak_host_bytes=pools[Tier.HOST].peak,
        )

    def close(self) -> None:
        """Leave the job and give back all idle memory. Tables that are still alive stay valid."""
        self._leave()
        self._manager.trim()

    def _leave(self) -> None:
        global _running
        if self._closed:
            return
        self._closed = True
        self.state.clear()
        self._group.close()
        if _running is self:
            _running = None
            process.install(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and not self._closed and not (isinstance(error, SystemExit) and not error.code):
            self._comm.fail(error)
        self.close()

    def __repr__(self) -> str:
        return f"<spanmem.Context, rank {self.rank} of {self.size} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


def running() -> Context | None:
    return _running


def start(manager: Manager, group: Group) -> Context:
    """The context that ``ctx=None`` means, until it is closed."""
    global _running
    _running = Context(manager, group)
    process.install(manager)
    return _running


def resolve(ctx: Context | None) -> Context:
    """``ctx``, else the running job's, else a one-rank default."""
    global _default
    if ctx is not None and not isinstance(ctx, Context):
        raise TypeError(f"ctx must be a spanmem.Context or None, not {ctx!r}")
    if found := ctx or _running:
        return found
    with _lock:
        if _default is None:
            manager = process.current_manager()
            _default = Context(manager, Group.alone(manager))
        return _default
