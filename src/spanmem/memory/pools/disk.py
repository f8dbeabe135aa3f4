"""The lowest tier: one checksummed file with no name, which therefore ends with the process."""

import errno
import os
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from xxhash import xxh3_64_intdigest

from spanmem.config import format_size
from spanmem.device import forks, libc
from spanmem.errors import DamagedData, DiskFull
from spanmem.memory.pools.ranges import FreeRanges, round_up
from spanmem.memory.pools.spill_folder import SpillFolder
from spanmem.stats import Recorder

CHECKED_BYTES = 64 << 10  # under one checksum, and so the least that a read fetches
_PAGE = 4096


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Extent:
    """A range of the spill file, which is freed with its last reference."""

    __slots__ = ("__weakref__", "_checksums", "_disk", "_file", "_start", "nbytes", "pins")

    def __init__(self, disk: "DiskPool", file: IO[bytes], start: int, nbytes: int) -> None:
        self._disk, self._start, self._checksums = disk, start, array("Q")
        self._file = file  # after a fork the disk has another
        self.nbytes = nbytes
        self.pins: set[object] = set()

    def append(self, data: memoryview) -> None:
        """Write the next bytes: a multiple of `CHECKED_BYTES`, or the last. Raises `DiskFull`."""
        self._disk.write(self._start + len(self._checksums) * CHECKED_BYTES, data)
        self._checksums += _checksums(data)

    def read(self, offset: int, target: memoryview) -> None:
        """Fill ``target`` from ``offset`` on, or raise `DamagedData`."""
        while len(target):
            skip = offset % CHECKED_BYTES
            length = 0 if skip else len(target) - len(target) % CHECKED_BYTES
            if length:
                self._read_checked(offset, target[:length])
            else:
                whole = memoryview(bytearray(min(CHECKED_BYTES, self.nbytes - offset + skip)))
                self._read_checked(offset - skip, whole)
                length = min(len(target), len(whole) - skip)
                target[:length] = whole[skip : skip + length]
            offset, target = offset + length, target[length:]

    def _read_checked(self, offset: int, target: memoryview) -> None:
        first = offset // CHECKED_BYTES
        filled = self._disk.read(self._file, self._start + offset, target)
        found = _checksums(target)
        if not filled or found != self._checksums[first : first + len(found)]:
            raise DamagedData(
                f"data spilled to {self._disk.folder} came back changed; check that disk, "
                "or choose another spill_dir"
            )


def _space_for(nbytes: int) -> int:
    return round_up(max(nbytes, 1), _PAGE)


def _checksums(data: memoryview) -> "array[int]":
    starts = range(0, len(data), CHECKED_BYTES)
    return array("Q", [xxh3_64_intdigest(data[i : i + CHECKED_BYTES]) for i in starts])


class DiskPool:
    """Allocates extents in a rank's spill file, which it opens on first use."""

    def __init__(self, spill_dir: str | None, recorder: Recorder) -> None:
        self.folder = SpillFolder.choose(spill_dir)
        self._recorder = recorder
        self.limit: int | None = None
        """The most bytes that may be spilled, from Dask's ``max-spill``."""
        self._start_afresh()
        forks.in_child(self, DiskPool._start_afresh)

    def _start_afresh(self) -> None:
        """Forget the file. A forked process must, or it would overwrite its parent's extents."""
        self._outstanding: dict[weakref.ref[Extent], range] = {}
        self._retired: deque[weakref.ref[Extent]] = deque()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._rebuild()

    def _rebuild(self) -> None:
        """Work out the free space from the outstanding extents."""
        self._free = FreeRanges()
        self._free.add(0, 1 << 62)
        self.used_bytes = 0
        for key, space in self._outstanding.items():
            self._free.remove(space.start, space.stop)
            self.used_bytes += len(space)
            if key() is None:
                self._retired.append(key)
        self._torn = False

    def allocate(self, nbytes: int) -> Extent:
        self.collect()
        if self.limit is not None and self.used_bytes + nbytes > self.limit:
            raise DiskFull(
                f"spills to {self.folder} have reached their limit of {format_size(self.limit)}; "
                "raise distributed.worker.memory.max-spill, or the memory budgets"
            )
        size = _space_for(nbytes)
        with self._lock:
            if self._torn:
                self._rebuild()
            if self._file is None:
                with self.reporting_errors():
                    self._file = self.folder.open_file()
            self._torn = True
            start = self._free.take(size)
            assert start is not None
            self.used_bytes += size
            extent = Extent(self, self._file, start, nbytes)
            key = weakref.ref(extent, self._retired.append)
            self._outstanding[key] = range(start, start + size)
            self._torn = False
            return extent

    def write(self, position: int, data: memoryview) -> None:
        assert self._file is not None
        with self.reporting_errors(), self._recorder.span("disk write"):
            while len(data):
                count = os.pwrite(self._file.fileno(), data, position)
                position, data = position + count, data[count:]

    def read(self, file: IO[bytes], position: int, target: memoryview) -> bool:
        """Fill ``target`` from the file. Return False if the file ends too soon."""
        with self._recorder.span("disk read"):
            while len(target):
                if not (count := os.preadv(file.fileno(), [target], position)):
                    return False
                position, target = position + count, target[count:]
        return True

    def collect(self) -> None:
        """Give freed extents back to the file system, and with the last of them the file."""
        if not (self._retired or self._torn):
            return
        with self._lock:
            if self._torn:
                self._rebuild()
            self._torn = True
            while self._retired:
                key = self._retired.popleft()
                if self._file and (space := self._outstanding.get(key)):
                    if len(self._outstanding) > 1:
                        libc.punch_hole(self._file.fileno(), space.start, len(space))
                    del self._outstanding[key]
                    self._free.add(space.start, space.stop)
                    self.used_bytes -= len(space)
            if self._file and not self._outstanding:
                file, self._file = self._file, None
                file.close()
            self._torn = False

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn the system's errors in a block into ones that name the spill folder."""
        try:
            yield
        except DiskFull:
            raise
        except OSError as error:
            if not is_disk_full(error):
                message = f"cannot spill: {error.strerror}"
                raise OSError(error.errno, message, self.folder.path) from None
            full = DiskFull(
                f"the disk under the spill folder {self.folder} is full; free some space, "
                "choose another spill_dir, or raise the memory budgets"
            )
            raise full from None
