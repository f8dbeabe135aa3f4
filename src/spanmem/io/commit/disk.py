"""Commits an output folder on a disk, by writing a hidden staging folder and renaming it."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa

from spanmem.comm import hosts
from spanmem.context import Context
from spanmem.device import libc
from spanmem.errors import DiskFull
from spanmem.io.commit.overwrite import OverwritePolicy, already_exists_error, is_hive_folder
from spanmem.io.commit.permissions import copy_permissions, copy_strictest_permissions, keep_private
from spanmem.io.commit.staging import StagingFolder as StagingFolder
from spanmem.io.filesystems.object_stores import CreateFile
from spanmem.io.filesystems.paths import StoragePath
from spanmem.io.listing.manifest import WritableManifest
from spanmem.memory.pools.disk import is_disk_full

_STAGING_PREFIX = ".spanmem-draft-"
_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def reporting_disk_full(folder: Path) -> Iterator[None]:
    """Turn the system's error for a full disk into a `DiskFull` that names ``folder``."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        message = f"the disk under {folder} is full; free some space, or write somewhere else"
        raise DiskFull(message) from None


@dataclass(frozen=True)
class DiskStagingFolder:
    """A `StagingFolder` that is a real folder, at ``path``."""

    path: Path

    @property
    def folder(self) -> StoragePath:
        return StoragePath(None, str(self.path), str(self.path))

    def stored_name(self, name: str) -> str:
        return name

    def put(self, name: str, data: bytes) -> None:
        with self._create(name) as sink:
            sink.write(data)

    def streams(self, ctx: Context, at_once: int = 1) -> AbstractContextManager[CreateFile]:
        return contextlib.nullcontext(self._create)

    @contextlib.contextmanager
    def _create(self, name: str) -> Iterator[pa.NativeFile]:
        with reporting_disk_full(self.path.parent):
            with pa.OSFile(str(self.path / name), "wb") as sink:
                yield sink
            sync(self.path / name)

    def start_flush(self, sink: pa.NativeFile) -> None:
        libc.start_writing_back(sink.fileno())

    def exists(self) -> bool:
        return self.path.is_dir()

    def discard(self) -> None:
        # It is moved aside first, so that no rank can add to it, or publish what is left of it.
        moved_aside = self.path
        with contextlib.suppress(OSError):
            moved_aside = self.path.rename(f"{self.path}-{secrets.token_hex(4)}")
        shutil.rmtree(moved_aside, ignore_errors=True)


class TemporaryStagingFolder:
    """Makes a hidden staging folder on the disk of ``target``, and removes it after the block.

    The folder is locked while its process lives, so the next job that stages beside it can find and
    remove one that a killed process left. NFS shows the lock on a folder to no other host, so
    another host's folder is removed only after a week with no new file.
    """

    def __init__(self, target: Path) -> None:
        self._parent = next(parent for parent in target.parents if parent.exists())
        self._host_prefix = f"{_STAGING_PREFIX}{hosts.boot_id()}-"
        name = self._host_prefix + secrets.token_hex(8)
        self.staging = DiskStagingFolder(self._parent / name)
        self._lock_descriptor = -1

    def __enter__(self) -> Self:
        self._remove_abandoned()
        try:
            with reporting_disk_full(self._parent):
                self.staging.path.mkdir()
        except DiskFull:
            raise
        except OSError as error:
            raise OSError(f"cannot write in {self._parent}: {error.strerror}") from None
        self._lock_descriptor = os.open(self.staging.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Without locks, no job removes another's folder.
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)
        return self

    def __exit__(self, *error: object) -> None:
        self.staging.discard()
        os.close(self._lock_descriptor)

    def _remove_abandoned(self) -> None:
        """Remove the staging folders that dead processes have left beside this one."""
        for path in self._parent.glob(f"{_STAGING_PREFIX}*"):
            with contextlib.suppress(OSError):
                self._remove_if_abandoned(path)

    def _remove_if_abandoned(self, path: Path) -> None:
        """Remove one staging folder. Raises `OSError` if a live process holds its lock."""
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            is_local = path.name.startswith(self._host_prefix)
            is_old = time.time() - os.fstat(descriptor).st_mtime > _ABANDONED_AFTER_SECONDS
            # An empty one may be about to be locked.
            if (is_local or is_old) and os.listdir(descriptor):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                DiskStagingFolder(path).discard()
        finally:
            os.close(descriptor)


