"""Reads many ranges of a file on this host's disks, with or without waiting for them.

The reads that do not wait are POSIX's asynchronous ones, which the C library's own threads make.
Python's threads would each need the interpreter's lock between two reads, and handing that lock on
takes longer than reading a column chunk from the page cache.
"""

import ctypes
import errno
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from spanmem.device import arrays
from spanmem.io.filesystems.paths import InputFile
from spanmem.table.layout import Ints

FILE_STRIDE = 1 << 52
"""More bytes than any file has."""
_LIO_NOWAIT = _SIGEV_NONE = 1
_REQUEST_FIELDS = {
    "descriptor": (np.int32, 0),
    "target": (np.int64, 16),
    "nbytes": (np.int64, 24),
    "notification": (np.int32, 44),
    "error": (np.int32, 112),
    "bytes_read": (np.int64, 120),
    "position": (np.int64, 128),
}
_REQUEST = np.dtype(
    {
        "names": list(_REQUEST_FIELDS),
        "formats": [format for format, _ in _REQUEST_FIELDS.values()],
        "offsets": [offset for _, offset in _REQUEST_FIELDS.values()],
        "itemsize": 168,
    }
)
"""glibc's ``struct aiocb`` on 64-bit systems. One of zeros asks for a read."""


class RangeReader(Protocol):
    """Reads ranges of one file, each from a position to an address on the host."""

    def read_ranges(self, positions: Ints, targets: Ints, sizes: Ints) -> None:
        """Read the ranges on the calling thread."""

    def start_reading(self, positions: Ints, targets: Ints, sizes: Ints) -> Callable[[], None]:
        """Start the reads, and return a function that waits for them. It must be called."""


@functools.cache
def _librt(keeps_lock: bool) -> Any:
    """Return the C library. For calls that never wait, it ``keeps_lock`` of the interpreter."""
    return (ctypes.PyDLL if keeps_lock else ctypes.CDLL)("librt.so.1", use_errno=True)


def limit_threads(count: int) -> None:
    """Set how many asynchronous reads the process makes at once. After its first, this is fixed."""
    options = (ctypes.c_int * 8)(count)  # A ``struct aioinit``, in which zeros keep the defaults.
    _librt(keeps_lock=True).aio_init(options)


class DiskFile:
    """The `RangeReader` of a file on a disk, for one thread. Close it afterwards.

    Up to ``lanes`` of its asynchronous reads run at once.
    """

    def __init__(self, file: InputFile, lanes: int) -> None:
        self._file = file
        self._lanes = lanes
        self._descriptors = [os.open(file.place.path, os.O_RDONLY)]
        self._next_lane = 0
        self._pending_waits = 0
        if os.fstat(self._descriptors[0]).st_size != file.size:
            self.close()
            raise file.changed()

    def close(self) -> None:
        self._close_all_but(0)

    def _close_all_but(self, count: int) -> None:
        while len(self._descriptors) > count:
            os.close(self._descriptors.pop())

    def read_ranges(self, positions: Ints, targets: Ints, sizes: Ints) -> None:
        for position, target, nbytes in np.stack([positions, targets, sizes], axis=1).tolist():
            unfilled = arrays.view(target, nbytes)
            while len(unfilled):
                count = os.preadv(self._descriptors[0], [unfilled], position)
                if not count:
                    raise self._file.changed()
                position, unfilled = position + count, unfilled[count:]

    def start_reading(
        self, positions: Ints, targets: Ints, sizes: Ints, files: int = 1
    ) -> Callable[[], None]:
        """Start the reads. They share the lanes with those of so many ``files`` in all."""
        # The C library makes one read at a time for each descriptor.
        lane_count = -(-self._lanes // files)
        while len(self._descriptors) < lane_count:
            self._descriptors.append(os.dup(self._descriptors[0]))
        lanes = (self._next_lane + np.arange(len(sizes))) % lane_count
        self._next_lane = int(lanes[-1]) + 1

        requests = np.zeros(len(sizes), _REQUEST)
        requests["descriptor"] = np.array(self._descriptors)[lanes]
        requests["target"] = targets
        requests["nbytes"] = sizes
        requests["position"] = positions
        requests["notification"] = _SIGEV_NONE
        pointers = arrays.address_of(requests) + np.arange(len(sizes)) * _REQUEST.itemsize
        _librt(keeps_lock=True).lio_listio(_LIO_NOWAIT, _pointer_to(pointers), len(sizes), None)
        self._pending_waits += 1

        def wait() -> None:
            while len(running := pointers[requests["error"] == errno.EINPROGRESS]):
                _librt(keeps_lock=False).aio_suspend(_pointer_to(running[-1:]), 1, None)
            # This lock-taking call returns only once the library has let go of the requests.
            _librt(keeps_lock=True).aio_error(ctypes.c_void_p(int(pointers[-1])))
            self._pending_waits -= 1
            if not self._pending_waits:  # A read has a file open on each of many threads.
                self._close_all_but(1)

            # Whatever failed, was refused or fell short is read again, which raises the true error.
            failed = (requests["error"] != 0) | (requests["bytes_read"] != sizes)
            if failed.any():
                self.read_ranges(positions[failed], targets[failed], sizes[failed])

        return wait


class DiskFiles:
    """The `RangeReader` of several files, as if file i began at position ``i * FILE_STRIDE``.

    Positions must ascend, and a range lies within one file.
    """

    def __init__(self, files: Sequence[DiskFile]) -> None:
        self._files = files

    def read_ranges(self, positions: Ints, targets: Ints, sizes: Ints) -> None:
        for file, own in self._by_file(positions):
            file.read_ranges(positions[own] % FILE_STRIDE, targets[own], sizes[own])

    def start_reading(self, positions: Ints, targets: Ints, sizes: Ints) -> Callable[[], None]:
        parts = self._by_file(positions)
        with ExitStack() as waits:  # Every wait is called, even if another raises.
            for file, own in parts:
                reads = positions[own] % FILE_STRIDE, targets[own], sizes[own]
                waits.callback(file.start_reading(*reads, files=len(parts)))
            return waits.pop_all().close

    def _by_file(self, positions: Ints) -> list[tuple[DiskFile, slice]]:
        """Return each file that some of the positions lie in, and which those are."""
        first, last = int(positions[0]) // FILE_STRIDE, int(positions[-1]) // FILE_STRIDE
        cuts = positions.searchsorted(np.arange(first, last + 2) * FILE_STRIDE).tolist()
        parts = zip(self._files[first : last + 1], pairwise(cuts), strict=True)
        return [(file, slice(start, end)) for file, (start, end) in parts if end > start]


def _pointer_to(array: Ints) -> ctypes.c_void_p:
    return ctypes.c_void_p(arrays.address_of(array))
