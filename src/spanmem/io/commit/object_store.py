"""Commits an output folder on an object store, which cannot rename.

Writing the manifest is the one step that makes an attempt's files count. docs/formats.md has the
steps, and `spanmem.io.listing.attempts` tells a reader which files to pass over.
"""

import contextlib
import logging
import os
import random
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.fs as pafs

from spanmem.context import Context
from spanmem.errors import DamagedData
from spanmem.io.commit.overwrite import OverwritePolicy, already_exists_error
from spanmem.io.filesystems.object_stores import CreateFile, ObjectStore, object_store
from spanmem.io.filesystems.paths import StoragePath, map_on_threads
from spanmem.io.listing import attempts
from spanmem.io.listing.attempts import COMMIT_MARKER, STAGING_MARKER, token_of
from spanmem.io.listing.manifest import NAMES, WritableManifest, find_manifest, listed_names

_SYSTEMS_WITHOUT_FOLDERS = ("s3", "gcs")
COMMIT_LOCK_SECONDS = 120.0
"""How long a job waits for the commit lock, before it takes the holder for dead."""
_FIRST_LOCK_PAUSE_SECONDS = 0.05
_MAX_LOCK_PAUSE_SECONDS = 2.0


class WriteConflict(FileExistsError):
    """Another job has committed an output to the folder since this one began."""


@dataclass(frozen=True)
class ObjectStagingFolder:
    """A `StagingFolder` whose files lie in the final folder from the start.

    The attempt's ``token`` is in their names, and in that of a marker which hides them from
    readers. ``manifests_at_start`` has the bytes of the manifests that were there when it began, by
    name.
    """

    folder: StoragePath
    token: str
    manifests_at_start: dict[str, bytes]

    @property
    def store(self) -> ObjectStore:
        return object_store(self.folder.system)

    @property
    def marker(self) -> str:
        """The name of the empty object that marks this attempt as unfinished."""
        return STAGING_MARKER + self.token

    def stored_name(self, name: str) -> str:
        stem, suffix = os.path.splitext(name)
        return f"{stem}.{self.token}{suffix}"

    def put(self, name: str, data: bytes) -> None:
        self.store.put((self.folder / name).path, data)

    @contextlib.contextmanager
    def streams(self, ctx: Context, at_once: int = 1) -> Iterator[CreateFile]:
        """Stream files to the store. Raise `WriteConflict` once another job has committed."""

        def create_part(name: str) -> AbstractContextManager[pa.NativeFile]:
            # Without the marker, readers would take the part for one of the output's.
            self.check_exists()
            return create((self.folder / name).path)

        try:
            with self.store.streams(ctx, at_once) as create:
                yield create_part
        except OSError:
            # A job that commits first deletes this attempt's files, and aborts its uploads.
            self.check_no_conflict()
            raise

    def start_flush(self, sink: pa.NativeFile) -> None:
        self.store.throttle(sink)

    def exists(self) -> bool:
        return (self.folder / self.marker).exists()

    def check_exists(self) -> None:
        if not self.exists():
            raise FileNotFoundError(f"the staging folder in {self.folder.label} was removed")

    def check_no_conflict(self) -> None:
        """Raise `WriteConflict` if another job has committed since this attempt began."""
        if _read_manifests(self.folder) != self.manifests_at_start:
            raise _conflict_error(self.folder)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            names = self.folder.objects()
            if not self._is_published(names):
                own = [name for name in names if token_of(name) == self.token]
                self.delete([*own, self.marker])

    def delete(self, names: Collection[str]) -> None:
        """Delete files, and the unfinished uploads of the attempts whose markers are among them.

        Markers go last, since they hide the rest.
        """

        def delete_one(name: str) -> None:
            self.store.delete((self.folder / name).path)

        tokens = attempts.staging_tokens(names)
        self.store.abort_uploads(self.folder.path, lambda name: token_of(name) in tokens)
        map_on_threads(delete_one, [name for name in names if not attempts.is_marker(name)])
        map_on_threads(delete_one, [name for name in names if attempts.is_marker(name)])

    def _is_published(self, names: Collection[str]) -> bool:
        """Return whether the folder's manifest lists files of this attempt."""
        manifest = find_manifest("", names.__contains__)
        try:
            listed = listed_names(self.folder / manifest) if manifest else []
        except DamagedData:
            return False
        return any(token_of(name) == self.token for name in listed)


