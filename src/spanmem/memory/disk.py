"""The lowest tier: one checksummed file with no name, which therefore ends with the process."""

import errno
import os
import tempfile
import threading
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from xxhash import xxh3_64_intdigest

from spanmem.config import format_size
from spanmem.device import forks, libc
from spanmem.errors import DamagedData, DiskFull
from spanmem.memory.ranges import FreeRanges, round_up
from spanmem.stats import Recorder

CHECKED_BYTES = 64 << 10  # under one checksum, and so the least that a read fetches
_PAGE = 4096


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_spill_dir(folder: str) -> None:
    """Make the folder if it is missing, and fail now if nothing can be written there."""
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"cannot spill to {folder}: {error.strerror}; choose another spill_dir"
        ) from None


class Extent:
    """Bytes in the spill file, freed with their last reference."""

    __slots__ = ("_checksums", "_disk", "_file", "_retired", "_start", "holds", "nbytes")

    def __init__(self, disk: "Disk", file: IO[bytes], start: int, nbytes: int) -> None:
        self._disk, self._start, self._checksums = disk, start, array("Q")
        self._file, self._retired = file, disk.retired  # after a fork the disk has others
        self.nbytes = nbytes
        self.holds: set[int] = set()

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

    def __del__(self) -> None:
        self._retired.append((self._start, _room_for(self.nbytes)))


def _room_for(nbytes: int) -> int:
    return round_up(max(nbytes, 1), _PAGE)


def _checksums(data: memoryview) -> "array[int]":
    starts = range(0, len(data), CHECKED_BYTES)
    return array("Q", [xxh3_64_intdigest(data[i : i + CHECKED_BYTES]) for i in starts])


class Disk:
    def __init__(self, folder: str, recorder: Recorder) -> None:
        self.folder, self._recorder = folder, recorder
        self.limit: int | None = None
        """Dask's ``max-spill``."""
        self._start_afresh()
        forks.in_child(self, Disk._start_afresh)

    def _start_afresh(self) -> None:
        """A forked process must too, or it would overwrite and free its parent's extents."""
        self.retired: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._free = FreeRanges()
        self._free.add(0, 1 << 62)
        self._used = 0

    def allocate(self, nbytes: int) -> Extent:
        self.collect()
        if self.limit is not None and self._used + nbytes > self.limit:
            raise DiskFull(
                f"spills to {self.folder} have reached their limit of {format_size(self.limit)}; "
                "raise distributed.worker.memory.max-spill, or the memory budgets"
            )
        with self.naming_the_folder(), self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            start = self._free.take(_room_for(nbytes))
            assert start is not None
            self._used += _room_for(nbytes)
            return Extent(self, self._file, start, nbytes)

    def write(self, position: int, data: memoryview) -> None:
        assert self._file is not None
        with self.naming_the_folder(), self._recorder.span("disk write"):
            while len(data):
                count = os.pwrite(self._file.fileno(), data, position)
                position, data = position + count, data[count:]

    def read(self, file: IO[bytes], position: int, target: memoryview) -> bool:
        """False if the file ends too soon."""
        with self._recorder.span("disk read"):
            while len(target):
                if not (count := os.preadv(file.fileno(), [target], position)):
                    return False
                position, target = position + count, target[count:]
        return True

    def collect(self) -> None:
        """Give freed extents back to the file system, and with the last of them the file."""
        with self._lock:
            while self.retired and self._file:
                start, size = self.retired.popleft()
                self._free.add(start, start + size)
                self._used -= size
                if self._used:
                    libc.punch_hole(self._file.fileno(), start, size)
                else:
                    self._file.close()
                    self._file = None

    @contextmanager
    def naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_disk_full(error):
                raise OSError(error.errno, f"cannot spill: {error.strerror}", self.folder) from None
            full = DiskFull(
                f"the disk under the spill folder {self.folder} is full; free some space, "
                "choose another spill_dir, or raise the memory budgets"
            )
            raise full from None
