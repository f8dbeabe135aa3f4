"""Coded text: a string or binary column that a batch stores as codes into a small dictionary.

Users never see it. `PhysicalLayout.types` still names the column's own type, while its node is that
of a dictionary, so whatever only moves rows moves the codes. Each batch of a table may code other
columns, with other dictionaries. `RecordBatch.column` decodes, and functions/coded.py avoids that.

A dictionary has one entry or more, which are distinct, not null, and sorted bytewise. So codes into
the same dictionary compare as their text does. Even the code under a null names an entry.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from spanmem.device.arrays import Array
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn
from spanmem.table.layout import ENTRY_TYPE, physical_layout_of
from spanmem.table.record_batch import RecordBatch, find_dictionary, intern_dictionary, take_column

_MAX_ENTRY_BYTES = 256
_MAX_OVERESTIMATE = 4
_OFFSET_BYTES = 4
_MAX_UNITED_BYTES = 1 << 20
_MAX_DICTIONARY_CHANGES = 16

Dictionaries = Mapping[int, RecordBatch]
"""The dictionary of each coded column, by the column's position."""

_host_copies = weakref.WeakKeyDictionary[RecordBatch, pa.LargeBinaryArray]()


def code_type(entry_count: int) -> pa.DataType:
    """Return the type of the codes into a dictionary of so many entries."""
    if entry_count <= 1 << 8:
        return pa.uint8()
    return pa.uint16() if entry_count <= 1 << 16 else pa.uint32()


def can_be_budgeted(entries: pa.LargeBinaryArray) -> bool:
    """Say whether entries are short and even enough for each row to count as the longest.

    Other text is better left plain, or batches, row groups and files would be far too small.
    """
    lengths = pc.binary_length(entries)
    longest, mean = pc.max(lengths).as_py() or 0, pc.mean(lengths).as_py() or 0
    is_even = _OFFSET_BYTES + longest <= _MAX_OVERESTIMATE * (_OFFSET_BYTES + mean)
    return is_even and longest <= _MAX_ENTRY_BYTES


def from_codes(
    runtime: Runtime, type: pa.DataType, codes: FlatColumn, entries: pa.LargeBinaryArray
) -> RecordBatch:
    """Make a batch of one coded column, of a string or binary ``type``. No row is read or copied.

    ``entries`` are distinct, not null, and sorted bytewise. ``codes`` have the `code_type` for so
    many, and are 0 under a null.
    """
    if codes.type != code_type(len(entries)):
        raise TypeError(f"{len(entries):,} entries take {code_type(len(entries))} codes")
    if not len(entries):
        size = type.byte_width if pa.types.is_fixed_size_binary(type) else 0
        entries = _as_entries(np.array([0, size]), np.zeros(size, np.uint8))
    return coded_column(type, codes, _dictionary_of(runtime, entries))


def entries_on_host(dictionary: RecordBatch) -> pa.LargeBinaryArray:
    """Return a dictionary's entries. This blocks, the first time that they are asked for."""
    entries = _host_copies.get(dictionary)
    if entries is None:
        runtime, stored = dictionary.runtime, dictionary.column(0)
        assert stored.text is not None
        offsets = replace(stored, rows=stored.rows + 1).to_numpy(runtime, np.int32)
        text = FlatColumn(pa.uint8(), stored.text_bytes, stored.text).to_numpy(runtime, np.uint8)
        entries = _host_copies[dictionary] = _as_entries(offsets, text)
    return entries


def unified(batches: Sequence[RecordBatch]) -> Sequence[RecordBatch]:
    """Give batches of the same types the same coded columns, with the same dictionaries.

    A column is decoded if it is plain in any batch, or if it would have too many entries.
    """
    if not any(batch.layout.code_widths for batch in batches):
        return batches
    shared = _united([_dictionaries_in(batch) for batch in batches])
    return [_recoded(batch, shared) for batch in batches]


class DictionaryUnifier:
    """A DictionaryUnifier recodes a stream of batches, so that long runs of them are coded alike.

    A shuffle joins only pieces that are. Each column's dictionary grows to take in new entries, and
    a column that keeps bringing those, or that once comes plain, is decoded from then on. Threads
    may share one: a race only ends a run early.
    """

    def __init__(self) -> None:
        self._shared: Dictionaries | None = None
        self._changes = 0

    def apply(self, batch: RecordBatch) -> RecordBatch:
        """Return the same rows, coded as the batches before were if that is possible."""
        before, own = self._shared, _dictionaries_in(batch)
        shared = own if before is None else _united([before, own])
        if before is not None and shared != before:
            self._changes += 1
            if self._changes > _MAX_DICTIONARY_CHANGES:
                shared = {column: kept for column, kept in shared.items() if kept is before[column]}
        self._shared = shared
        return _recoded(batch, shared)

    def clear(self) -> None:
        """Let go of the dictionaries."""
        self._shared = None


