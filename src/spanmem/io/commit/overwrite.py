"""Decides what ``overwrite`` may replace: an empty folder, or one of the output's own kind."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath, map_on_threads, reporting_damage
from spanmem.io.listing import attempts
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.manifest import (
    CHECKPOINT_FORMAT,
    NAMES,
    TABLE_FORMAT,
    find_manifest,
    listed_names,
    read_fields,
)
from spanmem.io.listing.table_formats import find_managed_table
from spanmem.io.schema.widening import widest

# Hadoop, Spark, Dask, git and desktops leave these beside data.
_OTHER_TOOLS_MARKERS = re.compile(
    r"_?SUCCESS|_(common_)?metadata|_(started|committed)_\w+|\..+\.crc|.+_\$folder\$"
    r"|\.DS_Store|Thumbs\.db|\.(git)?keep"
)
_PART_NAME_PATTERNS = {
    TABLE_FORMAT: re.compile(r"part-[0-9-]+(\.[0-9a-f]{12})?\.parquet"),
    CHECKPOINT_FORMAT: re.compile(r"part-[0-9-]+(\.[0-9a-f]{12})?\.bin"),
}
_FORMAT_NOUNS = {TABLE_FORMAT: "a table", CHECKPOINT_FORMAT: "a checkpoint"}
_SERIAL_NUMBER = re.compile(r"[0-9a-f-]*[0-9][0-9a-f-]*")
_HEX_NUMBER = re.compile(r"(?<![a-z0-9])([0-9a-f]*[0-9][0-9a-f]*|[a-f]{4}(?=-))(?![a-z0-9])")
_WORD_OR_VERSION = re.compile(r"(?<![a-z0-9])v[0-9]+(?![a-z0-9])|[^\W\d_]{2,}")
# Writers name their parts with these, with numbers and with single letters.
_WORDS_FOR_PARTS = {"part", "data", "chunk", "file", "shard", "batch", "partition", "of", "parquet"}
_WORDS_FOR_PARTS |= {"parq", "pq", "snappy", "gz", "gzip", "zstd", "lz", "brotli"}


def already_exists_error(label: str) -> FileExistsError:
    """Return the error for an output that is there when ``overwrite`` is off."""
    return FileExistsError(
        f"{label} exists already; choose another name, or give --overwrite or overwrite=True"
    )


def is_hive_folder(name: str) -> bool:
    return "=" in name


@dataclass(frozen=True)
class OverwritePolicy:
    """The rules for which existing folder a job may replace.

    ``format`` is that of the manifest which the job will write, and ``inputs`` are the files that
    it reads.
    """

    format: str
    overwrite: bool
    inputs: Sequence[FileListing] = ()

    def check(self, folder: StoragePath, names: Collection[str]) -> None:
        """Raise `FileExistsError` unless everything in a folder may be deleted.

        ``names`` are the paths of its files from ``folder``. Those of subfolders end in a slash.
        """
        if not self.overwrite:
            raise already_exists_error(folder.label)
        top_names = {name.split("/")[0] for name in names}
        table = find_managed_table(folder, [], top_names.__contains__)
        if table:
            _refuse(folder, str(table))
        files = _data_files(folder, names)
        unfinished_tokens = attempts.staging_tokens(names)
        manifest = find_manifest("", files.__contains__)
        if manifest:
            parts = self._check_earlier_output(folder, manifest, files, unfinished_tokens)
        else:
            parts = {name for name in files if attempts.token_of(name) not in unfinished_tokens}
            # Each of its Hive folders may be an output of ours.
            parts = {name for name in parts if os.path.basename(name) not in NAMES}
            self._check_foreign_files(folder, parts)
        self._check_inputs(folder, parts, is_output=manifest is not None)

    def _check_earlier_output(
        self, folder: StoragePath, manifest: str, files: set[str], unfinished_tokens: set[str]
    ) -> set[str]:
        """Return the output's parts. Raise if it is of another kind, or has been added to."""
        try:
            found_format = read_fields(folder / manifest)["format"]
            listed = set(listed_names(folder / manifest))
        except DamagedData:
            # Writing the output again is the cure for a damaged manifest, so go by the names.
            found_format = self.format
            listed = set(filter(_PART_NAME_PATTERNS[self.format].fullmatch, files))
        if found_format != self.format:
            _refuse(
                folder, f"it holds {_FORMAT_NOUNS[found_format]}, not {_FORMAT_NOUNS[self.format]}"
            )
        unlisted = files - listed - set(NAMES)
        added = {name for name in unlisted if attempts.token_of(name) not in unfinished_tokens}
        if any(attempts.token_of(name) in unfinished_tokens for name in listed):
            # Its writer did not finish deleting what it replaced.
            foreign = {name for name in added if not attempts.token_of(name)}
            self._check_foreign_files(folder, foreign)
        elif added:
            _refuse(folder, f"{min(added)} has been added to that output")
        return listed

    def _check_foreign_files(self, folder: StoragePath, files: set[str]) -> None:
        """Raise unless files that no manifest lists are plainly the parts of one Parquet table."""
        if files and self.format == CHECKPOINT_FORMAT:
            _refuse(folder, f"it holds {min(files)}, and is not a checkpoint")
        _check_one_table(folder, sorted(files))
        if not any(_is_whole_input(listing, folder) for listing in self.inputs):
            _check_named_as_one_table(folder, sorted(files))

    def _check_inputs(self, folder: StoragePath, parts: set[str], is_output: bool) -> None:
        """Raise if the job reads files of the folder, unless it reads that folder and all of it.

        An earlier output may also be read by the list of its files.
        """
        for listing in self.inputs:
            paths = [file.place.path_from(folder) for file in listing.files]
            read = {path for path in paths if path is not None}
            if not read:
                continue
            is_named = _is_whole_input(listing, folder)
            is_listed = is_output and None not in paths and not listing.roots
            if not (is_named or is_listed) or not parts <= read:
                _refuse(
                    folder, f"it holds files of the input {listing.label}, but is not that input"
                )


