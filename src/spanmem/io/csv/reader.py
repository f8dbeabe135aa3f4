"""Opens CSV files: finds their headers, infers their types, and returns their source."""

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
from spanmem.io.filesystems.paths import InputFile, map_on_threads
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.schema import column_sets
from spanmem.io.text import hive_columns
from spanmem.io.text.conversion import TextConversion, check_convertible
from spanmem.io.text.schema_inference import observe_files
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
    """Read the files once to find their types, and return a source of their rows.

    ``given`` has the types that the user chose. All ranks of ``ctx`` call this.
    """
    for field in given:
        check_convertible(field.name, field.type, "CSV")
    if options.header is False and given:
        options = replace(options, header=given.names)
    texts, headers = _find_headers(listing, options, ctx)
    if not (texts or given):
        raise ValueError(f"{listing.label} is empty, so its columns are unknown; give schema=")

    names = list(dict.fromkeys(name for header in headers for name in header.names)) or given.names
    sets = _distinct_column_sets(texts, headers, options)
    folder_columns = hive_columns.folder_columns([text.file for text in texts], sets, given)
    _check_columns_exist([*given.names, *(columns or ())], names, folder_columns, listing.name)
    column_sets.check_same_case(sets, columns, given.names)
    column_sets.check_some_file_has_all(sets, columns, given.names)

    position = {name: index for index, name in enumerate(names)}
    dialects = [
        _dialect(text, header, options, position)
        for text, header in zip(texts, headers, strict=True)
    ]
    splits, observations = observe_files(texts, dialects, ctx, len(names))
    observations = observations or CsvObservations.empty(len(names))

    if columns is None:
        columns = _without_empty_last_columns(names, headers, observations, given)
    chosen = {name: position[name] for name in columns if name in position}
    inference = CsvTypeInference(observations, options, [header.separator for header in headers])
    conversions, ambiguities = _choose_conversions(inference, chosen, given, listing.name)
    _warn(texts, headers, ambiguities)

    typed = set(given.names)
    fields = [
        given.field(name) if name in typed else pa.field(name, conversion.type)
        for name, conversion in conversions.items()
    ]
    schema = reading.with_columns_of(pa.schema(fields, given.metadata), folder_columns)
    dialects = [replace(dialect, conversions=conversions) for dialect in dialects]
    return TextSource(
        kind="CSV",
        listing=listing,
        texts=texts,
        dialects=dialects,
        splits=splits,
        folder_columns=folder_columns,
        stored_columns=len(names),
        schema=schema,
    )


def _find_headers(
    listing: FileListing, options: CsvOptions, ctx: Context | None
) -> tuple[list[TextFile], list[CsvHeader]]:
    """Return the files that have any rows, and their headers."""

    def read_header(file: InputFile) -> tuple[TextFile, CsvHeader | None]:
        text = TextFile.of(file, options.encoding)
        return text, find_header(text, options)

    texts = []
    headers = []
    for text, header in check_consistent(ctx, lambda: map_on_threads(read_header, listing.files)):
        if header:
            texts.append(text)
            headers.append(header)
    return texts, headers


def _distinct_column_sets(
    texts: list[TextFile], headers: list[CsvHeader], options: CsvOptions
) -> column_sets.ColumnSets:
    """Return each distinct set of column names, with the first file that has it."""
    sets = dict[frozenset[str], str]()
    for text, header in zip(texts, headers, strict=True):
        sets.setdefault(frozenset(header.names) - header.unnamed, text.file.label)
    if options.header is False and len(sets) > 1:
        first, second = list(sets.values())[:2]
        raise ValueError(
            f"{first} and {second} differ in their number of columns, and have no header to match "
            "them by; read them one by one"
        )
    return sets


def _check_columns_exist(
    wanted: list[str], stored: list[str], folder_columns: dict[str, pa.Array], where: str
) -> None:
    """Raise for a ``wanted`` column that neither the files nor their folders have."""
    stored_schema = pa.schema(dict.fromkeys(stored, pa.string()))
    known = reading.with_columns_of(stored_schema, folder_columns)
    for name in wanted:
        find_column(known, name, where)


def _dialect(
    text: TextFile, header: CsvHeader, options: CsvOptions, position: dict[str, int]
) -> CsvDialect:
    """Return one file's dialect. ``position`` numbers the columns of all the files."""
    return CsvDialect(
        label=text.file.label,
        header=header,
        options=options,
        total_columns=len(position),
        positions=np.array([position[name] for name in header.names], np.int64),
    )


def _without_empty_last_columns(
    names: list[str], headers: list[CsvHeader], observations: CsvObservations, given: pa.Schema
) -> list[str]:
    """Leave out the columns that only the separators at the ends of the lines have made."""
    needed = set(given.names).union(*(header.names[: header.min_fields] for header in headers))
    has_values = observations.kinds & (VALUE | NULL_WORD) != 0
    return [
        name for name, filled in zip(names, has_values, strict=True) if filled or name in needed
    ]


def _choose_conversions(
    inference: CsvTypeInference, chosen: dict[str, int], given: pa.Schema, where: str
) -> tuple[dict[str, TextConversion], list[str]]:
    """Return the conversion of each column in ``chosen``, and warnings for those left as text."""
    typed = set(given.names)
    conversions = {}
    ambiguities = []
    for name, column in chosen.items():
        if name in typed:
            conversions[name] = inference.given(column, given.field(name), where)
            continue
        conversions[name], reason = inference.inferred(column)
        if reason:
            ambiguities.append(f"{where}: column {name!r} is read as text, but {reason}")
    return conversions, ambiguities


def _warn(texts: list[TextFile], headers: list[CsvHeader], ambiguities: list[str]) -> None:
    """Warn of the first header that may be wrong, and of the first columns that stay text."""
    messages = []
    for text, header in zip(texts, headers, strict=True):
        if header.warning:
            messages.append(f"{text.file.label}: {header.warning}")
            break
    messages += ambiguities[:_MAX_WARNINGS]
    unlisted = len(ambiguities) - _MAX_WARNINGS
    if unlisted > 0:
        messages.append(f"{unlisted:,} more columns are ambiguous, and are read as text")
    for message in messages:
        warnings.warn(message, stacklevel=3)
