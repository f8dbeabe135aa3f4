"""Output that appears whole or not at all on an object store, which cannot rename.

Each attempt has a token, which is in the names of its files and of a marker. The marker is written
first and removed last. Writing the manifest is the one step that makes the files count.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.fs as pafs

from spanmem.files.manifest import NAME, Description, listed_names
from spanmem.files.systems import Place, each

_MARKER = "_spanmem-draft-"
_TOKEN = re.compile(r"part-[0-9-]+\.([0-9a-f]{12})\.(?:parquet|bin)")
_WITHOUT_FOLDERS = ("s3", "gcs")


def objects_under(folder: Place) -> dict[str, int]:
    """The size of each file at any depth, by its path from ``folder``."""
    assert folder.system
    selector = pafs.FileSelector(folder.path, allow_not_found=True, recursive=True)
    start = folder.path.strip("/")  # fsspec's listings may add a leading slash, or drop one
    return {
        info.path.lstrip("/").removeprefix(start).lstrip("/"): info.size
        for info in folder.system.get_file_info(selector)
        if info.type == pafs.FileType.File
    }


def published(root: Place, names: Iterable[str]) -> list[str]:
    """Those of a listing that no attempt is still writing, has given up, or has replaced."""
    kept = dict.fromkeys(names)
    markers: dict[str, set[str]] = {}
    tokens: dict[str, dict[str, str]] = {}
    for name in kept:
        folder, last = os.path.split(name)
        if last.startswith(_MARKER):
            markers.setdefault(folder, set()).add(last.removeprefix(_MARKER))
        elif token := _token_of(last):
            tokens.setdefault(folder, {})[name] = token
    for folder, found in tokens.items():
        open_attempts, described = markers.get(folder, set()), os.path.join(folder, NAME)
        if described not in kept:
            hidden = [name for name, token in found.items() if token in open_attempts]
        else:
            parts = listed_names(root / described)
            listed = {described, *(os.path.join(folder, part) for part in parts)}
            replacing = any(_token_of(part) in open_attempts for part in parts)
            inside = os.path.join(folder, "")
            suspects = [n for n in kept if n.startswith(inside)] if replacing else list(found)
            hidden = [name for name in suspects if name not in listed]
        for name in hidden:
            kept.pop(name, None)
    return [name for name in kept if not os.path.basename(name).startswith(_MARKER)]


def _token_of(name: str) -> str | None:
    return found[1] if (found := _TOKEN.fullmatch(name)) else None


@dataclass(frozen=True)
class StoreDraft:
    """A `Draft` whose files lie in the final folder from the start."""

    folder: Place
    token: str

    @property
    def _system(self) -> pafs.FileSystem:
        return self.folder.system

    def name_for(self, name: str) -> str:
        stem, suffix = os.path.splitext(name)
        return f"{stem}.{self.token}{suffix}"

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        with self._system.open_output_stream((self.folder / name).path, compression=None) as sink:
            yield sink

    def hasten(self, sink: pa.NativeFile) -> None:
        """Its parts go up as they are written."""

    def exists(self) -> bool:
        marker = self.folder / (_MARKER + self.token)
        return bool(self._system.get_file_info(marker.path).type == pafs.FileType.File)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            names = objects_under(self.folder)
            own = [name for name in names if _token_of(name) == self.token]
            if not set(own) & set(published(self.folder, [*names, _MARKER + self.token])):
                self.delete([*own, _MARKER + self.token])

    def delete(self, names: list[str]) -> None:
        """Markers go last, since they hide the rest."""

        def one(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.delete_file((self.folder / name).path)

        for markers in (False, True):
            each(one, [name for name in names if name.startswith(_MARKER) == markers])


class Upload:
    """The twin of `Output` for object stores. Leaving the ``with`` block discards the draft."""

    def __init__(self, folder: Place, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._system: pafs.FileSystem = folder.system
        self.files = StoreDraft(folder, secrets.token_hex(6))
        self._committed = False

    def __enter__(self) -> Self:
        folder = self._folder
        if self._system.get_file_info(folder.path).type == pafs.FileType.File:
            if not self._overwrite:
                raise self._exists()
            raise NotADirectoryError(f"{folder.label} is a file, and only a folder can be replaced")
        is_bucket = self._system.type_name in _WITHOUT_FOLDERS and "/" not in folder.path
        if self._others() and (is_bucket or not folder.path):
            raise ValueError(f"{folder.label} is a whole bucket; name a folder inside it")
        if self._system.type_name not in _WITHOUT_FOLDERS:
            self._system.create_dir(folder.path)
        with self.files.create(_MARKER + self.files.token):
            return self

    def __exit__(self, *error: object) -> None:
        if not self._committed:
            self.files.discard()

    def publish(self, manifest: Description) -> None:
        others, text = self._others(), manifest.to_bytes()
        if not self.files.exists():
            raise OSError(f"the draft in {self._folder.label} was removed by another writer")
        with self.files.create(NAME) as sink:
            sink.write(text)
        self._committed = True
        self.files.delete([name for name in others if name != NAME])

    def _others(self) -> list[str]:
        """What is there, but this attempt's data. Raises if that may not be replaced."""
        names = objects_under(self._folder)
        if not self._overwrite and (NAME in names or published(self._folder, names)):
            raise self._exists()
        return [name for name in names if _token_of(name) != self.files.token]

    def _exists(self) -> FileExistsError:
        return already_there(self._folder.label)


def already_there(label: str) -> FileExistsError:
    return FileExistsError(
        f"{label} exists already; choose another name, or give --overwrite or overwrite=True"
    )
