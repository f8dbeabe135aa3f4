"""Keeps a text column coded, where all its pages in a batch hold codes into small dictionaries.

Each column chunk has a dictionary of its own. Their entries come to the host, where they are made
one dictionary for the batch. The kernels then look a chunk's codes up in a table of the new ones.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device import arrays
from spanmem.io.parquet.decoder.chunks import Flags
from spanmem.io.parquet.decoder.costs import DecodingLimits
from spanmem.io.parquet.decoder.kernels import KERNELS, structs
from spanmem.io.parquet.decoder.leaves import (
    CODE_BYTES,
    LeafTable,
    PagedColumn,
    as_codes,
    leaf_table_of,
)
from spanmem.io.parquet.decoder.measuring import BatchPages
from spanmem.io.parquet.decoder.page_ranges import PageRanges
from spanmem.io.parquet.scratch import starts_of, zeroed_table
from spanmem.runtime.work import Work
from spanmem.table import coded_text
from spanmem.table.functions import ordered
from spanmem.table.interop.importing import import_table
from spanmem.table.layout import Ints, as_large
from spanmem.table.record_batch import RecordBatch

MIN_CODED_ROWS = 1 << 14
"""The fewest rows in a batch that repay the work on the host."""
_MAX_ENTRIES = 4096
_MIN_ROWS_AN_ENTRY = 16
_MAX_DICTIONARY_BYTES = 128 << 10
_BOUNDS_BYTES = 16  # an entry's start and end


@dataclass(frozen=True)
class CodedColumn:
    """The one dictionary of a column in a batch. ``new_codes`` has a code for each old entry."""

    entries: pa.LargeBinaryArray
    code_type: pa.DataType
    new_codes: arrays.Array


def _leaves_with_codes(ranges: PageRanges, max_bytes: int) -> Flags:
    """Say which leaves have no page of plain values, and no dictionary beyond ``max_bytes``."""
    is_obstacle = ranges.have(structs.HOLDS_VALUES) | (ranges.dictionary_bytes > max_bytes)
    return np.logical_not(ranges.by_leaf(is_obstacle))


def _host_bytes(ranges: PageRanges) -> Ints:
    """Return the host memory that each leaf's dictionaries take while they are recoded."""
    entry_bytes = (_BOUNDS_BYTES + CODE_BYTES) * ranges.dictionary_entries
    return ranges.by_leaf(ranges.dictionary_bytes + entry_bytes)


