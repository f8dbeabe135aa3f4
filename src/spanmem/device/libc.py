"""The system calls that Python's standard library lacks. They release the GIL."""

import ctypes
import mmap
import os
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mprotect.argtypes = _libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
_libc.fallocate.argtypes = [c_int, c_int, c_int64, c_int64]

_MAP_NORESERVE = 0x4000
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_AT_FDCWD = -100
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def reserve_addresses(nbytes: int) -> int:
    """An address range with no memory behind it, which asks for huge pages once it has some."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    address: int = _libc.mmap(None, nbytes, 0, flags, -1, 0)
    if address == c_void_p(-1).value:
        raise _last_error()
    _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)
    return address


def commit(address: int, nbytes: int) -> bool:
    """Make reserved addresses usable. False if the system refuses."""
    return not _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)


def decommit(address: int, nbytes: int) -> None:
    _libc.madvise(address, nbytes, mmap.MADV_DONTNEED)
    _libc.mprotect(address, nbytes, 0)


def punch_hole(descriptor: int, offset: int, nbytes: int) -> None:
    """Give part of a file back to its file system, where that can do it."""
    _libc.fallocate(descriptor, _PUNCH_HOLE, offset, nbytes)


def rename(source: str, target: str, flags: int) -> None:
    """renameat2. Raises EINVAL on a file system that lacks the flag."""
    paths = c_char_p(os.fsencode(source)), c_char_p(os.fsencode(target))
    if _libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], c_uint(flags)):
        raise _last_error()
