"""Finds from their footers what Parquet files hold, and which row groups a filter needs."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress, count, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import InputFile, map_on_threads
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.hive import has_hive_folders, hive_columns, hive_texts
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.parquet.metadata.footer import (
    FooterKey,
    ParquetFooter,
    decoded_bytes,
    leaf_counts,
    read_footer,
)
from spanmem.io.parquet.metadata.statistics import zone_map_of
from spanmem.io.parquet.reader import int96
from spanmem.io.predicates import expressions
from spanmem.io.predicates.expressions import ExpressionNode
from spanmem.io.predicates.literals import kind_of
from spanmem.io.predicates.predicate import (
    Predicate,
    bind,
    evaluate_hive_conditions,
    folders_that_may_match,
    parse_filter,
)
from spanmem.io.predicates.pruning import Pruner
from spanmem.io.predicates.zone_map import ALL_NULL, PossibleOutcomes, ZoneMap
from spanmem.io.schema.unification import (
    FileColumns,
    SchemaPool,
    UnifiedFiles,
    convert_column,
    unify_files,
)
from spanmem.table import types
from spanmem.table.interop import pandas_index

_NO_COLUMNS = pa.schema([])
_CONSTANT_BYTES = 16
"""The bytes of a row in a column that the file does not store."""
_FEW_COLUMNS = 64
"""The widest file whose columns are all described at once, for any later projection."""
_MAX_WAIT_SECONDS = 0.005
"""How long one thread waits for local footers before more threads read the others."""


class RowGroup(NamedTuple):
    """A row group of one of the files.

    ``nbytes`` is its size encoded but not compressed. ``first_row`` counts within its file.
    """

    file: int
    number: int
    rows: int
    nbytes: int
    first_row: int


@dataclass(frozen=True)
class ParquetScanPlan:
    """The row groups to read, and how their rows become one table.

    ``row_groups`` leaves out those that are empty, or that the predicate rules out.
    ``widths`` has, for each file that is read, about how many bytes a row takes in each column.
    ``footer_keys`` identifies the footer of each such file.
    ``int96_unit`` is the unit in which to read Spark's and Impala's 96-bit timestamps.
    With a ``partitioning``, file p is partition p.
    """

    listing: FileListing
    unified: UnifiedFiles
    row_groups: list[RowGroup]
    widths: dict[int, dict[str, float]]
    footer_keys: dict[int, FooterKey]
    int96_unit: str
    predicate: Predicate | None
    partitioning: Partitioning | None
    trusts_statistics: bool = True
    """Whether a query may skip row groups by the statistics in the footers."""

    @property
    def schema(self) -> pa.Schema:
        """The schema of all columns. Only those that `plan_scan` was asked for may be read."""
        return self.unified.schema

    @property
    def constants(self) -> dict[str, pa.Array]:
        """The value in each file of each column that only Hive folders give."""
        return self.unified.constants

    def stored_columns(self, file: int, names: Sequence[str]) -> list[str]:
        """Return those of the columns ``names`` that must be decoded from a file."""
        return self.unified.stored_columns(file, names)

    def row_bytes(self, file: int, names: Sequence[str]) -> float:
        """Estimate the bytes that a row of a file takes in some columns."""
        widths = self.widths[file]
        return sum(widths.get(name, _CONSTANT_BYTES) for name in names)

    def conform(
        self, record: pa.RecordBatch, file: int, first_row: int, names: Sequence[str]
    ) -> pa.RecordBatch:
        """Turn consecutive rows decoded from a file into the columns ``names`` of the scan."""
        return self.unified.conform(record, file, first_row, names)


@dataclass(frozen=True)
class _FooterSummary:
    """What a scan keeps of a footer.

    ``statistics`` has a zone map for each column of the filter. ``int96`` names the
    columns that are read and hold 96-bit timestamps. With ``damage``, nothing else is known.
    """

    columns: FileColumns
    key: FooterKey | None = None
    row_groups: list[RowGroup] = field(default_factory=list)
    widths: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, ZoneMap] = field(default_factory=dict)
    int96: list[str] = field(default_factory=list)
    damage: DamagedData | None = None


def plan_scan(
    listing: FileListing,
    filter: pc.Expression | None = None,
    columns: Sequence[str] | None = None,
    given: pa.Schema = _NO_COLUMNS,
) -> ParquetScanPlan:
    """Read the footers, and raise unless the ``columns`` and those of the filter can be unified.

    ``given`` has the types that the user chose. Of the Hive folders that the filter rules out, only
    the first and the last file's footers are read, unless the columns do not unify without more.
    """
    tree = None if filter is None else parse_filter(filter)
    tested = [] if tree is None else expressions.columns_of(tree)
    read = None if columns is None else dict.fromkeys([*columns, *tested])
    summarize = partial(_summarize, listing.files, SchemaPool(), read, tested)
    summaries = _summaries(listing, partial(summarize, "ns"), tree, read, given)
    plan = _plan(listing, summaries, tree, read, given)

    # Choosing the unit reads whole columns, so files that the filter rules out have no say.
    files_with_int96 = [file for file in plan.widths if summaries[file].int96]
    unit = int96.choose_unit([(listing.files[i], summaries[i].int96) for i in files_with_int96])
    if unit == plan.int96_unit:
        return plan
    summaries = _summaries(listing, partial(summarize, unit), tree, read, given)
    return replace(_plan(listing, summaries, tree, read, given), int96_unit=unit)


def _summarize_all(
    listing: FileListing, summarize: Callable[[int], _FooterSummary]
) -> list[_FooterSummary]:
    """Use threads only for files that keep us waiting, since they would share the GIL."""
    start = time.perf_counter() - time.thread_time()
    summaries = []
    for index, file in enumerate(listing.files):
        waited = time.perf_counter() - time.thread_time() - start
        if file.place.system or waited > _MAX_WAIT_SECONDS:
            break
        summaries.append(summarize(index))
    return summaries + map_on_threads(summarize, range(len(summaries), len(listing.files)))


def _summaries(
    listing: FileListing,
    summarize: Callable[[int], _FooterSummary],
    tree: ExpressionNode | None,
    read: Collection[str] | None,
    given: pa.Schema,
) -> list[_FooterSummary]:
    """Summarize each file. One that is skipped stands as the first file's columns, with no rows."""
    every = range(len(listing.files))
    if tree is None or not has_hive_folders(listing.files):
        return _summarize_all(listing, summarize)
    known: dict[int, _FooterSummary] = {}

    def add(files: Iterable[int]) -> None:
        missing = [file for file in dict.fromkeys(files) if file not in known]
        known.update(zip(missing, map_on_threads(summarize, missing), strict=True))

    def stored_names() -> set[str]:
        return {name for summary in known.values() for name in summary.columns.schema.names}

    # The first and last files tell which folders' names are Hive columns, and not stored ones.
    add([every[0], every[-1]])
    constants = hive_columns(listing.files, [*stored_names(), *given.names])
    texts = hive_texts(listing.files)
    for name in texts.keys() & (set(given.names) - stored_names()):
        constants[name] = convert_column(texts[name], given.field(name), listing.label)
    add(compress(every, folders_that_may_match(tree, constants, len(every), listing.name)))

    # The skipped files are read after all, if the columns cannot be unified without them.
    asked_for = {*(read or ()), *expressions.columns_of(tree), *given.names}
    is_found = asked_for <= stored_names() | constants.keys()
    needed = stored_names() if read is None else stored_names() & set(read)
    needed -= set(given.names)
    one_has_all = any(needed <= set(summary.columns.schema.names) for summary in known.values())
    if not (stored_names() and is_found and one_has_all):
        add(every)
    skipped = _FooterSummary(replace(known[0].columns, index=None))
    return [known.get(file, skipped) for file in every]


