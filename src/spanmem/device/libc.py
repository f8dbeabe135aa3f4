"""The system calls that Python's standard library lacks. They release the GIL."""

import ctypes
import errno
import mmap
import os
import signal
from ctypes import c_char_p, c_int, c_int64, c_long, c_size_t, c_uint, c_ulong, c_void_p

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.mprotect.argtypes = _libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.mincore.argtypes = [c_void_p, c_size_t, c_void_p]
_libc.fallocate.argtypes = [c_int, c_int, c_int64, c_int64]
_libc.sync_file_range.argtypes = [c_int, c_int64, c_int64, c_uint]
_libc.process_vm_readv.restype = c_long
_libc.process_vm_readv.argtypes = [c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong]

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_START_WRITING = 2
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_AT_FDCWD = -100
_PR_SET_PDEATHSIG = 1
_MPOL_PREFERRED = 1
_SYS_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # glibc has no wrapper
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def reserve_addresses(nbytes: int) -> int:
    """Return an address range with no memory behind it. Once committed it gets huge pages."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    address: int = _libc.mmap(None, nbytes, 0, flags, -1, 0)
    if address == c_void_p(-1).value:
        raise _last_error()
    _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)
    return address


def commit(address: int, nbytes: int) -> bool:
    """Make reserved addresses usable. Return False if the system refuses."""
    return not _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)


def decommit(address: int, nbytes: int) -> None:
    """Give the memory behind a range back to the system, and keep the addresses."""
    forget_pages(address, nbytes)
    _libc.mprotect(address, nbytes, 0)


def forget_pages(address: int, nbytes: int) -> None:
    """Drop a range's pages. Private memory becomes zeros, and a file's stay in the page cache."""
    _libc.madvise(address, nbytes, mmap.MADV_DONTNEED)


def map_file(address: int, nbytes: int, descriptor: int, *, at_random: bool) -> None:
    """Map a file over reserved addresses. One that is read ``at_random`` is not read ahead."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address, nbytes, access, flags, descriptor, 0) != address:
        raise _last_error()
    _libc.madvise(address, nbytes, mmap.MADV_RANDOM if at_random else mmap.MADV_HUGEPAGE)


def unmap(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def resident_file_bytes() -> int:
    """Return how much of this process's resident memory is mapped files."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[2]) * mmap.PAGESIZE


def cached_pages(descriptor: int, nbytes: int) -> list[bool]:
    """Tell for each page of a file's first ``nbytes`` whether it is in memory."""
    flags = (ctypes.c_ubyte * -(-nbytes // mmap.PAGESIZE))()
    address = _libc.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == c_void_p(-1).value:
        raise _last_error()
    try:
        if _libc.mincore(address, nbytes, flags):
            raise _last_error()
    finally:
        unmap(address, nbytes)
    return [bool(flag & 1) for flag in flags]


def punch_hole(descriptor: int, offset: int, nbytes: int) -> None:
    """Give part of a file back to its file system, where that can do it."""
    _libc.fallocate(descriptor, _PUNCH_HOLE, offset, nbytes)


def start_writing_back(descriptor: int) -> None:
    """Start writing a file's dirty pages, without waiting. A later fsync reports any error."""
    _libc.sync_file_range(descriptor, 0, 0, _START_WRITING)


def read_process(pid: int, source: int, target: int, nbytes: int) -> bool:
    """Copy from another process's memory into ours. Return False if the system refuses."""
    span = c_size_t * 2
    while nbytes:  # a call moves less than 2 GiB
        count = _libc.process_vm_readv(pid, span(target, nbytes), 1, span(source, nbytes), 1, 0)
        if count <= 0:
            return False
        source, target, nbytes = source + count, target + count, nbytes - count
    return True


def rename(source: str, target: str, flags: int) -> None:
    """Call renameat2, which fails with EINVAL on a file system that lacks the flag."""
    paths = c_char_p(os.fsencode(source)), c_char_p(os.fsencode(target))
    if _libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], c_uint(flags)):
        raise _last_error()


def die_with_parent() -> None:
    """Have this process killed when the thread that started it ends. It lasts through exec."""
    _libc.prctl(_PR_SET_PDEATHSIG, c_ulong(signal.SIGKILL))


def prefer_numa_node(node: int) -> None:
    """Have this thread, and what it starts, take memory from ``node`` while that has some."""
    if (call := _SYS_SET_MEMPOLICY.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    mask = (c_ulong * (node // 64 + 1))()
    mask[-1] = 1 << node % 64
    # The kernel reads one bit fewer than it is told to.
    if _libc.syscall(c_long(call), c_long(_MPOL_PREFERRED), mask, c_ulong(64 * len(mask) + 1)):
        raise _last_error()