class DiskWriteAttempt(TemporaryStagingFolder):
    """One attempt to write a folder on a disk, which is published by renaming its staging folder.

    An old version swaps places with the staging folder, so leaving the ``with`` block removes it.
    """

    def __init__(self, folder: str | os.PathLike[str], policy: OverwritePolicy) -> None:
        self._label = os.fspath(folder)
        self.folder = Path(os.path.realpath(os.path.expanduser(folder)))
        self._policy = policy
        if os.path.lexists(self.folder) and not policy.overwrite:
            raise self._exists_error()
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise NotADirectoryError(f"{self._label} is a file, and only a folder can be replaced")
        if Path.cwd().is_relative_to(self.folder) or os.path.ismount(self.folder):
            raise ValueError(
                f"{self.folder} is a mount point or holds the current folder, so it cannot be "
                "replaced; name a folder inside it"
            )
        self._old_files = self._check_replaceable() if self.folder.exists() else []
        super().__init__(self.folder)

    def __enter__(self) -> Self:
        """Make the staging folder, which is as private as what it will replace."""
        super().__enter__()
        with contextlib.suppress(FileNotFoundError):
            copy_permissions(self.folder, self.staging.path)
            keep_private(self._old_files, self.staging.path)
        return self

    def publish(self, manifest: WritableManifest) -> None:
        """Add the manifest to the staged files, and make them the output."""
        self.staging.put(manifest.file_name, manifest.to_bytes())
        self.commit()

    def commit(self) -> None:
        """Make the staged files the output, durably and in one step."""
        with reporting_disk_full(self._parent):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            replacing = self._policy.overwrite and self.folder.exists()
            if replacing:
                old_files = self._check_replaceable()  # Files may have been added meanwhile.
                copy_permissions(self.folder, self.staging.path)
                copy_strictest_permissions(old_files, self.staging.path.iterdir())
            sync(self.staging.path)
            self._rename(replacing)
            sync(self.folder.parent)

    def _check_replaceable(self) -> list[Path]:
        """Return the files of the folder. Raise if they may not be deleted."""
        if not os.access(self.folder, os.W_OK):
            raise PermissionError(f"{self._label} is write-protected; write to another folder")
        names = list(_list_entries(self.folder))
        self._policy.check(StoragePath(None, str(self.folder), self._label), names)
        paths = (self.folder / name for name in names)
        return [path for path in paths if path.is_file()]

    def _rename(self, replacing: bool) -> None:
        flag = libc.RENAME_EXCHANGE if replacing else libc.RENAME_NOREPLACE
        try:
            libc.rename(str(self.staging.path), str(self.folder), flag)
        except FileExistsError:
            raise self._exists_error() from None
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
            self._rename_in_steps(replacing)

    def _rename_in_steps(self, replacing: bool) -> None:
        """Rename without flags, as on NFS. A crash in between leaves the old version aside."""
        if not replacing:
            if self.folder.exists():
                raise self._exists_error()
            self.staging.path.rename(self.folder)
            return
        aside = self.folder.rename(f"{self.folder}.replaced-{secrets.token_hex(4)}")
        try:
            self.staging.path.rename(self.folder)
        except BaseException:
            aside.rename(self.folder)
            raise
        aside.rename(self.staging.path)

    def _exists_error(self) -> FileExistsError:
        return already_exists_error(self._label)


def _list_entries(folder: Path) -> Iterator[str]:
    """Yield the paths in a folder and in its Hive folders. Those of folders end in a slash."""
    for entry in folder.iterdir():
        if not entry.is_dir():
            yield entry.name
            continue
        yield f"{entry.name}/"
        if is_hive_folder(entry.name):
            yield from (f"{entry.name}/{inner}" for inner in _list_entries(entry))
