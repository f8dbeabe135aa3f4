"""Finds the files that a path, a folder or a pattern stands for, on a disk or an object store."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
from xxhash import xxh3_64_hexdigest

from spanmem.io.filesystems.paths import InputFile, StoragePath, locate_all
from spanmem.io.listing import attempts
from spanmem.io.listing.manifest import Manifest
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.listing.table_formats import find_managed_table
from spanmem.io.listing.verification import verify_against_manifests
from spanmem.table.kernels.hash import HASH_VERSION

_DATA_SUFFIX = re.compile(r"\.(parquet|parq|pq|arrows?|feather|ipc|n?d?jsonl?|[ctp]sv)\b", re.I)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class FileListing:
    """The files that a job reads.

    ``roots`` are the folders that the user named, or that their patterns start from. ``manifest``
    is there if the files are exactly those of one output, as it was written.
    """

    label: str
    files: list[InputFile]
    roots: tuple[StoragePath, ...] = ()
    manifest: Manifest | None = None

    @property
    def name(self) -> str:
        """A short name for errors: the last part of the label, where that says enough."""
        last = os.path.basename(self.label.rstrip("/"))
        return self.label if glob.has_magic(last) or not last.strip(".") else last

    def fingerprint(self) -> str:
        """Return a text that is equal on ranks that see the same files."""
        names_and_sizes = [(file.name, file.size) for file in self.files]
        digest = xxh3_64_hexdigest(repr(names_and_sizes).encode())
        total = sum(file.size for file in self.files)
        return f"the input {self.name} of {total:,} bytes ({digest[:8]})"

    def describe(self, kind: str) -> str:
        """Return one line for a plan, given the name of the files' format."""
        noun = "file" if len(self.files) == 1 else "files"
        return f"{kind} {self.label}, {len(self.files):,} {noun}"

    def partitioning(self, schema: pa.Schema, rows: list[int]) -> Partitioning | None:
        """Return how the files are partitioned, or None unless the manifest can be trusted on it.

        ``schema`` is the files' own, and ``rows`` has the number of rows in each footer.
        """
        manifest = self.manifest
        if not manifest or not manifest.keys:
            return None
        types = {field.name: str(field.type) for field in schema}
        trusted = (
            manifest.hash_version == HASH_VERSION
            and all(types.get(key.name) == key.type for key in manifest.keys)
            and manifest.partitions == len(manifest.files)
            and [part.rows for part in manifest.files] == rows
        )
        keys = tuple(key.name for key in manifest.keys)
        return Partitioning(keys, manifest.partitions) if trusted else None


@dataclass(frozen=True)
class _PathMatches:
    """The files that a folder or a pattern matches. Their paths start from ``root``."""

    root: StoragePath
    files: dict[str, InputFile]
    exists: Callable[[str], bool]


def find_files(paths: Paths, filesystem: Any = None) -> FileListing:
    """List each path's files in natural order (2 before 10), and the paths in the order given.

    Below the folder that a path starts from, names that begin with "_" or "." are passed over, as
    in other readers, and so are empty markers. Raises if a file differs from what a manifest says.
    """
    several = paths if isinstance(paths, list | tuple) else [paths]
    if not several:
        raise ValueError("the list of paths is empty; name at least one file or folder")
    found = [_list_path(place) for place in locate_all(several, filesystem)]  # type: ignore[arg-type]
    if len(found) == 1:
        return found[0]
    files = [file for listing in found for file in listing.files]
    roots = tuple(root for listing in found for root in listing.roots)
    return FileListing(f"{found[0].label} and {len(found) - 1:,} more", files, roots)


