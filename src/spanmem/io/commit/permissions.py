"""Gives a new file or folder the permissions of the one that it replaces."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode, the access lists and, where this user may, the owner and the group."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with contextlib.suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # These rights were meant for another group.
    # A file may have no list, and some file systems have neither lists nor modes.
    for name in _ACCESS_LISTS:
        with contextlib.suppress(OSError):
            os.removexattr(new, name)
        with contextlib.suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))
    with contextlib.suppress(PermissionError):
        new.chmod(mode)


def copy_strictest_permissions(old: Iterable[Path], new: Iterable[Path]) -> None:
    """Give each new file the permissions of the old file that lets the fewest others in."""
    strictest = _strictest_file(old)
    if strictest:
        for path in new:
            copy_permissions(strictest, path)


def keep_private(old: Iterable[Path], folder: Path) -> None:
    """Close a folder to the group, or to others, if they may not read all the old files."""
    strictest = _strictest_file(old)
    if strictest:
        file_mode = strictest.stat().st_mode
        mode = stat.S_IMODE(folder.stat().st_mode)
        if not file_mode & stat.S_IRGRP:
            mode &= ~stat.S_IRWXG
        if not file_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
        with contextlib.suppress(PermissionError):
            folder.chmod(mode)


def _strictest_file(files: Iterable[Path]) -> Path | None:
    """Return the file that grants the least to others, and then to its group."""

    def openness(path: Path) -> tuple[int, int]:
        mode = path.stat().st_mode
        return mode & stat.S_IRWXO, mode & stat.S_IRWXG

    return min(files, key=openness, default=None)
