"""Any frames of the same types end to end, whatever their dictionaries."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.batch_data import BatchData, intern_dictionary
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.interop.importing import import_table
from spanmem.table.kernels import compute, hashtable
from spanmem.table.layout import ArrowLayout, LayoutNode
from spanmem.table.ops.category_order import ORDER_REMEDY, NoCommonOrder, still_ascend
from spanmem.table.ops.pack import concat_batches
from spanmem.table.record_batch import RecordBatch, max_batch_rows, take_column

_SMALL_DICTIONARY = 4096
_LARGE_COLUMN_BYTES = 1 << 20
_MOST_AT_ONCE = 512  # frames, which bounds the table of copies


def concatenate(frames: Sequence[RecordBatch]) -> RecordBatch:
    """One frame or more. Raises if their dictionaries together outgrow the type of the codes."""
    first = frames[0]
    if len(frames := [frame for frame in frames if frame.rows] or [first]) == 1:
        return frames[0]
    if len(frames) > _MOST_AT_ONCE:
        starts = range(0, len(frames), _MOST_AT_ONCE)
        return concatenate([concatenate(frames[at : at + _MOST_AT_ONCE]) for at in starts])
    for node in _dictionary_nodes(first.layout.columns) if first.layout.dictionaries else ():
        frames = _share_dictionary(frames, node)
    batch = concat_batches(first.runtime, first.layout, [frame.batch for frame in frames])
    return RecordBatch(first.runtime, first.layout, batch)


def concatenate_for_storage(frames: Sequence[RecordBatch]) -> RecordBatch:
    """`concatenate`, holding nothing else. Large columns lie apart, so that each can spill by itself."""
    columns = range(len(frames[0].layout.types))
    if len(frames) == 1 or sum(f.nbytes for f in frames) < len(columns) * _LARGE_COLUMN_BYTES:
        return concatenate(frames).compact()
    merged = [concatenate([frame.select([i]) for frame in frames]) for i in columns]
    return RecordBatch.from_columns(frames[0].runtime, sum(frame.rows for frame in frames), merged)


class BatchCoalescer:
    """Joins small frames, in order, up to about ``most_bytes``. Large ones are not copied."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes, self._rows = most_bytes, 0, 0
        self._frames: list[RecordBatch] = []

    def add(self, frame: RecordBatch) -> list[list[RecordBatch]]:
        """Gives the runs that are ready to `concatenate`."""
        nbytes, ready = frame.nbytes, []
        fits = self._bytes + nbytes <= self._most_bytes
        fits &= self._rows + frame.rows <= max_batch_rows(frame.runtime)
        if self._frames and not (fits and self._alike(frame)):
            ready = self.flush()
        if frame.rows:
            self._frames.append(frame)
            self._bytes, self._rows = self._bytes + nbytes, self._rows + frame.rows
        full = 2 * self._bytes > self._most_bytes or 2 * self._rows > max_batch_rows(frame.runtime)
        return ready + self.flush() if full else ready

    def flush(self) -> list[list[RecordBatch]]:
        frames, self._frames, self._bytes, self._rows = self._frames, [], 0, 0
        return [frames] if frames else []

    def _alike(self, frame: RecordBatch) -> bool:
        return frame.batch.dictionaries == self._frames[0].batch.dictionaries


def repeated(runtime: Runtime, values: Sequence[pa.Array], rows: int) -> RecordBatch:
    """A column for each array of one value."""
    if not values:
        return RecordBatch.from_columns(runtime, rows, [])
    intake = import_table(runtime, pa.record_batch(values, list(map(str, range(len(values))))))
    row = RecordBatch(runtime, intake.layout, next(intake.batches))
    return row.take(compute.nulls(runtime, pa.int8(), rows), missing=0)


def _dictionary_nodes(nodes: Iterable[LayoutNode]) -> Iterator[LayoutNode]:
    for node in nodes:
        yield from (
            [node]
            if node.arrow_layout is ArrowLayout.DICTIONARY
            else _dictionary_nodes(node.children)
        )


