"""Opens CSV as people save it. A value whose meaning is in doubt stays text, with a warning."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.io.csv.dialect import CsvDialect
from spanmem.io.csv.header import CsvHeader, find_header
from spanmem.io.csv.inference import CsvObservations, CsvTypeInference
from spanmem.io.csv.options import CsvOptions
from spanmem.io.filesystems.paths import InputFile, each
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.schema import column_sets as one_table
from spanmem.io.text import hive_columns
from spanmem.io.text.conversion import TextConversion, check_convertible
from spanmem.io.text.schema_inference import survey
from spanmem.io.text.source import TextSource
from spanmem.io.text.text_file import TextFile
from spanmem.io.text.value_kinds import NULL_WORD, VALUE
from spanmem.table.schemas import find_column

_MAX_WARNINGS = 10


def open_csv_files(
    listing: FileListing,
    columns: Sequence[str] | None,
    given: pa.Schema,
    options: CsvOptions,
    ctx: Context | None,
) -> TextSource:
    """Survey CSV files. All ranks of ``ctx`` call this."""
    for field in given:
        check_convertible(field.name, field.type, "CSV")
    if options.header is False and given:
        options = replace(options, header=given.names)
    texts, headers = _find_headers(listing, options, ctx)
    if not (texts or given):
        raise ValueError(f"{listing.label} is empty, so its columns are unknown; give schema=")

    names = list(dict.fromkeys(name for header in headers for name in header.names)) or given.names
    column_sets = _column_sets(texts, headers, options)
    constants = hive_columns.folder_columns([text.file for text in texts], column_sets, given)
    known = reading.with_columns_of(pa.schema(dict.fromkeys(names, pa.string())), constants)
    for name in [*given.names, *(columns or ())]:
        find_column(known, name, listing.name)
    one_table.check_same_case(column_sets, columns, given.names)
    one_table.check_some_file_has_all(column_sets, columns, given.names)

    position = {name: index for index, name in enumerate(names)}
    grammars = []
    for text, header in zip(texts, headers, strict=True):
        positions = np.array([position[name] for name in header.names], np.int64)
        grammars.append(CsvDialect(text.file.label, header, options, len(names), positions))
    spans, findings = survey(texts, grammars, ctx, len(names))
    findings = findings or CsvObservations.none(len(names))

    if columns is None:
        columns = _without_empty_last_columns(names, headers, findings, given)
    chosen = {name: position[name] for name in columns if name in position}
    inference = CsvTypeInference(findings, options, [header.separator for header in headers])
    conversions, doubts = _choose_conversions(inference, chosen, given, listing.name)
    _warn(texts, headers, doubts)

    typed = set(given.names)
    fields = [
        given.field(name) if name in typed else pa.field(name, conversion.type)
        for name, conversion in conversions.items()
    ]
    schema = reading.with_columns_of(pa.schema(fields, given.metadata), constants)
    grammars = [replace(grammar, conversions=conversions) for grammar in grammars]
    return TextSource("CSV", listing, texts, grammars, spans, constants, len(names), schema)


def _find_headers(
    listing: FileListing, options: CsvOptions, ctx: Context | None
) -> tuple[list[TextFile], list[CsvHeader]]:
    """Return the files that have any rows, and their headers."""

    def top(file: InputFile) -> tuple[TextFile, CsvHeader | None]:
        text = TextFile.of(file, options.encoding)
        return text, find_header(text, options)

    tops = check_consistent(ctx, lambda: each(top, listing.files))
    return [text for text, header in tops if header], [header for _, header in tops if header]


def _column_sets(
    texts: list[TextFile], headers: list[CsvHeader], options: CsvOptions
) -> one_table.ColumnSets:
    column_sets = dict[frozenset[str], str]()
    for text, header in zip(texts, headers, strict=True):
        column_sets.setdefault(frozenset(header.names) - header.unnamed, text.file.label)
    if options.header is False and len(column_sets) > 1:
        first, second = list(column_sets.values())[:2]
        raise ValueError(
            f"{first} and {second} differ in their number of columns, and have no header to match "
            "them by; read them one by one"
        )
    return column_sets


def _without_empty_last_columns(
    names: list[str], headers: list[CsvHeader], findings: CsvObservations, given: pa.Schema
) -> list[str]:
    """Leave out the columns that only the separators at the ends of the lines have made."""
    needed = set(given.names).union(*(header.names[: header.min_fields] for header in headers))
    has_values = findings.kinds & (VALUE | NULL_WORD) != 0
    return [
        name for name, filled in zip(names, has_values, strict=True) if filled or name in needed
    ]


def _choose_conversions(
    inference: CsvTypeInference, chosen: dict[str, int], given: pa.Schema, where: str
) -> tuple[dict[str, TextConversion], list[str]]:
    """Return the conversion of each column in ``chosen``, and the doubts about those left text."""
    typed = set(given.names)
    conversions, doubts = {}, []
    for name, column in chosen.items():
        if name in typed:
            conversions[name] = inference.given(column, given.field(name), where)
            continue
        conversions[name], doubt = inference.inferred(column)
        if doubt:
            doubts.append(f"{where}: column {name!r} is read as text, but {doubt}")
    return conversions, doubts


def _warn(texts: list[TextFile], headers: list[CsvHeader], doubts: list[str]) -> None:
    notes = [
        f"{text.file.label}: {header.doubt}"
        for text, header in zip(texts, headers, strict=True)
        if header.doubt
    ][:1]
    notes += doubts[:_MAX_WARNINGS]
    if len(doubts) > _MAX_WARNINGS:
        notes.append(f"{len(doubts) - _MAX_WARNINGS:,} more columns are read as text, in doubt")
    for note in notes:
        warnings.warn(note, stacklevel=3)