def _plan(
    listing: FileListing,
    summaries: list[_FooterSummary],
    tree: ExpressionNode | None,
    read: Collection[str] | None,
    given: pa.Schema,
) -> ParquetScanPlan:
    """Unify the files' columns, and keep the row groups that the filter does not rule out."""
    damages = [summary.damage for summary in summaries if summary.damage]
    if len(damages) == len(summaries):
        raise damages[0]
    unified = unify_files(listing, [summary.columns for summary in summaries], read, given)
    _refuse_empty_structs(unified.schema, read, listing.name)
    predicate = None
    groups = [group for summary in summaries for group in summary.row_groups]
    if tree is not None:
        predicate, tree = bind(tree, unified.schema, listing.name)
        pruner = Pruner(tree)
        hive_outcomes = evaluate_hive_conditions(tree, unified.constants, len(summaries))
        groups = [
            group
            for file, summary in enumerate(summaries)
            for group in _may_match(pruner, unified, predicate, file, summary, hive_outcomes[file])
        ]
    groups = [group for group in groups if group.rows]
    rows = [sum(group.rows for group in summary.row_groups) for summary in summaries]
    names = unified.schema.names if read is None else read
    widths = {
        file: summaries[file].widths | unified.added_widths(file, names)
        for file in dict.fromkeys(group.file for group in groups)
    }
    partitioning = listing.partitioning(unified.schema, rows)
    return ParquetScanPlan(
        listing=listing,
        unified=unified,
        row_groups=groups,
        widths=widths,
        footer_keys={file: key for file in widths if (key := summaries[file].key)},
        int96_unit="ns",
        predicate=predicate,
        partitioning=partitioning,
    )