def _share_dictionary(frames: Sequence[RecordBatch], node: LayoutNode) -> list[RecordBatch]:
    """Entries keep the order in which they first appear."""
    runtime, form, place = frames[0].runtime, frames[0].layout, node.dictionary
    if len({id(frame.batch.dictionaries[place]) for frame in frames}) == 1:
        return list(frames)
    frames = [_pruned(frame, node) for frame in frames]
    parts = list(dict.fromkeys(frame.batch.dictionaries[place] for frame in frames))
    is_nested = not any(node is column for column in form.columns)
    entries = concatenate([RecordBatch(runtime, form.dictionaries[place], part) for part in parts])
    codes = np.arange(entries.rows)
    if types.is_flat(node.type.value_type):
        if pa.types.is_floating((values := entries.column(0)).type):  # -0.0 is not 0.0 here
            values = values.with_type(pa.type_for_alias(f"int{values.type.bit_width}"))
        groups = hashtable.group(runtime, [values]).group_ids.to_numpy(runtime, np.int32)
        firsts = np.unique(groups, return_index=True)[1]
        codes, kept = firsts.argsort().argsort()[groups], np.sort(firsts).astype(np.int32)
        entries = entries.take(FlatColumn.from_array(runtime, kept, INT32))
    if node.type.ordered and is_nested:
        _check_order_is_kept(node, np.split(codes, np.cumsum([part.rows for part in parts])))
    if entries.rows > types.range_of(node.type.index_type)[1] + 1:
        raise OverflowError(
            f"the chunks of a {node.type} column have {entries.rows:,} entries between them, "
            "which is more than its codes can number; cast it to wider codes"
        )
    digest = xxh3_128_digest(b"".join(part.digest for part in parts))
    shared = intern_dictionary(runtime, replace(entries.batch, digest=digest))
    if entries.rows == parts[0].rows and (codes[: entries.rows] == np.arange(entries.rows)).all():
        shared = parts[0]
    kind = node.type.index_type
    lookup = FlatColumn.from_array(runtime, codes.astype(str(kind)), kind)
    starts = dict(zip(parts, np.cumsum([0, *(p.rows for p in parts)]).tolist(), strict=False))

    def renumbered(frame: RecordBatch) -> RecordBatch:
        own = frame.batch.dictionaries[place]
        if own is shared:
            return frame
        codes = take_column(runtime, lookup.slice(starts[own], own.rows), frame.node_column(node))
        return _recoded(frame, node, codes, shared)

    return list(map(renumbered, frames))


def _check_order_is_kept(node: LayoutNode, new_codes: list[NDArray[np.int64]]) -> None:
    """Raise unless the categories of each dictionary still ascend, with these new codes."""
    if not all(map(still_ascend, new_codes)):
        raise NoCommonOrder(
            f"a list or a struct holds a {node.type} whose chunks have different categories, and "
            f"joining them would change their order; {ORDER_REMEDY}"
        )


def _pruned(frame: RecordBatch, node: LayoutNode) -> RecordBatch:
    """A few rows may refer to a large dictionary, as a partition's piece does."""
    runtime, codes, own = (
        frame.runtime,
        frame.node_column(node),
        frame.batch.dictionaries[node.dictionary],
    )
    if node.type.ordered or own.rows <= max(codes.rows, _SMALL_DICTIONARY):
        return frame
    entries = RecordBatch(runtime, frame.layout.dictionaries[node.dictionary], own).take(codes, 0)
    numbers = compute.sequence(runtime, codes.rows, 0, 1, codes.type)
    return _recoded(frame, node, numbers, replace(entries.batch, digest=os.urandom(16)))


def _recoded(
    frame: RecordBatch, node: LayoutNode, codes: FlatColumn, dictionary: BatchData
) -> RecordBatch:
    batch, dictionaries = frame.batch, list(frame.batch.dictionaries)
    homes, offsets = batch.buffer_indices.copy(), batch.byte_offsets.copy()
    homes[node.data], offsets[node.data] = len(batch.buffers), codes.data[1]
    dictionaries[node.dictionary] = dictionary
    buffers = (*batch.buffers, codes.data[0])
    batch = BatchData(batch.counts, batch.widths, buffers, homes, offsets, tuple(dictionaries))
    return RecordBatch(frame.runtime, frame.layout, batch)
