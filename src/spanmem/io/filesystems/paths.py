"""Which file system a path is on, and a file there."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from spanmem.errors import DamagedData

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WAITING_THREADS = 8
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_ARROWS_SCHEMES = ("file", "s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")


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
        if self.system:
            return StoragePath(self.system, os.path.dirname(self.path), os.path.dirname(self.label))
        path = os.path.dirname(os.path.realpath(self.path))
        return StoragePath(None, path, path)

    def path_from(self, folder: "StoragePath") -> str | None:
        """Return the path from a folder to this place, or None if it lies elsewhere."""
        if type(self.system) is not type(folder.system):
            return None
        resolve = str if self.system else os.path.realpath
        path, start = PurePath(resolve(self.path)), resolve(folder.path)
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
        start = self.path.strip("/")  # fsspec's listings may add a leading slash, or drop one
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
        opened = self.place.open()
        if opened.size() != self.size:
            opened.close()
            raise self.changed()
        return opened

    def changed(self) -> DamagedData:
        return DamagedData(f"{self.label} has changed since it was opened; open it again")


def locate(path: str | os.PathLike[str], filesystem: Any = None) -> StoragePath:
    """Find the file system of a path or a URI. ``filesystem`` is pyarrow's or fsspec's."""
    return locate_all([path], filesystem)[0]


def locate_all(
    paths: Sequence[str | os.PathLike[str]], filesystem: Any = None
) -> list[StoragePath]:
    """Locate several paths. Those on one ``filesystem`` share its connections."""
    given = None if filesystem is None else _unwrapped(_as_pyarrows(filesystem))
    places = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a path is a string or a pathlib.Path, not {path!r}")
        text = os.fspath(path)
        scheme = found[0] if (found := _SCHEME.match(text)) else ""
        if given:
            (system, base), inner = given, text.removeprefix(scheme)
        elif scheme:
            named, inner = _from_uri(text)
            system, base = _unwrapped(named)
        else:
            system, base, inner = None, "", text
        whole = base + inner.lstrip("/") if base else inner
        if system is None:
            places.append(StoragePath(None, os.path.expanduser(whole), whole))
        else:
            label = scheme + inner.removeprefix(scheme).rstrip("/")
            places.append(StoragePath(system, whole.rstrip("/"), label))
    return places


def _unwrapped(system: pafs.FileSystem | None) -> tuple[pafs.FileSystem | None, str]:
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


def _as_pyarrows(filesystem: Any) -> pafs.FileSystem | None:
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
    import fsspec

    scheme = uri.partition("://")[0]
    if scheme in _ARROWS_SCHEMES:
        # A pattern's brackets are not legal in a URI.
        system, path = pafs.FileSystem.from_uri(uri.replace("[", "%5B").replace("]", "%5D"))
    else:
        system, path = fsspec.url_to_fs(uri)
    return _as_pyarrows(system), path


def each(
    function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int = _WAITING_THREADS
) -> list[_Result]:
    """Map a function on threads. By default there are enough for work that waits for files."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(threads, "spanmem-files")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def reporting_damage(label: str, kind: str) -> Iterator[None]:
    """Turn Arrow's errors about a file's bytes into `DamagedData`."""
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
        raise DamagedData(f"{label} is cut off, damaged or not {kind} ({detail})") from None
