"""The files of a scan, as Polars has listed them."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from spanmem.errors import Unsupported
from spanmem.io.filesystems.paths import InputFile, StoragePath, locate, map_on_threads
from spanmem.io.listing.file_listing import FileListing

PLACEHOLDER = "__spanmem_placeholder"
"""The column that carries the rows of a source from which no column is read."""


@dataclass(frozen=True)
class FileSet:
    """Some files, and the columns that a query reads of them.

    ``stored`` has the dtype of each column that the files hold. ``constants`` has a value for each
    file in the other columns, which come from the files' paths.
    """

    listing: FileListing
    stored: Mapping[str, Any]
    constants: Mapping[str, pl.Series]
    inserts_missing: bool
    ignores_extra: bool


def list_files(paths: Sequence[str]) -> FileListing:
    """Describe just these files. None of them is taken for a pattern or a folder."""
    if any("://" in path and not path.startswith("file://") for path in paths):
        keys = [path.removeprefix("s3://").partition("/") for path in paths]
        buckets = {bucket: locate(f"s3://{bucket}") for bucket in {key[0] for key in keys}}
        files = map_on_threads(_remote_file, [buckets[bucket] / key for bucket, _, key in keys])
    else:
        files = [_local_file(path.removeprefix("file://")) for path in paths]
    more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return FileListing(files[0].label + more, files)


def _local_file(path: str) -> InputFile:
    size = os.stat(path).st_size
    if not size and not os.path.isfile(path):
        raise Unsupported(f"the scan of {path}, which is not a regular file")
    # Unlike abspath, this keeps "..", which leads elsewhere after a symbolic link.
    absolute = str(Path(path).absolute())
    return InputFile(StoragePath(None, absolute, path), size)


def _remote_file(place: StoragePath) -> InputFile:
    with place.open() as file:
        return InputFile(place, file.size())


def check_options(format: str, options: Mapping[str, Any], understood: Collection[str]) -> None:
    """Refuse any option that is set, and is not among those that are ``understood``."""
    for name, value in options.items():
        if value and name not in understood:
            raise Unsupported(f"the option {name} of a scan of {format}")
