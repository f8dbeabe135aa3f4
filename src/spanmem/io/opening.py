"""Finds and describes the files of each format. docs/files.md is the manual.

No file stays open. `open_csv` and `open_json` read the text once, to find its types. With a
``ctx`` of several ranks they share that work: all must call them, and all raise the same error.

The parsers of text are imported where they are used, since they load Numba, which takes half a
second that a read of Parquet need not spend.
"""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.io.filesystems.paths import InputFile
from spanmem.io.ipc.footer import FILE_MAGIC, STREAM_MAGIC
from spanmem.io.ipc.reader import IpcSource
from spanmem.io.listing.file_listing import FileListing, Paths, find_files
from spanmem.io.listing.hive import has_hive_folders, with_folders_above
from spanmem.io.parquet.reader.planning import plan_scan
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.scan.source import FileSource
from spanmem.io.text.source import Types, given_types
from spanmem.io.text.text_file import TextFile

_SUFFIXES = {
    "Parquet": (".parquet", ".parq", ".pq"),
    "Arrow IPC": (".arrow", ".arrows", ".feather", ".ipc"),
    "JSON Lines": (".json", ".jsonl", ".ndjson"),
    "CSV": (".csv", ".tsv", ".psv"),
}
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")


def open_parquet(
    path: Paths,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    filesystem: Any = None,
    schema: Types | None = None,
) -> FileSource:
    names = _names(columns)
    found = plan_scan(_find(path, filesystem), filter, names, given_types(schema))
    return _with_columns(ParquetSource(found, found.schema), names)


def open_ipc(
    path: Paths,
    columns: Sequence[str] | None = None,
    filesystem: Any = None,
    schema: Types | None = None,
) -> FileSource:
    names = _names(columns)
    return _with_columns(IpcSource.open(_find(path, filesystem), names, given_types(schema)), names)


def open_json(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Types | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> FileSource:
    from spanmem.io.json import open_json_lines

    listing = _listing(path, filesystem, ctx)
    source = open_json_lines(listing, _names(columns), given_types(schema), ctx)
    return _with_columns(source, columns)


def open_csv(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Types | None = None,
    separator: str | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
    *,
    header: bool | Sequence[str] | None = None,
    skip_lines: int | None = None,
    quote: str | None = '"',
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str = "utf-8",
    keep_empty_rows: bool | None = None,
) -> FileSource:
    from spanmem.io.csv import open_csv_files
    from spanmem.io.csv.options import CsvOptions

    options = CsvOptions(
        separator, header, skip_lines, quote, decimal, date_format, encoding, keep_empty_rows
    )
    listing = _listing(path, filesystem, ctx)
    source = open_csv_files(listing, _names(columns), given_types(schema), options, ctx)
    return _with_columns(source, columns)


def open_any(path: Paths, csv_options: Sequence[str] = ()) -> FileSource:
    """Open files in the format that their first bytes, or else their names, show.

    Each of ``csv_options`` is ``NAME=VALUE``.
    """
    listing, none = _find(path, None), pa.schema([])
    named = {kind: file for file in listing.files if (kind := _kind_by_name(file))}
    if len(named) > 1:
        mixed = " but ".join(f"{file.label} is {kind}" for kind, file in list(named.items())[:2])
        raise ValueError(f"{mixed}; name files of one format, with a pattern such as '*.parquet'")
    kind = _kind(next(iter(named.values()), listing.files[0]))
    if csv_options and kind != "CSV":
        raise ValueError(f"{listing.label} is {kind}, so it takes no options for CSV")
    match kind:
        case "Arrow IPC":
            return IpcSource.open(listing, None, none)
        case "JSON Lines":
            from spanmem.io.json import open_json_lines

            return open_json_lines(listing, None, none, None)
        case "CSV":
            from spanmem.io.csv import open_csv_files
            from spanmem.io.csv.options import CsvOptions

            return open_csv_files(listing, None, none, CsvOptions.parse(csv_options), None)
        case _:
            found = plan_scan(listing)
            return ParquetSource(found, found.schema)


def _kind_by_name(file: InputFile) -> str | None:
    stem, suffix = os.path.splitext(file.name.lower())
    suffix = os.path.splitext(stem)[1] if suffix in _COMPRESSED else suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def _kind(file: InputFile) -> str:
    _, start, _ = TextFile.of(file).head(256)
    if start.startswith(b"PAR1") and b"\0" in start:
        return "Parquet"
    if start.startswith((FILE_MAGIC + b"\0", STREAM_MAGIC)):
        return "Arrow IPC"
    return _kind_by_name(file) or ("JSON Lines" if start.lstrip().startswith(b"{") else "CSV")


def _find(path: Paths, filesystem: Any) -> FileListing:
    """List the files, each with the folders that may be Hive columns.

    One folder is the table's root, and so is the start of one pattern with Hive folders below it.
    Files that are named in any other way may lie in such folders themselves.
    """
    listing = find_files(path, filesystem)
    if isinstance(path, list | tuple):
        is_root = False
    elif glob.has_magic(listing.label):
        is_root = has_hive_folders(listing.files)
    else:
        is_root = bool(listing.roots)
    return listing if is_root else replace(listing, files=with_folders_above(listing.files))


def _listing(path: Paths, filesystem: Any, ctx: Context | None) -> FileListing:
    return check_consistent(ctx, lambda: _find(path, filesystem), FileListing.fingerprint)


def _names(columns: Sequence[str] | None) -> Sequence[str] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str) else list(columns)


def _with_columns(source: FileSource, columns: Sequence[str] | None) -> FileSource:
    return source if columns is None else source.select(columns)
