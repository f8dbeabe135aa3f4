"""NCCL's sends and receives, on a communicator that never blocks and so can always be aborted.

This uses nccl4py's low-level bindings, which take raw addresses. Its ``nccl.core`` takes only
arrays, and imports torch to recognise them. The bindings may change between minor versions, so the
extras pin one, and ``tests/comm/test_nccl_library.py`` checks the calls that are made here.
CuPy's binding has only communicators that block, which a dead peer would hang while they connect.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

_OLDEST_VERSION = 21800


class NcclError(RuntimeError):
    """A call to NCCL failed, at once or in the background."""


class NcclOperation(NamedTuple):
    """A send or a receive of device memory."""

    is_send: bool
    address: int
    nbytes: int
    peer: int
    """The other end's rank in the NCCL communicator."""


@functools.cache
def _bindings() -> Any:
    """Import nccl4py, which takes the libnccl that is loaded, else a wheel's or the system's."""
    from nccl.bindings import nccl

    return nccl


def version() -> int | None:
    """Return NCCL's version, such as 22809, or None unless one that will do is installed."""
    try:
        found: int = _bindings().get_version()
    except (ImportError, OSError, RuntimeError):
        return None
    return found if found >= _OLDEST_VERSION else None


def host_name() -> str:
    """Return the name by which, with the boot's id, NCCL tells hosts apart.

    On each host, NCCL takes only one rank for each GPU.
    """
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def new_id() -> bytes:
    """Return the id of a new communicator, which all of its ranks pass to `join`."""
    with _with_details():
        return bytes(_bindings().get_unique_id())


class NcclCommunicator:
    """A non-blocking NCCL communicator, to be used from one thread.

    Calls that must wait poll NCCL, and call ``pause`` between polls, which may raise to give up.
    """

    def __init__(self) -> None:
        self._handle: Any = None

    def join(self, unique_id: bytes, rank: int, size: int, pause: Callable[[], None]) -> None:
        """Connect to the other ranks, which all call this."""
        nccl = _bindings()
        config = nccl.Config()
        config.blocking = 0
        with _with_details():
            self._handle = nccl.comm_init_rank_config(size, bytearray(unique_id), rank, config.ptr)
        while self.is_busy():
            pause()

    def queue(
        self, operations: Iterable[NcclOperation], stream: int, pause: Callable[[], None]
    ) -> None:
        """Put operations on a stream as one group, which their peers must match."""
        nccl = _bindings()
        uint8 = nccl.DataType.Uint8
        with _with_details():
            nccl.group_start()
            try:
                for each in operations:
                    start = nccl.send if each.is_send else nccl.recv
                    start(each.address, each.nbytes, uint8, each.peer, self._handle, stream)
            finally:
                nccl.group_end()
        while self.is_busy():
            pause()

    def is_busy(self) -> bool:
        """Return whether the last call has yet to queue its work, or raise what has gone wrong."""
        nccl = _bindings()
        try:
            status = nccl.comm_get_async_error(self._handle)
        except nccl.NCCLError as error:
            raise _detailed_error(error.status) from None
        if status == nccl.Result.InProgress:
            return True
        if status != nccl.Result.Success:
            raise _detailed_error(status)
        return False

    def abort(self) -> None:
        """Stop the communicator's kernels and free it, whatever the other ranks do."""
        if self._handle:
            nccl = _bindings()
            with contextlib.suppress(nccl.NCCLError):
                nccl.comm_abort(self._handle)
            self._handle = None


@contextlib.contextmanager
def _with_details() -> Iterator[None]:
    try:
        yield
    except _bindings().NCCLError as error:
        raise _detailed_error(error.status) from None


def _detailed_error(status: int) -> NcclError:
    """Return an error with NCCL's last warning, since a status alone says little."""
    nccl = _bindings()
    parts = nccl.get_error_string(status), nccl.get_last_error(nccl.Comm())
    return NcclError(": ".join(part for part in parts if part))