def _as_entries(offsets: Array, text: Array) -> pa.LargeBinaryArray:
    """Make an array of entries from NumPy's arrays. `pyarrow.array` would import pandas."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(text)]
    return pa.Array.from_buffers(ENTRY_TYPE, len(offsets) - 1, buffers)


def _dictionary_of(runtime: Runtime, entries: pa.LargeBinaryArray) -> RecordBatch:
    """Return the rank's one copy of these entries, making it if there is none."""
    _, offset_buffer, text_buffer = entries.buffers()
    ends = np.frombuffer(offset_buffer, np.int64, len(entries) + 1, 8 * entries.offset)
    text = np.frombuffer(text_buffer or b"", np.uint8)[ends[0] : ends[-1]]
    offsets = (ends - ends[0]).astype(np.int32)
    data = np.concatenate([offsets.view(np.uint8), text])
    digest = b"%d entries " % len(entries) + xxh3_128_digest(data.data)
    dictionary = find_dictionary(runtime, digest, (ENTRY_TYPE,))
    if dictionary is None:
        buffer = buffer_access.copy_in(runtime, data)
        column = FlatColumn(
            type=ENTRY_TYPE,
            rows=len(entries),
            data=(buffer, 0),
            text=(buffer, offsets.nbytes),
            text_bytes=len(text),
        )
        row_bytes = _OFFSET_BYTES + int(np.diff(offsets).max())
        batch = RecordBatch.from_column(runtime, column)
        batch = replace(batch, digest=digest, decoded_row_bytes=row_bytes)
        dictionary = intern_dictionary(runtime, batch)
    return dictionary


def coded_column(type: pa.DataType, codes: FlatColumn, dictionary: RecordBatch) -> RecordBatch:
    batch = RecordBatch.from_column(dictionary.runtime, codes)
    layout = physical_layout_of([type], code_widths=(codes.width,))
    return replace(batch, layout=layout, dictionaries=(dictionary,))


def _dictionaries_in(batch: RecordBatch) -> Dictionaries:
    widths = batch.layout.code_widths
    return {column: batch.dictionary(column) for column, width in enumerate(widths) if width}


def _united(all_dictionaries: Sequence[Dictionaries]) -> Dictionaries:
    """Unite the dictionaries of each column that all of them code, unless that gets too large."""
    shared = {}
    for column, first in all_dictionaries[0].items():
        if not all(column in own for own in all_dictionaries):
            continue
        distinct = {own[column] for own in all_dictionaries}
        if len(distinct) == 1:
            shared[column] = first
            continue
        entries = pa.concat_arrays(list(map(entries_on_host, distinct))).unique()
        if entries.nbytes <= min(_MAX_UNITED_BYTES, first.runtime.batch_bytes // 8):
            shared[column] = _dictionary_of(first.runtime, entries.sort())
    return shared


def _recoded(batch: RecordBatch, wanted: Dictionaries) -> RecordBatch:
    """Code columns by the ``wanted`` dictionaries, which hold their entries. Decode the others."""
    changed: dict[int, RecordBatch | FlatColumn] = {}
    for column, old in _dictionaries_in(batch).items():
        new = wanted.get(column)
        if new is None:
            changed[column] = batch.column(column)
        elif new is not old:
            codes = _translated(batch.codes(column), old, new)
            changed[column] = coded_column(batch.layout.types[column], codes, new)
    return batch.with_columns(changed)


def _translated(codes: FlatColumn, old: RecordBatch, new: RecordBatch) -> FlatColumn:
    """Turn codes into one dictionary into those of another, which has all of its entries."""
    runtime, type = new.runtime, code_type(new.rows)
    found = pc.index_in(entries_on_host(old), entries_on_host(new))
    new_codes = np.frombuffer(found.buffers()[1], np.int32, len(found))  # to_numpy imports pandas
    lookup = FlatColumn.from_array(runtime, new_codes.astype(str(type)), type)
    return take_column(runtime, lookup, codes.with_mask(None)).with_mask(codes.mask)
