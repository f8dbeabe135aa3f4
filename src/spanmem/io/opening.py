"""Finds and describes the files of each format. docs/files.md is the manual.

No file stays open. `open_csv` and `open_json` read the text once, to find its types. With a
``ctx`` of several ranks they share that work: all must call them, and all raise the same error.

The parsers of text are imported where they are used, so that other formats do not wait for them.
"""

import codecs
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
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")
_SNIFFED_BYTES = 256


def open_parquet(
    path: Paths,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    filesystem: Any = None,
    schema: Types | None = None,
) -> FileSource:
    """List Parquet files and read their footers. The arguments are those of `read_parquet`."""
    names = _names(columns)
    plan = plan_scan(_find(path, filesystem), filter, names, given_types(schema))
    return _with_columns(ParquetSource(plan, plan.schema), names)


def open_ipc(
    path: Paths,
    columns: Sequence[str] | None = None,
    filesystem: Any = None,
    schema: Types | None = None,
) -> FileSource:
    """List Arrow IPC files and read their schemas. The arguments are those of `read_ipc`."""
    names = _names(columns)
    source = IpcSource.open(_find(path, filesystem), names, given_types(schema))
    return _with_columns(source, names)


def open_json(
    path: Paths,
    columns: Sequence[str] | None = None,
    schema: Types | None = None,
    filesystem: Any = None,
    ctx: Context | None = None,
) -> FileSource:
    """List JSON Lines files and infer their types. The arguments are those of `read_json`."""
    from spanmem.io.json import open_json_lines

    listing = _find_on_all_ranks(path, filesystem, ctx)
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
    """List CSV files and infer their dialect and types. The arguments are those of `read_csv`."""
    from spanmem.io.csv import open_csv_files
    from spanmem.io.csv.options import CsvOptions

    options = CsvOptions(
        separator=separator,
        header=header,
        skip_lines=skip_lines,
        quote=quote,
        decimal=decimal,
        date_format=date_format,
        encoding=encoding,
        keep_empty_rows=keep_empty_rows,
    )
    listing = _find_on_all_ranks(path, filesystem, ctx)
    source = open_csv_files(listing, _names(columns), given_types(schema), options, ctx)
    return _with_columns(source, columns)


def open_any(
    path: Paths, csv_options: Sequence[str] = (), ignores_unused: bool = False
) -> FileSource:
    """Open files in the format that their first bytes, or else their names, show.

    Each of ``csv_options`` is ``NAME=VALUE``. Other formats refuse them, unless ``ignores_unused``.
    """
    listing = _find(path, None)
    format = _format_of(_file_to_sniff(listing))
    if csv_options and format != "CSV" and not ignores_unused:
        raise ValueError(f"{listing.label} is {format}, so it takes no options for CSV")
    no_types = pa.schema([])
    match format:
        case "Arrow IPC":
            return IpcSource.open(listing, None, no_types)
        case "JSON Lines":
            from spanmem.io.json import open_json_lines

            return open_json_lines(listing, None, no_types, None)
        case "CSV":
            from spanmem.io.csv import open_csv_files
            from spanmem.io.csv.options import CsvOptions

            return open_csv_files(listing, None, no_types, CsvOptions.parse(csv_options), None)
        case _:
            plan = plan_scan(listing)
            return ParquetSource(plan, plan.schema)


def _file_to_sniff(listing: FileListing) -> InputFile:
    """Return a file whose suffix names a format, or else the first. Raise if suffixes disagree."""
    by_format: dict[str, InputFile] = {}
    for file in listing.files:
        if format := _format_by_name(file):
            by_format[format] = file
    if len(by_format) > 1:
        examples = [f"{file.label} is {format}" for format, file in by_format.items()]
        mixed = " but ".join(examples[:2])
        raise ValueError(f"{mixed}; name files of one format, with a pattern such as '*.parquet'")
    return next(iter(by_format.values()), listing.files[0])


def _format_by_name(file: InputFile) -> str | None:
    stem, suffix = os.path.splitext(file.name.lower())
    if suffix in _COMPRESSION_SUFFIXES:
        _, suffix = os.path.splitext(stem)
    return next((format for format, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def _format_of(file: InputFile) -> str:
    """Tell a binary format by its magic bytes, and a text by its suffix or its first character."""
    with file.open() as source:
        magic = source.read_at(min(file.size, _SNIFFED_BYTES), 0)
    if magic.startswith(b"PAR1") and b"\0" in magic:  # a CSV's first column may be called PAR1
        return "Parquet"
    if magic.startswith((FILE_MAGIC + b"\0", STREAM_MAGIC)):
        return "Arrow IPC"
    if format := _format_by_name(file):
        return format
    with TextFile.of(file).open() as stream:  # Its encoding is not known yet.
        text = stream.read(_SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8)
    return "JSON Lines" if text.lstrip().startswith(b"{") else "CSV"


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


def _find_on_all_ranks(path: Paths, filesystem: Any, ctx: Context | None) -> FileListing:
    """List the files, and check that all ranks find the same ones."""
    return check_consistent(ctx, lambda: _find(path, filesystem), FileListing.fingerprint)


def _names(columns: Sequence[str] | None) -> Sequence[str] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str) else list(columns)


def _with_columns(source: FileSource, columns: Sequence[str] | None) -> FileSource:
    return source if columns is None else source.select(columns)
