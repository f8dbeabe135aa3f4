"""Checks the files that are about to be read against the manifests of their folders."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from spanmem.io.filesystems.paths import InputFile, StoragePath, map_on_threads
from spanmem.io.listing.manifest import (
    PARQUET_NAME,
    Manifest,
    PartFile,
    find_manifest,
    manifest_mismatch_error,
)


@dataclass(frozen=True)
class VerifiedFiles:
    """The data files of a listing, and the manifest at its root, if there is one."""

    files: list[InputFile]
    manifest: Manifest | None


def verify_against_manifests(
    root: StoragePath, files: Mapping[str, InputFile], exists: Callable[[str], bool]
) -> VerifiedFiles:
    """Raise `DamagedData` unless each file that a manifest lists is there, at its size.

    ``files`` and ``exists`` take paths from ``root``. Manifests are left out of the result, and the
    files that they list carry what their footers must say.
    """
    folders = sorted({os.path.dirname(name) for name in files})
    found = (find_manifest(folder, exists) for folder in folders)
    names = [name for name in found if name]
    manifests = map_on_threads(lambda name: Manifest.load(root / name), names)
    verified = {name: file for name, file in files.items() if file.name != PARQUET_NAME}
    root_manifest = None
    for manifest_name, manifest in zip(names, manifests, strict=True):
        folder = os.path.dirname(manifest_name)
        if not folder:
            root_manifest = manifest
        for part in manifest.files:
            name = os.path.normpath(os.path.join(folder, part.name))
            file = files.get(name)
            is_outside = name.startswith("../")  # when one of an output's Hive folders is read
            if file is None and not (is_outside or exists(name)):
                raise manifest_mismatch_error((root / name).label, "is missing")
            if file is not None:
                verified[name] = _as_listed(file, part)
    return VerifiedFiles(list(verified.values()), root_manifest)


def _as_listed(file: InputFile, part: PartFile) -> InputFile:
    """Check a file's size, and note on it the rows and checksum that its manifest gives."""
    if file.size != part.bytes:
        fault = f"has {file.size:,} bytes, but was written with {part.bytes:,}"
        raise manifest_mismatch_error(file.label, fault)
    return replace(file, listed_rows=part.rows, footer_checksum=part.footer_checksum)