def _may_match(
    pruner: Pruner,
    unified: UnifiedFiles,
    predicate: Predicate,
    file: int,
    summary: _FooterSummary,
    hive_outcomes: Mapping[ExpressionNode, PossibleOutcomes],
) -> list[RowGroup]:
    """Return the row groups of a file that the filter does not rule out."""
    if not pruner.may_match({}, hive_outcomes):
        return []
    if summary.damage:
        raise summary.damage
    known: dict[str, ZoneMap] = {}
    for column in predicate.schema:
        if unified.is_absent(file, column.name):
            known[column.name] = ZoneMap.of([ALL_NULL] * len(summary.row_groups))
        elif column.name in summary.statistics:
            stored = types.plain(summary.columns.schema.field(column.name).type)
            if keeps_bounds(stored, column.type):
                known[column.name] = summary.statistics[column.name]
    may_match = np.broadcast_to(pruner.may_match(known, hive_outcomes), len(summary.row_groups))
    return list(compress(summary.row_groups, may_match))


def keeps_bounds(stored: pa.DataType, read: pa.DataType) -> bool:
    """Say whether a column's stored bounds still hold when it is read as another type.

    Text that is parsed has another order, and the decimal 0.1 is not quite the float.
    """
    both = stored, read
    is_rounded = any(map(pa.types.is_decimal, both)) and any(map(pa.types.is_floating, both))
    return kind_of(stored) == kind_of(read) and not is_rounded


def _refuse_empty_structs(schema: pa.Schema, read: Collection[str] | None, where: str) -> None:
    for column in schema:
        if (read is None or column.name in read) and 0 in leaf_counts(column.type):
            raise ValueError(
                f"column {column.name!r} of {where} has a struct with no fields, of which Parquet "
                "stores nothing; leave the column out with columns="
            )


def _summarize(
    files: list[InputFile],
    pool: SchemaPool,
    read: Collection[str] | None,
    tested: Collection[str],
    int96_unit: str,
    file: int,
) -> _FooterSummary:
    """Read the footer of the file with this index. ``tested`` names the filter's columns."""
    label = files[file].label
    try:
        footer = read_footer(files[file], int96_unit)
    except DamagedData as damage:
        if not (tested and files[file].folders):
            raise
        # The filter may rule its folder out, as when that one is still being written.
        return _FooterSummary(FileColumns(label, _NO_COLUMNS), damage=damage)
    index = pandas_index.stated_range(footer.schema)
    if index is not None and len(index.labels) != sum(footer.rows):
        index = None
    names = footer.schema.names
    indices = {
        name: position for position, name in enumerate(names) if read is None or name in read
    }
    if read is None or len(names) <= _FEW_COLUMNS:
        describe = partial(_describe_columns, footer, range(len(names)))
        widths, all_null, int96_columns = footer.derived("all columns", describe)
    else:
        widths, all_null, int96_columns = _describe_columns(footer, indices.values())
    return _FooterSummary(
        columns=FileColumns(label, pool.intern(footer.schema), index, all_null),
        key=footer.key,
        row_groups=_row_groups(footer, file),
        widths=widths,
        statistics={name: zone_map_of(footer, indices[name]) for name in tested if name in indices},
        int96=[name for name in int96_columns if name in indices],
    )


def _describe_columns(
    footer: ParquetFooter, positions: Iterable[int]
) -> tuple[dict[str, float], frozenset[str], list[str]]:
    """Return some columns' widths, those that are all null, and those with 96-bit timestamps."""
    names = footer.schema.names
    leaves = {names[position]: footer.leaves_of[position] for position in positions}
    int96_columns = [
        name
        for name, column_leaves in leaves.items()
        if any(footer.leaves[leaf].physical_type == "INT96" for leaf in column_leaves)
    ]
    return _widths(footer, leaves), _all_null(footer, leaves), int96_columns


def _row_groups(footer: ParquetFooter, file: int) -> list[RowGroup]:
    def sizes() -> list[int]:
        totals = footer.chunks["total_uncompressed_size"].sum(axis=1, dtype=float)
        return list(map(int, totals.tolist()))

    first_rows = accumulate(footer.rows, initial=0)
    fields = zip(repeat(file), count(), footer.rows, footer.derived("sizes", sizes), first_rows)
    return list(map(RowGroup._make, fields))


def _widths(footer: ParquetFooter, leaves: Mapping[str, range]) -> dict[str, float]:
    """Estimate each column's bytes a row from the largest row group."""
    rows = max(footer.rows, default=0)
    if not rows:
        return {}
    largest = footer.rows.index(rows)
    values = footer.chunks["num_values"][largest].tolist()
    sizes = footer.chunks["total_uncompressed_size"][largest].tolist()
    return {
        name: sum(decoded_bytes(footer.leaves[i], values[i], sizes[i]) for i in column_leaves)
        / rows
        for name, column_leaves in leaves.items()
    }


def _all_null(footer: ParquetFooter, leaves: Mapping[str, range]) -> frozenset[str]:
    """Return the columns whose statistics show that they hold no value in any row group."""
    values = footer.chunks["num_values"]
    is_null = ((footer.chunks["null_count"] == values) | (values == 0)).all(axis=0).tolist()
    return frozenset(
        name
        for name, column_leaves in leaves.items()
        if all(is_null[leaf] for leaf in column_leaves)
    )
