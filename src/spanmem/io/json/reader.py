"""Opens files of JSON Lines: infers their types, and returns their source."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.io.filesystems.paths import InputFile, map_on_threads
from spanmem.io.json.dialect import ONE_OBJECT_A_LINE, JsonDialect
from spanmem.io.json.inference import JsonObservations
from spanmem.io.json.key_paths import KeySelection
from spanmem.io.json.parser import check_types
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.schema import column_sets
from spanmem.io.text import hive_columns
from spanmem.io.text.dialect import TextParseError
from spanmem.io.text.schema_inference import observe_files
from spanmem.io.text.source import TextSource
from spanmem.io.text.text_file import TextFile

_HEAD_BYTES = 64 << 10


@dataclass(frozen=True)
class _JsonFileHead:
    """A file whose text begins at byte ``start``, and whose first line has about so many keys."""

    text: TextFile
    start: int
    keys: int


def open_json_lines(
    listing: FileListing, columns: Sequence[str] | None, given: pa.Schema, ctx: Context | None
) -> TextSource:
    """Read the files once to find their types, and return a source of their rows.

    ``given`` has the types that the user chose. All ranks of ``ctx`` call this.
    """
    check_types(given)
    heads = check_consistent(ctx, lambda: map_on_threads(_read_head, listing.files))
    texts = [head.text for head in heads]
    typed = frozenset(given.names)
    if columns is None:
        untyped = KeySelection(typed, all_but=True)
    else:
        untyped = KeySelection(frozenset(columns) - typed)
    dialects = [JsonDialect(head.text.file.label, head.start, typed, untyped) for head in heads]
    splits, observations = observe_files(texts, dialects, ctx, max(head.keys for head in heads))

    fields = {}
    key_sets = {}
    if observations:
        _check_one_table(observations, columns, given)
        fields = {field.name: field for field in observations.fields()}
        key_sets = observations.key_sets
    folder_columns = hive_columns.folder_columns(listing.files, key_sets, given)
    fields |= {field.name: field for field in given if field.name not in folder_columns}
    schema = reading.with_columns_of(pa.schema(fields.values(), given.metadata), folder_columns)
    if not schema:
        raise ValueError(f"{listing.label} is empty, so its columns are unknown; give schema=")
    if columns:
        schema = reading.select_columns(schema, columns, listing.name)
    return TextSource(
        kind="JSON Lines",
        listing=listing,
        texts=texts,
        dialects=dialects,
        splits=splits,
        folder_columns=folder_columns,
        stored_columns=len(fields),
        schema=schema,
    )


def _read_head(file: InputFile) -> _JsonFileHead:
    """Look at the start of a file. Raises if it is one JSON array, as many .json files are."""
    text = TextFile.of(file)
    bom_bytes, data, _ = text.head(_HEAD_BYTES)
    data = data.lstrip()
    if data.startswith(b"["):
        message = f"this is a JSON array, but {ONE_OBJECT_A_LINE}; convert it: jq -c '.[]'"
        raise TextParseError(0, message).in_file(file.label)
    first_line = data.partition(b"\n")[0]
    return _JsonFileHead(text, start=bom_bytes, keys=first_line.count(b'":'))


def _check_one_table(
    observations: JsonObservations, columns: Sequence[str] | None, given: pa.Schema
) -> None:
    """Refuse files that may be different tables.

    Only keys with a value in every line of some file count. The others are plainly optional.
    """
    column_sets.check_same_case(observations.key_sets, columns, given.names)
    read = observations.required if columns is None else observations.required & set(columns)
    column_sets.check_some_file_has_all(observations.key_sets, read, given.names)