class ObjectWriteAttempt:
    """One attempt to write a folder on an object store, which is published by its manifest.

    Leaving the ``with`` block before `publish` has succeeded discards the staged files.
    """

    staging: ObjectStagingFolder

    def __init__(self, folder: StoragePath, policy: OverwritePolicy) -> None:
        self._folder = folder
        self._policy = policy
        self._system: pafs.FileSystem = folder.system
        self._committed = False

    def __enter__(self) -> Self:
        folder = self._folder
        if self._system.get_file_info(folder.path).type == pafs.FileType.File:
            if not self._policy.overwrite:
                raise already_exists_error(folder.label)
            raise NotADirectoryError(f"{folder.label} is a file, and only a folder can be replaced")
        self.staging = ObjectStagingFolder(folder, secrets.token_hex(6), _read_manifests(folder))
        self._check_replaceable()
        if self._system.type_name not in _SYSTEMS_WITHOUT_FOLDERS:
            self._system.create_dir(folder.path)
        self.staging.put(self.staging.marker, b"")
        return self

    def __exit__(self, *error: object) -> None:
        if not self._committed:
            self.staging.discard()

    def publish(self, manifest: WritableManifest) -> None:
        """Make the staged files the output, unless another job has written there meanwhile."""
        name = manifest.file_name
        data = manifest.to_bytes()
        replaced = self._check_replaceable()
        with self._commit_lock():
            self.staging.check_no_conflict()
            self.staging.check_exists()
            expected = self.staging.manifests_at_start.get(name)
            if not self.staging.store.put_if_unchanged((self._folder / name).path, data, expected):
                raise _conflict_error(self._folder)
            self._committed = True
        try:
            self.staging.delete([other for other in replaced if other != name])
        except OSError as error:
            logging.getLogger("spanmem").warning(
                f"spanmem: {self._folder.label} is written, but some files that it replaces could "
                f"not be deleted ({error}). Other libraries will read those too, until you delete "
                "them or write it again"
            )

    def _check_replaceable(self) -> list[str]:
        """Return all that is there but this attempt's parts. Raise if it may not be deleted."""
        names = [name for name in self._folder.objects() if token_of(name) != self.staging.token]
        open_tokens = attempts.staging_tokens(names)
        is_occupied = any(
            not attempts.is_marker(name) and token_of(name) not in open_tokens for name in names
        )
        is_bucket = (
            self._system.type_name in _SYSTEMS_WITHOUT_FOLDERS and "/" not in self._folder.path
        )
        if is_occupied and (is_bucket or not self._folder.path):
            raise ValueError(f"{self._folder.label} is a whole bucket; name a folder inside it")
        try:
            if is_occupied:
                self._policy.check(self._folder, names)
        except OSError:
            self.staging.check_no_conflict()  # A conflict is the better explanation.
            raise
        return names

    @contextlib.contextmanager
    def _commit_lock(self) -> Iterator[None]:
        """Keep other jobs from committing, also on a store that has no conditional put.

        A job writes its marker and then looks for others', so of two jobs at least one sees the
        other. One that does takes its marker back, and tries again a little later.
        """
        own = COMMIT_MARKER + self.staging.token
        path = (self._folder / own).path
        deadline = time.monotonic() + COMMIT_LOCK_SECONDS
        pause = _FIRST_LOCK_PAUSE_SECONDS
        try:
            while True:
                self.staging.put(own, b"")
                others = [name for name in self._folder.children() if name != own]
                is_taken = any(name.startswith(COMMIT_MARKER) for name in others)
                if not is_taken or time.monotonic() > deadline:
                    break
                self.staging.store.delete(path)
                time.sleep(random.SystemRandom().uniform(0, pause))
                pause = min(2 * pause, _MAX_LOCK_PAUSE_SECONDS)
                self.staging.check_no_conflict()
            yield
        finally:
            with contextlib.suppress(OSError):
                self.staging.store.delete(path)


def _read_manifests(folder: StoragePath) -> dict[str, bytes]:
    """Return the bytes of each manifest in a folder, by its name."""
    found = {}
    for name in NAMES:
        with contextlib.suppress(FileNotFoundError):
            found[name] = (folder / name).read_bytes()
    return found


def _conflict_error(folder: StoragePath) -> WriteConflict:
    return WriteConflict(
        f"another job wrote {folder.label} while this one ran, and its output stands; give each "
        "job a folder of its own"
    )