def _is_whole_input(listing: FileListing, folder: StoragePath) -> bool:
    """Return whether the job reads this very folder, by its name."""
    return any(root.path_from(folder) == "." for root in listing.roots)


def _data_files(folder: StoragePath, names: Collection[str]) -> set[str]:
    """Return the files that are no tool's markers. Raise if a subfolder is not a Hive folder."""
    files = set()
    for name in sorted(names):
        *subfolders, last = name.split("/")
        for subfolder in subfolders:
            if not is_hive_folder(subfolder):
                _refuse(folder, f"it holds the folder {subfolder}")
        if last and not attempts.is_marker(last) and not _OTHER_TOOLS_MARKERS.fullmatch(last):
            files.add(name)
    return files


def _check_one_table(folder: StoragePath, names: list[str]) -> None:
    """Raise unless the files are parts of one table.

    They are if they have the same columns, in types that can be united. Files whose names differ
    only in numbers may also lack columns that were added later.
    """

    def schema_of(name: str) -> pa.Schema:
        try:
            with reporting_damage(name, "Parquet"), (folder / name).open() as source:
                return pq.read_schema(source)
        except (DamagedData, UnicodeDecodeError):
            _refuse(folder, f"it holds {name}, which is not Parquet")

    if not names:
        return
    schemas = dict(zip(names, map_on_threads(schema_of, names), strict=True))
    widest_name = max(names, key=lambda name: len(schemas[name]))
    widest_types = {field.name: field.type for field in schemas[widest_name]}
    for name, schema in schemas.items():
        columns = set(schema.names)
        if _name_without_numbers(name) == _name_without_numbers(widest_name):
            fits = columns <= widest_types.keys()
        else:
            fits = columns == widest_types.keys() and all(
                widest([field.type, widest_types[field.name]]) is not None for field in schema
            )
        if not fits:
            _refuse(folder, f"{widest_name} and {name} have different columns")


def _check_named_as_one_table(folder: StoragePath, names: list[str]) -> None:
    """Raise if the files have different names of their own, as ``train`` and ``test`` are."""
    by_title = dict[tuple[str, ...], str]()
    for name in names:
        without_numbers = _HEX_NUMBER.sub(" ", os.path.basename(name).lower())
        words = _WORD_OR_VERSION.findall(without_numbers)
        title = tuple(word for word in words if word not in _WORDS_FOR_PARTS)
        by_title.setdefault(title, name)
    if len(by_title) > 1:
        first, second, *_ = by_title.values()
        _refuse(folder, f"{first} and {second} have the same columns, but may be different tables")


def _name_without_numbers(name: str) -> str:
    """Return a file's name without its serial numbers and UUIDs."""
    return _SERIAL_NUMBER.sub("", os.path.basename(name))


def _refuse(folder: StoragePath, reason: str) -> NoReturn:
    raise FileExistsError(
        f"{folder.label} cannot be overwritten: {reason}. Write to another folder, or delete this "
        "one yourself"
    ) from None
