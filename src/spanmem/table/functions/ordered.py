"""Ordered dictionaries on the rank's device, which sort and compare by their categories' order.

Batches that share one dictionary, with no repeated or null entry, are in the order of their codes.
So operators first call `unified`, and then give the codes to the kernels for integers.
Dictionaries are small, and are compared on the host.
"""

import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, FlatColumn
from spanmem.table.functions.columns import from_arrow_array
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.kernels import compute
from spanmem.table.layout import Ints, PhysicalLayout, physical_layout_of
from spanmem.table.ops.borrowed_buffers import copy_if_borrowed
from spanmem.table.ops.category_order import ORDER_REMEDY, NoCommonOrder, check_codes, common_order
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch, take_column

_NO_ORDER = b"no order "
"""Begins the digest of a dictionary whose entries came from columns with no common order."""
_host_copies = weakref.WeakKeyDictionary[RecordBatch, pa.Array]()


def ordered_columns(layout: PhysicalLayout) -> list[int]:
    """List the positions of the columns that are ordered dictionaries."""
    if not layout.dictionaries:
        return []
    return [column for column, type in enumerate(layout.types) if types.has_category_order(type)]


def concatenate_ordered(batches: Sequence[RecordBatch]) -> RecordBatch:
    """Concatenate batches, keeping the order of their ordered dictionaries."""
    return concatenate(unified([batch for batch in batches if batch.rows] or batches[:1]))


def unified(
    batches: Sequence[RecordBatch],
    keys: Collection[int] = (),
    elsewhere: Mapping[int, Sequence[pa.Array]] | None = None,
) -> list[RecordBatch]:
    """Give all batches one dictionary for each ordered column. Raises `NoCommonOrder`.

    Afterwards `sort_key` holds for the ``keys``. ``elsewhere`` has, by the column's position,
    other dictionaries whose categories belong to it too.
    """
    batches = list(batches)
    if not batches:
        return batches
    for column in ordered_columns(batches[0].layout):
        others = (elsewhere or {}).get(column, ())
        differ = len({batch.dictionary(column) for batch in batches}) > 1
        if differ or others or column in keys:
            batches = _unified_column(batches, column, others)
    return batches


def sort_key(batch: RecordBatch, column: int) -> FlatColumn:
    """Give what a column of a `unified` batch sorts by: its codes if it is ordered, else itself."""
    if types.has_category_order(batch.layout.types[column]):
        return batch.codes(column)
    return batch.column(column)


def sort_key_type(type: pa.DataType) -> pa.DataType:
    """Give the type of a column's `sort_key`."""
    return type.index_type if types.has_category_order(type) else types.plain(type)


def dictionaries_of(batches: Sequence[RecordBatch], column: int) -> dict[RecordBatch, pa.Array]:
    """Fetch the distinct dictionaries of an ordered column to the host."""
    found = {}
    for batch in batches:
        dictionary = batch.dictionary(column)
        if dictionary.digest.startswith(_NO_ORDER):
            raise NoCommonOrder(
                f"this column mixes ordered dictionaries that have no common order; {ORDER_REMEDY}"
            )
        if dictionary not in _host_copies:
            schema = pa.schema({"entries": batch.layout.types[column].value_type})
            parts = [part[0] for part in arrow_batches([dictionary], schema)]
            _host_copies[dictionary] = pa.concat_arrays(parts)
        found[dictionary] = _host_copies[dictionary]
    return found


def positions(column: RecordBatch, lookup: Ints, type: pa.DataType) -> FlatColumn:
    """Look each code of a one-column batch up, as integers of ``type``. -1 there gives a null."""
    runtime = column.runtime
    if not len(lookup):
        return compute.nulls(runtime, type, column.rows)
    table = FlatColumn.from_array(runtime, lookup.astype(str(type)), type)
    if (lookup < 0).any():
        table = table.with_mask(FlatColumn.from_array(runtime, lookup >= 0, BOOL).data)
    codes = column.codes(0)
    return take_column(runtime, table, codes, -1 if codes.mask else None)


def from_codes(
    runtime: Runtime, type: pa.DataType, codes: FlatColumn, dictionary: RecordBatch
) -> RecordBatch:
    """Make a one-column batch of a dictionary type."""
    batch = replace(RecordBatch.from_column(runtime, codes), dictionaries=(dictionary,))
    return batch.with_layout(physical_layout_of([type]))


def new_dictionary(runtime: Runtime, categories: pa.Array) -> RecordBatch:
    """Copy categories into a batch that can serve as a dictionary."""
    entries = copy_if_borrowed(concatenate(from_arrow_array(runtime, categories)))
    return replace(entries, digest=os.urandom(16))


def without_order(column: RecordBatch) -> RecordBatch:
    """Mark a one-column batch's dictionary, so that whatever needs its order is refused."""
    marked = replace(column.dictionary(0), digest=_NO_ORDER + os.urandom(16))
    return replace(column, dictionaries=(marked,))


def _unified_column(
    batches: list[RecordBatch], column: int, others: Sequence[pa.Array]
) -> list[RecordBatch]:
    runtime, type = batches[0].runtime, batches[0].layout.types[column]
    own = dictionaries_of(batches, column)
    order = common_order([*own.values(), *others])
    check_codes(type, len(order.categories))
    lookups = dict(zip(own, order.positions[: len(own)], strict=True))
    ascending = np.arange(len(order.categories))
    complete = [entries for entries, lookup in lookups.items() if np.array_equal(lookup, ascending)]
    shared = complete[0] if complete else new_dictionary(runtime, order.categories)

    def recoded(batch: RecordBatch) -> RecordBatch:
        dictionary = batch.dictionary(column)
        if dictionary is shared:
            return batch
        codes = positions(batch.select([column]), lookups[dictionary], type.index_type)
        return batch.with_columns({column: from_codes(runtime, type, codes, shared)})

    return [recoded(batch) for batch in batches]
