"""Resolves a user's path or URI to a file system and a path on it, and opens files there."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from spanmem.errors import DamagedData
from spanmem.threads import ThreadPool

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_IO_THREADS = 8
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_PYARROW_SCHEMES = ("file", "s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")


@dataclass(frozen=True)
class StoragePath:
    """A path on a file system.

    ``system`` is None on this host's own disks. ``label`` is for messages, and has no secret.
    """

    system: pafs.FileSystem | None
    path: str
    label: str

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(
            self.system, os.path.join(self.path, name), os.path.join(self.label, name)
        )

    def exists(self) -> bool:
        if self.system is None:
            return os.path.exists(self.path)
        return bool(self.system.get_file_info(self.path).type != pafs.FileType.NotFound)

    @property
    def parent(self) -> "StoragePath":
        """The folder that holds this path. On a disk, links are followed first."""
        if self.system:
            return StoragePath(self.system, os.path.dirname(self.path), os.path.dirname(self.label))
        path = os.path.dirname(os.path.realpath(self.path))
        return StoragePath(None, path, path)

    def path_from(self, folder: "StoragePath") -> str | None:
        """Return the path from a folder to this one, or None if this lies elsewhere."""
        if type(self.system) is not type(folder.system):
            return None
        resolve = str if self.system else os.path.realpath
        path = PurePath(resolve(self.path))
        start = resolve(folder.path)
        return str(path.relative_to(start)) if path.is_relative_to(start) else None

    def children(self) -> list[str]:
        """Return the names of the files and folders in this folder; none if it is not a folder."""
        system = self.system or pafs.LocalFileSystem()
        if system.get_file_info(self.path).type != pafs.FileType.Directory:
            return []
        return [info.base_name for info in system.get_file_info(pafs.FileSelector(self.path))]

    def objects(self) -> dict[str, int]:
        """Return the size of each file under this folder of a store, by its path from here."""
        assert self.system
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=True)
        start = self.path.strip("/")  # fsspec's listings may add a leading slash, or drop one.
        return {
            info.path.lstrip("/").removeprefix(start).lstrip("/"): info.size
            for info in self.system.get_file_info(selector)
            if info.type == pafs.FileType.File
        }

    def open(self) -> pa.NativeFile:
        return (self.system or pafs.LocalFileSystem()).open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())


@dataclass(frozen=True)
class InputFile:
    """A file that was found for reading.

    ``folders`` lie between it and the folder that the user named. ``listed_rows`` and
    ``footer_checksum`` are what a manifest says of it, and are checked when its footer is read.
    """

    place: StoragePath
    size: int
    folders: tuple[str, ...] = ()
    listed_rows: int | None = None
    footer_checksum: str | None = None

    @property
    def label(self) -> str:
        return self.place.label

    @property
    def name(self) -> str:
        return os.path.basename(self.place.path)

    def open(self) -> pa.NativeFile:
        """Open the file. Raises `DamagedData` if its size has changed since it was listed."""
        opened = self.place.open()
        if opened.size() != self.size:
            opened.close()
            raise self.changed()
        return opened

    def changed(self) -> DamagedData:
        """Return the error for a file that has changed since it was listed."""
        return DamagedData(f"{self.label} has changed since it was opened; open it again")


def locate(path: str | os.PathLike[str], filesystem: Any = None) -> StoragePath:
    """Find the file system of a path or a URI. ``filesystem`` is pyarrow's or fsspec's."""
    return locate_all([path], filesystem)[0]


def locate_all(
    paths: Sequence[str | os.PathLike[str]], filesystem: Any = None
) -> list[StoragePath]:
    """Locate several paths. Those on one ``filesystem`` share its connections."""
    given = None if filesystem is None else _unwrap(_to_pyarrow(filesystem))
    return [_locate(path, given) for path in paths]


def _locate(
    path: str | os.PathLike[str], given: tuple[pafs.FileSystem | None, str] | None
) -> StoragePath:
    """Locate one path. ``given`` is the user's file system, if any, as `_unwrap` returns it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a string or a pathlib.Path, not {path!r}")
    text = os.fspath(path)
    scheme_match = _SCHEME.match(text)
    scheme = scheme_match[0] if scheme_match else ""
    if given:
        system, prefix = given
        inner_path = text.removeprefix(scheme)
    elif scheme:
        named_system, inner_path = _from_uri(text)
        system, prefix = _unwrap(named_system)
    else:
        system, prefix = None, ""
        inner_path = text

    full_path = prefix + inner_path.lstrip("/") if prefix else inner_path
    if system is None:
        return StoragePath(None, os.path.expanduser(full_path), label=full_path)
    label = scheme + inner_path.removeprefix(scheme).rstrip("/")
    return StoragePath(system, full_path.rstrip("/"), label)


def _unwrap(system: pafs.FileSystem | None) -> tuple[pafs.FileSystem | None, str]:
    """Return the file system that holds the bytes, or None for a disk, and its paths' prefix."""
    base = ""
    while isinstance(system, pafs.SubTreeFileSystem):
        system, base = system.base_fs, system.base_path + base
    if system is None or isinstance(system, pafs.LocalFileSystem):
        return None, base
    if system.type_name == "s3":
        from spanmem.io.filesystems.s3 import RetryingS3FileSystem

        return RetryingS3FileSystem.like(system), base
    return system, base


def _to_pyarrow(filesystem: Any) -> pafs.FileSystem | None:
    """Return a pyarrow or fsspec file system as pyarrow's, or None for fsspec's local one."""
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    if isinstance(filesystem, pafs.FileSystem):
        return filesystem
    if isinstance(filesystem, LocalFileSystem):
        return None
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    raise TypeError(f"filesystem must be a pyarrow or fsspec file system, not {filesystem!r}")


def _from_uri(uri: str) -> tuple[pafs.FileSystem | None, str]:
    """Return the file system that a URI names, and the path on it."""
    import fsspec

    scheme = uri.partition("://")[0]
    if scheme in _PYARROW_SCHEMES:
        # A pattern's brackets are not legal in a URI.
        system, path = pafs.FileSystem.from_uri(uri.replace("[", "%5B").replace("]", "%5D"))
    else:
        system, path = fsspec.url_to_fs(uri)
    return _to_pyarrow(system), path


def map_on_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = _IO_THREADS
) -> list[_Result]:
    """Map a function over items on threads of its own, and return the results in order.

    By default there are enough threads for work that mostly waits for files.
    """
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPool("files", threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def reporting_damage(label: str, kind: str, where: str = "") -> Iterator[None]:
    """Turn Arrow's errors about a file's bytes into `DamagedData`.

    ``kind`` names the format that the file should have, and ``where`` the part that is being read.
    Errors of the system or of S3 pass unchanged.
    """
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, FileNotFoundError):
            raise
        detail = str(error).strip().partition("\n")[0]
        if "AWS Error" in detail:
            raise
        detail = f"{where}: {detail}" if where else detail
        raise DamagedData(f"{label} is cut off, damaged or not {kind} ({detail})") from None