def _list_path(place: StoragePath) -> FileListing:
    """List the data files of one path, and check them against any manifests among them."""
    found = _match_in_store(place) if place.system else _match_on_disk(place)
    if isinstance(found, InputFile):
        return FileListing(place.label, [found])
    candidates = {name: file for name, file in found.files.items() if not _is_empty_marker(file)}
    table = find_managed_table(found.root, candidates, found.exists)
    if table:
        raise ValueError(
            f"{table}, and only its log says which of its files count. Ask a {table.format} "
            "library for the table's rows, or for a list of its live files"
        )
    verified = verify_against_manifests(found.root, candidates, found.exists)
    if not verified.files:
        raise FileNotFoundError(f"there are no data files in {place.label!r}")
    files = sorted(verified.files, key=_natural_order)
    manifest = verified.manifest if _describes(verified.manifest, files) else None
    return FileListing(place.label, files, (found.root,), manifest)


def _describes(manifest: Manifest | None, files: list[InputFile]) -> bool:
    """Return whether a manifest lists just these files, with checksums to prove them by."""
    if manifest is None or not all(file.footer_checksum for file in files):
        return False
    return [part.name for part in manifest.files] == [file.name for file in files]


def _match_on_disk(place: StoragePath) -> _PathMatches | InputFile:
    """Return the file at a path, or else what the path matches as a folder or a pattern."""
    path = Path(place.path)
    if path.is_file():
        return _file_on_disk(path, path.parent)
    if place.path and path.is_dir():
        root = path
        found = set(_files_under(path))
    elif glob.has_magic(place.path):
        root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        found = set()
        for match in map(Path, glob.glob(str(path), recursive=True)):
            if not any(map(_is_hidden, match.relative_to(root).parts)):
                found.update(_files_under(match))
    else:
        raise FileNotFoundError(f"there is no file or folder {place.label!r}")
    files = {str(file.relative_to(root)): _file_on_disk(file, root) for file in found}
    folder = StoragePath(None, str(root.absolute()), str(root))
    return _PathMatches(folder, files, lambda name: (folder / name).exists())


def _file_on_disk(path: Path, root: Path) -> InputFile:
    place = StoragePath(None, str(path.absolute()), str(path))
    return InputFile(place, path.stat().st_size, path.parent.relative_to(root).parts)


def _match_in_store(place: StoragePath) -> _PathMatches | InputFile:
    """Do as `_match_on_disk` does, and leave out the files of unfinished attempts to write."""
    from fsspec.utils import glob_translate

    assert place.system
    info = place.system.get_file_info(place.path)
    root = place
    pattern = ""
    if info.type == pafs.FileType.File:
        return InputFile(place, info.size)
    if info.type == pafs.FileType.NotFound:
        if not glob.has_magic(place.path):
            raise FileNotFoundError(f"there is no file or folder {place.label!r}")
        start = "/".join(takewhile(lambda part: not glob.has_magic(part), place.path.split("/")))
        pattern = place.path[len(start) :].lstrip("/")
        root = StoragePath(place.system, start, place.label.removesuffix(pattern).rstrip("/"))
    sizes = root.objects()
    # A pattern that matches a folder stands for all that is in it.
    patterns = [pattern, f"{pattern}/**"] if pattern else ["**"]
    matches = re.compile("|".join(map(glob_translate, patterns))).match
    files = {}
    for name in attempts.published(root, sizes):
        parts = name.split("/")
        if matches(name) and not any(map(_is_hidden, parts)):
            files[name] = InputFile(root / name, sizes[name], folders=tuple(parts[:-1]))
    folders = {str(parent) for name in sizes for parent in PurePosixPath(name).parents}
    return _PathMatches(root, files, lambda name: name in sizes or name in folders)


def _is_empty_marker(file: InputFile) -> bool:
    """Return whether a file is another tool's marker. One named like data has lost its rows."""
    return file.size == 0 and not _DATA_SUFFIX.search(file.name)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    names = [name for name in os.listdir(path) if not _is_hidden(name)]
    return [file for name in names for file in _files_under(path / name)]


def _natural_order(file: InputFile) -> tuple[list[int | str], str]:
    """Return a sort key that compares runs of digits as numbers."""
    runs = re.split(r"([0-9]+)", file.place.path)
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], file.place.path
