"""Keeps a text column coded, where all its pages in a batch hold codes into small dictionaries.

Each column chunk has a dictionary of its own. Their entries come to the host, where they are made
one dictionary for the batch. The kernels then look a chunk's codes up in a table of the new ones.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.compression.decompression import copy_pages
from spanmem.io.parquet.decoder.chunks import Flags
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.io.parquet.decoder.leaves import (
    CODE_BYTES,
    LeafTable,
    PagedColumn,
    as_codes,
    leaf_table_of,
)
from spanmem.io.parquet.decoder.measuring import DecodingLimits, MeasuredPages
from spanmem.io.parquet.decoder.page_index import PageIndex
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


@dataclass(frozen=True)
class CodedColumn:
    """The one dictionary of a column in a batch. ``new_codes`` has a code for each old entry."""

    entries: pa.LargeBinaryArray
    code_type: pa.DataType
    new_codes: arrays.Array


def _leaves_with_codes(index: PageIndex, max_bytes: int) -> Flags:
    """Say which leaves have no page of plain values, and no dictionary beyond ``max_bytes``."""
    is_obstacle = np.where(index.is_dictionary, index.plain_bytes > max_bytes, ~index.holds_codes)
    return np.logical_not(index.by_leaf(is_obstacle))


def _entry_counts(index: PageIndex) -> Ints:
    """Return, for each leaf, the entries of all its dictionaries."""
    return index.by_leaf(index.values - index.data_values)


def unusable_categories(index: PageIndex, limits: DecodingLimits) -> Flags:
    """Say which leaves are of an Arrow dictionary type, but cannot keep their chunk's codes."""
    leaves = index.chunks.leaves
    has_categories: Flags = leaves.max_category_codes > 0
    if not has_categories.any() or len(index.chunks.groups) > 1:
        return has_categories
    is_usable = _leaves_with_codes(index, min(limits.batch_bytes, limits.host_bytes) // 4)
    is_usable &= _entry_counts(index) - 1 <= leaves.max_category_codes
    return has_categories & ~is_usable


def choose_coded_columns(
    work: Work, pages: MeasuredPages, rows: int, limits: DecodingLimits
) -> dict[int, CodedColumn]:
    """Return the columns that stay coded, by leaf. This waits for their entries."""
    index = pages.index
    leaves = index.chunks.leaves
    entry_counts = _entry_counts(index)
    repays = (rows >= MIN_CODED_ROWS) & (entry_counts * _MIN_ROWS_AN_ENTRY <= rows)
    is_chosen = leaves.is_flat_text & repays & _leaves_with_codes(index, _MAX_DICTIONARY_BYTES)
    dictionary_bytes = index.by_leaf(index.plain_bytes * index.is_dictionary)
    is_chosen &= (dictionary_bytes * is_chosen).cumsum() <= limits.host_bytes // 8
    is_chosen |= leaves.max_category_codes > 0
    chosen = np.flatnonzero(is_chosen)
    if not len(chosen):
        return {}

    numbers = np.flatnonzero(index.is_dictionary & is_chosen[index.leaf])
    entries = _fetch_entries(work, pages.table.take(numbers))
    coded = {}
    for leaf, count in zip(chosen.tolist(), entry_counts[chosen].tolist(), strict=True):
        own, entries = entries[:count], entries[count:]
        categories = leaves.columns[leaves.column_of[leaf]].categories
        if categories:
            coded[leaf] = CodedColumn(own, categories.index_type, np.arange(count))
        elif unified := _unify(own):
            coded[leaf] = unified
    return coded


def _fetch_entries(work: Work, dictionary_pages: Records) -> pa.LargeBinaryArray:
    """Return the entries of some dictionary pages, end to end, on the host."""
    counts, data_bytes = dictionary_pages["values"], dictionary_pages["data_bytes"]
    total = int(counts.sum())
    if not total:
        return pa.nulls(0, pa.large_binary())
    sizes = np.concatenate([counts * structs.VIEW_BYTES, data_bytes])
    fetched = work.host_array(int(sizes.sum()), np.uint8)
    sources = np.concatenate([dictionary_pages["views"], dictionary_pages["data"]])
    offsets = sizes.cumsum() - sizes
    copy_pages(work, sources, arrays.address_of(fetched) + offsets, sizes)
    work.synchronize()

    # Every second item of this array is an entry, and the others are the gaps between them.
    starts, lengths = fetched[: total * structs.VIEW_BYTES].view(np.uint32).reshape(-1, 2).T
    starts = starts + offsets[len(counts) :].repeat(counts)
    bounds = np.stack([starts, starts + lengths], axis=1)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(fetched)]
    items = pa.Array.from_buffers(pa.large_binary(), 2 * total - 1, buffers)
    return items.take(_as_arrow(np.arange(0, 2 * total, 2)))


def _as_arrow(numbers: Ints) -> pa.Array:
    """View integers as pyarrow's. `pyarrow.array` would import pandas."""
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])


def _unify(entries: pa.LargeBinaryArray) -> CodedColumn | None:
    """Make one sorted dictionary of several, or return None if that is not small."""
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


def point_to_dictionaries(work: Work, pages: MeasuredPages, coded: dict[int, CodedColumn]) -> None:
    """Tell each page where its chunk's dictionary lies, or for a coded column its new codes."""
    table, index = pages.table, pages.index
    numbers = np.flatnonzero(index.is_dictionary)
    sizes, addresses, views = (table[name][numbers] for name in ("values", "data", "views"))
    if coded:
        is_coded_leaf = np.zeros(len(pages.leaf_table), np.bool_)
        is_coded_leaf[list(coded)] = True
        is_coded = is_coded_leaf[index.leaf[numbers]]
        counts = sizes[is_coded]
        first_code = _upload(work, np.concatenate([own.new_codes for own in coded.values()]))
        addresses[is_coded] = first_code + CODE_BYTES * (counts.cumsum() - counts)
        views[is_coded] = 0
    by_chunk = np.zeros((3, len(index.chunks)), np.int64)
    by_chunk[:, index.chunk[numbers]] = sizes, addresses, views
    by_page = by_chunk.take(index.chunk, axis=1)
    table["dictionary_size"], table["dictionary"], table["dictionary_views"] = by_page


def _upload(work: Work, codes: arrays.Array) -> int:
    """Return the address of a copy of some codes in the compute tier, with slack after it."""
    staged = work.host_array(len(codes) + 8, np.int32)
    staged[: len(codes)] = codes
    source, target = arrays.address_of(staged), work.allocate(staged.nbytes).address
    copy_pages(work, *np.array([[source], [target], [staged.nbytes]]))
    return target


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
