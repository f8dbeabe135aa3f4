"""Ordered dictionaries on the rank's device, which sort and compare by their categories' order.

Batches that share one dictionary, with no repeated or null entry, are in the order of their codes.
So operators first call `unified`, and then give the codes to the kernels for integers.
Dictionaries are small, and are compared on the host.
"""

import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import FlatColumn
from spanmem.table.functions import columns
from spanmem.table.kernels import compute
from spanmem.table.layout import PhysicalLayout, physical_layout_of
from spanmem.table.ops.category_order import ORDER_REMEDY, NoCommonOrder, check_codes, common_order
from spanmem.table.ops.concat import concatenate
from spanmem.table.ops.ownership import owned
from spanmem.table.record_batch import RecordBatch, take_column

_NO_ORDER = b"no order "
"""Begins the digest of a dictionary whose entries came from columns with no common order."""
_on_host = weakref.WeakKeyDictionary[BatchData, pa.Array]()


def ordered_columns(form: PhysicalLayout) -> list[int]:
    """List the places of the columns that are ordered dictionaries."""
    if not form.dictionaries:
        return []
    return [place for place, type in enumerate(form.types) if types.has_category_order(type)]


def concatenate_ordered(frames: Sequence[RecordBatch]) -> RecordBatch:
    """Put frames end to end as `concatenate` does, keeping the order of their ordered dictionaries."""
    return concatenate(unified([frame for frame in frames if frame.rows] or frames[:1]))


def unified(
    frames: Sequence[RecordBatch],
    keys: Collection[int] = (),
    elsewhere: Mapping[int, Sequence[pa.Array]] | None = None,
) -> list[RecordBatch]:
    """Give all frames one dictionary for each ordered column. Raises `NoCommonOrder`.

    Afterwards `sort_key` holds for the ``keys``. ``elsewhere`` has, by the column's place, other
    dictionaries whose categories belong to it too.
    """
    frames = list(frames)
    for place in ordered_columns(frames[0].layout) if frames else ():
        others = (elsewhere or {}).get(place, ())
        differ = len({_dictionary(frame, place) for frame in frames}) > 1
        if differ or others or place in keys:
            frames = _unified_column(frames, place, others)
    return frames


def sort_key(frame: RecordBatch, place: int) -> FlatColumn:
    """Give what a column of a `unified` frame sorts by: its codes if it is ordered, else itself."""
    if types.has_category_order(frame.layout.types[place]):
        return frame.node_column(frame.layout.columns[place])
    return frame.column(place)


def sort_key_type(type: pa.DataType) -> pa.DataType:
    """Give the type of a column's `sort_key`."""
    return type.index_type if types.has_category_order(type) else types.plain(type)


def dictionaries_of(frames: Sequence[RecordBatch], place: int) -> dict[BatchData, pa.Array]:
    """Fetch the distinct dictionaries of an ordered column to the host."""
    found = {}
    for frame in frames:
        dictionary, runtime = _dictionary(frame, place), frame.runtime
        if dictionary.digest.startswith(_NO_ORDER):
            raise NoCommonOrder(
                f"this column mixes ordered dictionaries that have no common order; {ORDER_REMEDY}"
            )
        if dictionary not in _on_host:
            type, fetch = (
                frame.layout.types[place].value_type,
                partial(buffer_access.to_host_array, runtime),
            )
            schema = pa.schema({"entries": type})
            records = columns.records(
                runtime, physical_layout_of([type]), schema, [dictionary], fetch
            )
            _on_host[dictionary] = pa.concat_arrays([record[0] for record in records])
        found[dictionary] = _on_host[dictionary]
    return found


def positions(frame: RecordBatch, lookup: NDArray[np.int64], type: pa.DataType) -> FlatColumn:
    """Look each code of a one-column frame up, as integers of ``type``. -1 there gives a null."""
    runtime, codes = frame.runtime, frame.node_column(frame.layout.columns[0])
    if not len(lookup):
        return compute.nulls(runtime, type, frame.rows)
    table = FlatColumn.from_array(runtime, lookup.astype(str(type)), type)
    if (lookup < 0).any():
        table = table.with_mask(FlatColumn.from_array(runtime, lookup >= 0, pa.bool_()).data)
    return take_column(runtime, table, codes, -1 if codes.mask else None)


def from_codes(
    runtime: Runtime, type: pa.DataType, codes: FlatColumn, dictionary: BatchData
) -> RecordBatch:
    """Make a one-column frame of a dictionary type."""
    _, batch = codes.lowered()
    return RecordBatch(
        runtime, physical_layout_of([type]), replace(batch, dictionaries=(dictionary,))
    )


def new_dictionary(runtime: Runtime, categories: pa.Array) -> BatchData:
    """Copy categories to where a frame's dictionary lies."""
    entries = concatenate(columns.of_array(runtime, categories))
    return replace(owned(runtime, entries.layout, entries.batch), digest=os.urandom(16))


def without_order(column: RecordBatch) -> RecordBatch:
    """Mark a one-column frame's dictionary, so that whatever needs its order is refused."""
    marked = replace(_dictionary(column, 0), digest=_NO_ORDER + os.urandom(16))
    return replace(column, batch=replace(column.batch, dictionaries=(marked,)))


def _dictionary(frame: RecordBatch, place: int) -> BatchData:
    return frame.batch.dictionaries[frame.layout.columns[place].dictionary]


def _unified_column(
    frames: list[RecordBatch], place: int, others: Sequence[pa.Array]
) -> list[RecordBatch]:
    runtime, type = frames[0].runtime, frames[0].layout.types[place]
    own = dictionaries_of(frames, place)
    order = common_order([*own.values(), *others])
    check_codes(type, order.categories)
    lookups = dict(zip(own, order.positions[: len(own)], strict=True))
    ascending = np.arange(len(order.categories))
    complete = [batch for batch, lookup in lookups.items() if np.array_equal(lookup, ascending)]
    shared = complete[0] if complete else new_dictionary(runtime, order.categories)

    def recoded(frame: RecordBatch) -> RecordBatch:
        dictionary = _dictionary(frame, place)
        if dictionary is shared:
            return frame
        parts = [frame.select([i]) for i in range(len(frame.layout.types))]
        codes = positions(parts[place], lookups[dictionary], type.index_type)
        parts[place] = from_codes(runtime, type, codes, shared)
        return RecordBatch.from_columns(runtime, frame.rows, parts)

    return list(map(recoded, frames))
