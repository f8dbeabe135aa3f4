"""Computes with coded text without decoding its rows: once for each entry, and then by the codes.

Every function here takes plain columns too. coded_text.py says what coded text is.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.hash import digest_column
from spanmem.table.kernels.sort import locate, sort_order
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import RecordBatch, take_column


def map_values(
    batch: RecordBatch, column: int, function: Callable[[FlatColumn], FlatColumn]
) -> FlatColumn:
    """Apply a function of each row's value to a flat column.

    It may be given entries that no row has, so it must not raise for any value.
    """
    if not batch.is_coded(column):
        return function(batch.column(column))
    runtime, codes = batch.runtime, batch.codes(column)
    entries = batch.dictionary(column).column(0).with_type(batch.layout.types[column])
    if not codes.mask:
        return take_column(runtime, function(entries), codes)
    then_a_null = np.append(np.arange(entries.rows), -1).astype(np.int32)
    values = take_column(runtime, entries, FlatColumn.from_array(runtime, then_a_null, INT32), -1)
    return take_column(runtime, function(values), codes, missing=entries.rows)


def hash_keys(batch: RecordBatch, columns: Sequence[int]) -> list[FlatColumn]:
    """Return columns that hash as these do. Coded text becomes its digests."""
    digests = partial(digest_column, batch.runtime)
    return [
        map_values(batch, column, digests) if batch.is_coded(column) else batch.column(column)
        for column in columns
    ]


def sort_keys(batch: RecordBatch, columns: Sequence[int]) -> list[FlatColumn]:
    """Return each column's `ordered.sort_key`, or its codes, to sort this one batch by."""
    return [
        batch.codes(column) if batch.is_coded(column) else ordered.sort_key(batch, column)
        for column in columns
    ]


def locate_rows(
    batch: RecordBatch,
    columns: Sequence[int],
    bounds: Sequence[FlatColumn],
    signs: Sequence[int],
    *,
    ties: bool,
) -> FlatColumn:
    """`locate` a batch's rows among sorted ``bounds``, which are `ordered.sort_key`s.

    Coded text, and its bounds, are replaced by their ranks among those bounds, which compare alike.
    """
    runtime = batch.runtime
    keys, key_bounds = [], []
    for column, bound in zip(columns, bounds, strict=True):
        if batch.is_coded(column):
            ascending = take_column(runtime, bound, sort_order(runtime, [bound], [1]))
            keys.append(map_values(batch, column, partial(_ranks, runtime, ascending)))
            key_bounds.append(_ranks(runtime, ascending, bound))
        else:
            keys.append(ordered.sort_key(batch, column))
            key_bounds.append(bound)
    return locate(runtime, keys, key_bounds, signs, ties=ties)


def _ranks(runtime: Runtime, ascending: FlatColumn, text: FlatColumn) -> FlatColumn:
    return locate(runtime, [text], [ascending], [1], ties=True).with_mask(text.mask)


class JoinKeys:
    """JoinKeys turns the keys of a join's two sides into columns that a hash table can match.

    Where the build side is coded, its key is its codes, and the probe side's text is looked up
    among the entries.
    """

    def __init__(self, build: RecordBatch, columns: Sequence[int]) -> None:
        runtime = build.runtime
        self.build_keys: list[FlatColumn] = []
        """The keys to make the `JoinHashTable` of."""
        self._entry_tables: list[JoinHashTable | None] = []
        for column in columns:
            if build.is_coded(column):
                key = compute.cast(runtime, build.codes(column), INT32)
                assert key is not None
                entries = build.dictionary(column).columns([0])
                table = JoinHashTable(runtime, entries, nulls_equal=False, for_pairs=False)
            else:
                key, table = build.column(column), None
            self.build_keys.append(key)
            self._entry_tables.append(table)

    def find(self, table: JoinHashTable, probe: RecordBatch, columns: Sequence[int]) -> FlatColumn:
        """Return what `JoinHashTable.find` gives for the keys of a probe batch."""
        if self._entry_tables == [None]:
            return map_values(probe, columns[0], lambda key: table.find([key]))
        keys = [
            map_values(probe, column, partial(_codes_in, entries))
            if entries
            else probe.column(column)
            for column, entries in zip(columns, self._entry_tables, strict=True)
        ]
        return table.find(keys)


def _codes_in(entries: JoinHashTable, text: FlatColumn) -> FlatColumn:
    """Return the code of each row's text, or -1 if it is no entry. A null stays null."""
    return entries.find([text]).with_mask(text.mask)
