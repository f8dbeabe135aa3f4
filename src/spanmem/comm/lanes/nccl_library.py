"""NCCL's sends and receives, on a communicator that never blocks and so can always be aborted.

CuPy's binding has only the kind that blocks, which a dead peer would hang while it connects.
"""

import ctypes
import functools
import os
import socket
from collections.abc import Callable, Iterable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

_IN_PROGRESS = 7
_BYTE = 1
_UNSET = -(1 << 31)
_OLDEST_VERSION = 21800


class NcclError(RuntimeError):
    pass


class _Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """``ncclConfig_t`` as of 2.18. Later versions fill in their own additions."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
        ("splitShare", c_int),
    )


class NcclOperation(NamedTuple):
    sending: bool
    address: int
    nbytes: int
    peer: int


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that torch or CuPy has loaded, else the wheel's, else the system's."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path or "libnccl.so.2")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    library.ncclCommInitRankConfig.argtypes = c_void_p, c_int, _Id, c_int, c_void_p
    for function in (library.ncclSend, library.ncclRecv):
        function.argtypes = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
    return library


def version() -> int | None:
    """Such as 22809. None unless one that will do is installed."""
    found = c_int()
    try:
        _library().ncclGetVersion(byref(found))
    except (ImportError, OSError, RuntimeError, AttributeError):
        return None
    return found.value if found.value >= _OLDEST_VERSION else None


def host_name() -> str:
    """With the boot's id, what NCCL tells hosts by. It takes one rank a card on each."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def new_id() -> bytes:
    found = _Id()
    _check(_library().ncclGetUniqueId(byref(found)))
    return bytes(found)


def _check(status: int) -> None:
    if status not in (0, _IN_PROGRESS):
        library = _library()
        words = library.ncclGetErrorString(status), library.ncclGetLastError(None)
        raise NcclError(": ".join(part.decode(errors="replace") for part in words if part))


class NcclCommunicator:
    """Use it from one thread. Calls poll, and call ``rest`` in between, which may raise."""

    def __init__(self) -> None:
        self._handle = c_void_p()

    def join(self, id: bytes, rank: int, size: int, rest: Callable[[], None]) -> None:
        config = _Config(
            ctypes.sizeof(_Config), 0xCAFEBEEF, _OLDEST_VERSION, 0, *[_UNSET] * 3, None, _UNSET
        )
        start = _library().ncclCommInitRankConfig
        _check(start(byref(self._handle), size, _Id.from_buffer_copy(id), rank, byref(config)))
        while self.is_busy():
            rest()

    def queue(self, moves: Iterable[NcclOperation], stream: int, rest: Callable[[], None]) -> None:
        """Put moves on a stream as one group, which their peers must match."""
        library = _library()
        _check(library.ncclGroupStart())
        try:
            for move in moves:
                function = library.ncclSend if move.sending else library.ncclRecv
                _check(function(move.address, move.nbytes, _BYTE, move.peer, self._handle, stream))
        finally:
            status = library.ncclGroupEnd()
        _check(status)
        while self.is_busy():
            rest()

    def is_busy(self) -> bool:
        """Whether the last call has yet to queue its work. Raises what has gone wrong since."""
        status = c_int()
        _check(_library().ncclCommGetAsyncError(self._handle, byref(status)))
        _check(status.value)
        return status.value == _IN_PROGRESS

    def abort(self) -> None:
        """Stop its kernels and free it, whatever the other ranks do."""
        if self._handle:
            _library().ncclCommAbort(self._handle)
            self._handle = c_void_p()
