"""Chooses the folder to spill to. By default it is never one whose files lie in memory."""

import mmap
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from spanmem.device import libc
from spanmem.errors import DiskFull

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_USUAL_FOLDERS = ("/var/tmp", "/tmp")
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs")
_MEMORY_DEVICES = re.compile(r"/dev/z?ram\d")
_PROBE_BYTES = 8 << 20


@dataclass(frozen=True)
class SpillFolder:
    """The folder for spill files and for stores on the disk."""

    path: str
    refusal: str | None = None
    """Why nothing may be spilled, where no disk was found."""

    @classmethod
    def choose(cls, spill_dir: str | None, preferred: str | None = None) -> Self:
        """Take the user's ``spill_dir`` as it is, or else the first usual folder on a disk.

        Finding none is not an error yet, because most jobs never spill.
        """
        if spill_dir is not None:
            return cls(spill_dir)
        candidates = [preferred or tempfile.gettempdir(), tempfile.gettempdir(), *_USUAL_FOLDERS]
        in_memory = []
        for folder in dict.fromkeys(candidates):
            if os.access(folder, os.W_OK | os.X_OK):
                if not is_in_memory(folder):
                    return cls(folder)
                in_memory.append(folder)
        refusal = (
            f"there is no disk to spill to, since files in {' and '.join(in_memory)} are kept in "
            "memory; set spill_dir or SPANMEM_SPILL_DIR to a folder on a disk, or raise the "
            "memory budgets"
        )
        return cls(candidates[0], refusal)

    def open_file(self) -> IO[bytes]:
        """Make a file that has no name and that only this user can read. Raises `DiskFull`."""
        if self.refusal:
            raise DiskFull(self.refusal)
        return tempfile.TemporaryFile(dir=self.path, buffering=0)

    def __str__(self) -> str:
        return self.path


def check_spill_dir(spill_dir: str | None) -> None:
    """Make the user's folder if it is missing, and fail now if nothing can be written there."""
    if spill_dir is None:
        return
    try:
        os.makedirs(spill_dir, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=spill_dir).close()
    except OSError as error:
        raise ValueError(
            f"cannot spill to {spill_dir}: {error.strerror}; choose another spill_dir"
        ) from None


def is_in_memory(folder: str) -> bool:
    """Tell whether a folder's files take memory. Where the system does not say, they do not."""
    try:
        device = os.stat(folder).st_dev
        for line in _MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
            mount, _, file_system = line.partition(" - ")
            if mount.split(" ")[2] == f"{os.major(device)}:{os.minor(device)}":
                kind, source, options = file_system.split(" ", 2)
                if kind == "overlay":
                    return _overlay_is_in_memory(folder, options.split(","))
                return kind in _MEMORY_FILE_SYSTEMS or bool(_MEMORY_DEVICES.match(source))
    except OSError:
        pass
    return False


def _overlay_is_in_memory(folder: str, options: list[str]) -> bool:
    """Judge an overlay by its upper layer, which takes the new files."""
    for option in options:
        name, _, upper = option.partition("=")
        visible = name == "upperdir" and os.path.isdir(upper)
        if visible and os.stat(upper).st_dev != os.stat(folder).st_dev:
            return is_in_memory(upper)
    # A container cannot see the upper layer. A volatile one never syncs, so the probe cannot tell.
    volatile = any(option.endswith("volatile") for option in options)
    return not volatile and all(_keeps_a_synced_page(folder) for _ in range(3))


def _keeps_a_synced_page(folder: str) -> bool:
    """Tell whether a page stays in memory when told to leave, as it must with no disk behind it."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"x" * mmap.PAGESIZE)
        file.truncate(_PROBE_BYTES)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cached = libc.cached_pages(file.fileno(), _PROBE_BYTES)
    # Some sandboxes say that every page is cached, even the last, which was never written.
    return cached[0] and not cached[-1]
