"""Turns the options of Polars' scans of CSV and JSON Lines into a source."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from spanmem.errors import Unsupported
from spanmem.io.filesystems.paths import map_on_threads
from spanmem.polars._sources.files import PLACEHOLDER, FileSet, check_options
from spanmem.polars._sources.text.blocks import RecordSyntax, TextInput
from spanmem.polars._sources.text.source import ParsedTextSource, TextPart

_FIRST_HEAD_BYTES = 4 << 10
_MAX_HEAD_BYTES = 16 << 20
_SHOWN_BY_THE_PLAN = (
    "schema",
    "schema_overwrite",
    "dtype_overwrite",
    "infer_schema_length",
    "infer_schema_files",
)
"""The options whose effect is the dtypes that the plan has."""
_TUNING = ("rechunk", "n_threads", "low_memory", "chunk_size")
_SKIPS = ("skip_rows", "skip_rows_after_header")
_CSV_OPTIONS = (
    *_SKIPS,
    "skip_lines",
    "has_header",
    "column_names_overwrite",
    "parse_options",
    "raise_if_empty",
    "ignore_errors",
)
_PARSE_OPTIONS = (
    "separator",
    "quote_char",
    "eol_char",
    "encoding",
    "null_values",
    "missing_is_null",
    "truncate_ragged_lines",
    "comment_prefix",
    "try_parse_dates",
    "decimal_comma",
)
_ENCODINGS = {"Utf8": "utf8", "LossyUtf8": "utf8-lossy"}


@dataclass(frozen=True)
class _JsonLines:
    ignores_errors: bool
    name = "JSON Lines"
    syntax = RecordSyntax()

    def scan(
        self, file: int, block: bytes, is_head: bool, stored: Mapping[str, Any]
    ) -> pl.LazyFrame:
        schema = stored or {PLACEHOLDER: pl.Null}
        return pl.scan_ndjson(block, schema=schema, ignore_errors=self.ignores_errors)


def json_lines_source(
    files: FileSet, options: Mapping[str, Any], limit: int | None
) -> ParsedTextSource:
    check_options("JSON Lines", options, (*_SHOWN_BY_THE_PLAN, *_TUNING, "ignore_errors"))
    parts = [TextPart(text) for text in map_on_threads(TextInput.of, files.listing.files)]
    return ParsedTextSource.of(files, _JsonLines(options["ignore_errors"]), parts, limit)


@dataclass(frozen=True)
class _Csv:
    """``arguments`` of ``scan_csv`` hold for all blocks, and ``head_arguments`` for the heads.

    ``names`` has the columns of each file, in its order.
    """

    syntax: RecordSyntax
    arguments: dict[str, Any]
    head_arguments: dict[str, Any]
    names: list[list[str]]
    name = "CSV"

    def scan(
        self, file: int, block: bytes, is_head: bool, stored: Mapping[str, Any]
    ) -> pl.LazyFrame:
        names = self.names[file]
        schema = {name: stored.get(name, pl.String) for name in names}
        arguments: dict[str, Any] = self.arguments | {"schema": schema, "new_columns": names}
        if is_head:
            return pl.scan_csv(block, **self.head_arguments | arguments)
        # After a header, Polars treats the first record as it does any other.
        return pl.scan_csv(self._header(len(names)) + block, **arguments)

    def _header(self, columns: int) -> bytes:
        """Make up a header, of a letter that has no other meaning."""
        separator: bytes = self.arguments["separator"].encode()
        marks = separator + self.syntax.line_end + self.syntax.quote + self.syntax.comment[:1]
        letter = next(each for each in (b"a", b"b", b"c", b"d", b"e") if each not in marks)
        return separator.join([letter] * columns) + self.syntax.line_end


def csv_source(files: FileSet, options: Mapping[str, Any], limit: int | None) -> ParsedTextSource:
    """Find each file's header. Raises `Unsupported` unless they all have the expected columns."""
    check_options("CSV", options, (*_SHOWN_BY_THE_PLAN, *_TUNING, *_CSV_OPTIONS))
    arguments = _parsing_arguments(options["parse_options"])
    arguments |= {"ignore_errors": options["ignore_errors"], "raise_if_empty": False}
    marks = [arguments[name] or "" for name in ("eol_char", "quote_char", "comment_prefix")]
    syntax = RecordSyntax(*(mark.encode() for mark in marks))

    given_names = list(options["schema"]["fields"]) if options["schema"] else None
    new_names = options["column_names_overwrite"] or (
        None if options["has_header"] else given_names
    )
    head_arguments = {name: options[name] for name in ("has_header", *_SKIPS)}
    head_arguments["new_columns"] = new_names
    find_head = partial(_find_head, syntax, arguments | head_arguments, options["skip_lines"])
    texts = map_on_threads(TextInput.of, files.listing.files)
    parts, names = map(list, zip(*map_on_threads(find_head, texts), strict=True))

    for text, own in zip(texts, names, strict=True):
        if given_names:
            has_extra = not (files.ignores_extra or set(own) <= set(given_names))
            is_expected = not has_extra and set(given_names) <= set(own)
        else:
            is_expected = own == names[0]
        if not (is_expected and set(files.stored) <= set(own)):
            raise Unsupported(f"the scan of {text.file.label}, whose columns are {', '.join(own)}")
    return ParsedTextSource.of(files, _Csv(syntax, arguments, head_arguments, names), parts, limit)


def _parsing_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``scan_csv`` that gave these parse options."""
    check_options("CSV", options, _PARSE_OPTIONS)
    characters = {name: options[name] for name in ("separator", "quote_char", "eol_char")}
    (comment,) = (options["comment_prefix"] or {"": None}).values()
    ((kind, null_values),) = (options["null_values"] or {"": None}).items()
    return {
        **{name: None if code is None else chr(code) for name, code in characters.items()},
        "comment_prefix": chr(comment) if isinstance(comment, int) else comment,
        "null_values": dict(null_values or ()) if kind == "Named" else null_values,
        "encoding": _ENCODINGS[options["encoding"]],
        "empty_string_is_null": options["missing_is_null"],
        "truncate_ragged_lines": options["truncate_ragged_lines"],
        "decimal_comma": options["decimal_comma"],
    }


def _find_head(
    syntax: RecordSyntax, arguments: Mapping[str, Any], skipped_lines: int, text: TextInput
) -> tuple[TextPart, list[str]]:
    """Find whole records that reach past a file's header, and the names of its columns."""
    nbytes = _FIRST_HEAD_BYTES
    while nbytes <= _MAX_HEAD_BYTES:
        data = text.read(0, nbytes)
        is_whole = len(data) < nbytes
        *skipped, head = data.split(syntax.line_end, skipped_lines)
        if len(skipped) < skipped_lines:
            head = b""
        start = len(data) - len(head)
        if not is_whole:
            records = head.removeprefix(codecs.BOM_UTF8)
            head = head[: len(head) - len(records) + syntax.whole_records(records, len(records))]
        try:
            lenient: dict[str, Any] = {
                **arguments,
                "infer_schema": False,
                "truncate_ragged_lines": True,
            }
            rows = pl.scan_csv(head, **lenient)
            names = rows.collect_schema().names()
            if is_whole or rows.select(pl.len()).collect(engine="streaming").item():
                return TextPart(text, range(start, start + len(head))), names
        except pl.exceptions.PolarsError as error:
            if is_whole:
                raise Unsupported(f"the scan of {text.file.label} ({error})") from None
        nbytes *= 8
    raise Unsupported(f"the scan of {text.file.label}, whose first row is not near its start")
