"""Opens JSON Lines, which have one object a line."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.io.filesystems.paths import InputFile, each
from spanmem.io.json.dialect import ONE_OBJECT_A_LINE, JsonDialect
from spanmem.io.json.inference import JsonObservations
from spanmem.io.json.key_paths import KeySelection
from spanmem.io.json.parser import check_types
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.schema import column_sets
from spanmem.io.text import hive_columns
from spanmem.io.text.schema_inference import survey
from spanmem.io.text.source import TextSource
from spanmem.io.text.text_file import TextFile, TextParseError, check_is_text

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
    """Survey files of JSON Lines. All ranks of ``ctx`` call this."""
    check_types(given)
    heads = check_consistent(ctx, lambda: each(_head, listing.files))
    texts = [head.text for head in heads]
    typed = frozenset(given.names)
    untyped = (
        KeySelection(typed, all_but=True)
        if columns is None
        else KeySelection(frozenset(columns) - typed)
    )
    grammars = [JsonDialect(head.text.file.label, head.start, typed, untyped) for head in heads]
    spans, findings = survey(texts, grammars, ctx, max(head.keys for head in heads))
    if findings:
        _check_one_table(findings, columns, given)

    fields = {field.name: field for field in (findings.fields() if findings else ())}
    constants = hive_columns.folder_columns(
        listing.files, findings.key_sets if findings else {}, given
    )
    fields |= {field.name: field for field in given if field.name not in constants}
    schema = reading.with_columns_of(pa.schema(fields.values(), given.metadata), constants)
    if not schema:
        raise ValueError(f"{listing.label} is empty, so its columns are unknown; give schema=")
    if columns:
        schema = reading.select_columns(schema, columns, listing.name)
    return TextSource("JSON Lines", listing, texts, grammars, spans, constants, len(fields), schema)


def _head(file: InputFile) -> _JsonFileHead:
    text = TextFile.of(file)
    start, data, _ = text.head(_HEAD_BYTES)
    try:
        check_is_text(data)
        if data.lstrip().startswith(b"["):
            words = f"this is a JSON array, but {ONE_OBJECT_A_LINE}; convert it: jq -c '.[]'"
            raise TextParseError(0, words)
    except TextParseError as fault:
        raise fault.in_file(file.label) from None
    first_line = data.lstrip().partition(b"\n")[0]
    return _JsonFileHead(text, start, first_line.count(b'":'))


def _check_one_table(
    findings: JsonObservations, columns: Sequence[str] | None, given: pa.Schema
) -> None:
    """Refuse files that may be different tables.

    Only keys with a value in every line of some file count. The others are plainly optional.
    """
    column_sets.check_same_case(findings.key_sets, columns, given.names)
    read = findings.required if columns is None else findings.required & set(columns)
    column_sets.check_some_file_has_all(findings.key_sets, read, given.names)