def unusable_categories(ranges: PageRanges, limits: DecodingLimits) -> Flags:
    """Say which leaves are of an Arrow dictionary type, but cannot keep their chunk's codes."""
    leaves = ranges.chunks.leaves
    has_categories: Flags = leaves.max_category_codes > 0
    if not has_categories.any() or len(ranges.chunks.groups) > 1:
        return has_categories
    is_usable = _leaves_with_codes(ranges, min(limits.batch_bytes, limits.host_bytes) // 4)
    is_usable &= _host_bytes(ranges) <= limits.host_bytes // 2
    is_usable &= ranges.by_leaf(ranges.dictionary_entries) - 1 <= leaves.max_category_codes
    return has_categories & ~is_usable


def leaves_to_recode(ranges: PageRanges, rows: int, limits: DecodingLimits) -> Flags:
    """Say which leaves may stay coded, as far as their pages' headers tell."""
    leaves = ranges.chunks.leaves
    is_chosen: Flags = leaves.is_flat_text & (rows >= MIN_CODED_ROWS)
    if is_chosen.any():
        is_chosen &= ranges.by_leaf(ranges.dictionary_entries) * _MIN_ROWS_AN_ENTRY <= rows
        is_chosen &= _leaves_with_codes(ranges, _MAX_DICTIONARY_BYTES)
        is_chosen &= (_host_bytes(ranges) * is_chosen).cumsum() <= limits.host_bytes // 4
    return is_chosen | (leaves.max_category_codes > 0)


class DictionaryRecoder:
    """Gives each column of a batch that can stay coded one dictionary for all its chunks.

    Making one queues the copy of their entries to the host. Call `recode` once that has run.
    """

    def __init__(self, work: Work, pages: BatchPages, is_tried: Flags) -> None:
        self._work = work
        ranges = pages.ranges
        self._leaves = ranges.chunks.leaves
        self._tried_leaves: list[int] = np.flatnonzero(is_tried).tolist()
        self._entry_counts: list[int] = ranges.by_leaf(ranges.dictionary_entries)[is_tried].tolist()

        numbers = np.flatnonzero((ranges.dictionary_entries > 0) & is_tried[ranges.leaf])
        self._leaf_of = ranges.leaf[numbers]
        self._first_entries = starts_of(ranges.dictionary_entries[numbers])
        text_bytes = ranges.dictionary_bytes[numbers]
        text_offsets = starts_of(text_bytes)
        self._bounds = work.host_array(2 * sum(self._entry_counts), np.int64)
        self._text = work.host_array(int(text_bytes.sum()), np.uint8)
        self._table = table = zeroed_table(work, len(numbers), structs.CODED_DICTIONARY)
        table["page"] = pages.addresses_of(pages.first_pages[numbers])
        table["text"] = arrays.address_of(self._text) + text_offsets
        table["text_offset"] = text_offsets
        table["bounds"] = arrays.address_of(self._bounds) + self._first_entries * _BOUNDS_BYTES
        KERNELS.run(work, "copy_entries", len(table), arrays.address_of(table), tile=1)

    def recode(self) -> dict[int, CodedColumn]:
        """Return the columns that stay coded, by leaf, and queue the change of their codes."""
        entries = self._entries()
        new_codes = self._work.host_array(len(entries), np.int32)
        is_coded = np.zeros(len(self._leaves), np.bool_)
        coded, first = {}, 0
        for leaf, count in zip(self._tried_leaves, self._entry_counts, strict=True):
            column = self._leaves.columns[self._leaves.column_of[leaf]]
            if found := _one_dictionary(column, entries[first : first + count]):
                coded[leaf], is_coded[leaf] = found, True
                new_codes[first : first + count] = found.new_codes
            first += count

        table = self._table
        addresses = arrays.address_of(new_codes) + CODE_BYTES * self._first_entries
        table["new_codes"] = addresses * is_coded[self._leaf_of]
        KERNELS.run(self._work, "recode_entries", len(table), arrays.address_of(table), tile=1)
        return coded

    def _entries(self) -> pa.LargeBinaryArray:
        """Return a copy of the entries that were fetched, end to end."""
        count = sum(self._entry_counts)
        if not count:
            return pa.nulls(0, pa.large_binary())
        # Every second item of this array is an entry, and the others are the gaps between them.
        buffers = [None, pa.py_buffer(self._bounds), pa.py_buffer(self._text)]
        items = pa.Array.from_buffers(pa.large_binary(), 2 * count - 1, buffers)
        numbers = pa.py_buffer(np.arange(0, 2 * count, 2))  # `pyarrow.array` would import pandas.
        return items.take(pa.Array.from_buffers(pa.int64(), count, [None, numbers]))


def _one_dictionary(column: PagedColumn, entries: pa.LargeBinaryArray) -> CodedColumn | None:
    """Make one sorted dictionary of a column's, or return None if that is not small.

    Categories come from one chunk, and keep their order.
    """
    if column.categories:
        return CodedColumn(entries, column.categories.index_type, np.arange(len(entries)))
    distinct = entries.unique()
    if len(distinct) > _MAX_ENTRIES or not coded_text.can_be_budgeted(distinct):
        return None
    distinct = distinct.take(pc.sort_indices(distinct))
    found = pc.index_in(entries, value_set=distinct)
    new_codes = np.frombuffer(found.buffers()[1] or b"", np.int32, len(found))
    return CodedColumn(distinct, coded_text.code_type(len(distinct)), new_codes)


def with_codes(leaves: LeafTable, coded: dict[int, CodedColumn]) -> LeafTable:
    """Return the leaves with each coded column as the integers that the kernels write for it."""
    if not coded:
        return leaves
    columns = list(leaves.columns)
    for leaf, own in coded.items():
        position = leaves.column_of[leaf]
        columns[position] = as_codes(columns[position], own.code_type)
    return leaf_table_of(tuple(columns))


def attach_dictionaries(
    batch: RecordBatch, leaves: LeafTable, coded: dict[int, CodedColumn]
) -> RecordBatch:
    """Turn the columns of codes in a decoded batch into the text or categories they stand for."""
    if not coded:
        return batch
    columns = {}
    for leaf, own in coded.items():
        position = int(leaves.column_of[leaf])
        columns[position] = _coded_column(batch, position, leaves.columns[position], own)
    return batch.with_columns(columns)


def _coded_column(
    batch: RecordBatch, position: int, column: PagedColumn, coded: CodedColumn
) -> RecordBatch:
    runtime, codes = batch.runtime, batch.column(position)
    (text_type,) = column.layout.types
    if not column.categories:
        return coded_text.from_codes(runtime, text_type, codes, coded.entries)

    # Importing a dictionary array gives its entries the digest by which batches share them.
    no_codes = pa.nulls(1, coded.code_type)
    entries = coded.entries.view(as_large(text_type))
    carrier = pa.DictionaryArray.from_arrays(no_codes, entries, ordered=True)
    (imported,) = import_table(runtime, pa.record_batch([carrier], ["entries"])).batches
    return ordered.from_codes(runtime, column.categories, codes, imported.dictionaries[0])
