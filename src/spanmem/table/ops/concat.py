"""Concatenates any batches of the same types, whatever their dictionaries."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from spanmem.table import coded_text, types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.kernels import compute, hashtable
from spanmem.table.layout import ArrowLayout, Ints, LayoutNode
from spanmem.table.ops.category_order import (
    ORDER_REMEDY,
    NoCommonOrder,
    check_codes,
    still_ascend,
)
from spanmem.table.ops.pack import compact, pack_batches
from spanmem.table.record_batch import RecordBatch, intern_dictionary, max_batch_rows, take_column

_SMALL_DICTIONARY_ROWS = 4096
_LARGE_COLUMN_BYTES = 1 << 20
_MAX_BATCHES_AT_ONCE = 512  # which bounds the table of copies


def concatenate(batches: Sequence[RecordBatch], *, by_column: bool = False) -> RecordBatch:
    """Put one batch or more end to end. If only one has rows, it is not copied.

    The result lies in one buffer, or ``by_column`` in one for each column.
    Raises `OverflowError` if their dictionaries together outgrow the type of the codes.
    """
    layout = batches[0].layout
    batches = [batch for batch in batches if batch.rows] or batches[:1]
    if len(batches) == 1:
        return batches[0]
    if len(batches) > _MAX_BATCHES_AT_ONCE:
        starts = range(0, len(batches), _MAX_BATCHES_AT_ONCE)
        groups = (batches[start : start + _MAX_BATCHES_AT_ONCE] for start in starts)
        return concatenate([concatenate(group) for group in groups], by_column=by_column)
    batches = coded_text.unified(batches)
    if batches[0].dictionaries:
        columns = batches[0].layout.columns
        for node in _dictionary_nodes(columns):
            is_nested = not any(node is column for column in columns)
            batches = _with_one_dictionary(batches, node, is_nested)
    return pack_batches(batches, by_column=by_column).with_layout(layout)


def concatenate_for_storage(batches: Sequence[RecordBatch]) -> RecordBatch:
    """Concatenate batches that will be kept, into buffers that hold nothing else.

    Large columns get a buffer each, so that each can spill by itself.
    """
    column_bytes = sum(batch.nbytes for batch in batches) / max(len(batches[0].layout.types), 1)
    return compact(concatenate(batches, by_column=column_bytes >= _LARGE_COLUMN_BYTES))


class BatchCoalescer:
    """A BatchCoalescer groups small batches, in order, into runs of up to about ``max_bytes``.

    A large batch makes a run of its own, so that `concatenate` does not copy it. The batches of a
    run share the dictionaries of their dictionary types.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._batches: list[RecordBatch] = []
        self._bytes = 0
        self._rows = 0

    def add(self, batch: RecordBatch) -> list[list[RecordBatch]]:
        """Take a batch, and return the runs that are now ready to `concatenate`."""
        nbytes = batch.nbytes
        max_rows = max_batch_rows(batch.runtime)
        ready = []
        fits = self._bytes + nbytes <= self._max_bytes and self._rows + batch.rows <= max_rows
        if self._batches and not (fits and _share_dictionaries(batch, self._batches[0])):
            ready += self.flush()
        if batch.rows:
            self._batches.append(batch)
            self._bytes += nbytes
            self._rows += batch.rows
        if 2 * self._bytes > self._max_bytes or 2 * self._rows > max_rows:
            ready += self.flush()
        return ready

    def flush(self) -> list[list[RecordBatch]]:
        """Return the unfinished run, if there is one, and start another."""
        run, self._batches = self._batches, []
        self._bytes = self._rows = 0
        return [run] if run else []


def _share_dictionaries(a: RecordBatch, b: RecordBatch) -> bool:
    """Compare two batches' dictionaries, except those of coded text, which can always be joined."""

    def visible(batch: RecordBatch) -> list[RecordBatch]:
        return [values for values in batch.dictionaries if not values.decoded_row_bytes]

    return visible(a) == visible(b)


def _dictionary_nodes(nodes: Iterable[LayoutNode]) -> Iterator[LayoutNode]:
    for node in nodes:
        if node.arrow_layout is ArrowLayout.DICTIONARY:
            yield node
        else:
            yield from _dictionary_nodes(node.children)


def _with_one_dictionary(
    batches: Sequence[RecordBatch], node: LayoutNode, is_nested: bool
) -> Sequence[RecordBatch]:
    """Give all batches the same dictionary for a node, with its entries as they first appear."""
    runtime, index = batches[0].runtime, node.dictionary
    if len({batch.dictionaries[index] for batch in batches}) == 1:
        return batches
    batches = [_without_unused_entries(batch, node) for batch in batches]
    parts = list(dict.fromkeys(batch.dictionaries[index] for batch in batches))
    part_ends = list(accumulate(part.rows for part in parts))

    entries = concatenate(parts)
    if types.is_flat(node.type.value_type):
        entries, new_codes = _distinct_entries(entries)
    else:
        new_codes = np.arange(entries.rows)
    if node.type.ordered and is_nested:
        _check_order_is_kept(node, np.split(new_codes, part_ends))
    check_codes(node.type, entries.rows)

    digest = xxh3_128_digest(b"".join(part.digest for part in parts))
    shared = intern_dictionary(runtime, replace(entries, digest=digest))
    if entries.rows == parts[0].rows and np.array_equal(
        new_codes[: entries.rows], np.arange(entries.rows)
    ):
        shared = parts[0]  # The others added nothing to it.

    code_type = node.type.index_type
    lookup = FlatColumn.from_array(runtime, new_codes.astype(str(code_type)), code_type)
    part_starts = {part: end - part.rows for part, end in zip(parts, part_ends, strict=True)}

    def recoded(batch: RecordBatch) -> RecordBatch:
        part = batch.dictionaries[index]
        if part is shared:
            return batch
        part_lookup = lookup.slice(part_starts[part], part.rows)
        codes = take_column(runtime, part_lookup, batch.node_column(node))
        return _with_codes(batch, node, codes, shared)

    return [recoded(batch) for batch in batches]


def _distinct_entries(entries: RecordBatch) -> tuple[RecordBatch, Ints]:
    """Keep the first of equal dictionary entries. Also return each old entry's new code."""
    runtime = entries.runtime
    values = entries.column(0)
    if pa.types.is_floating(values.type):  # By their bits, since -0.0 is not 0.0 here.
        values = values.with_type(pa.type_for_alias(f"int{values.type.bit_width}"))
    group_ids = hashtable.group(runtime, [values]).group_ids.to_numpy(runtime, np.int32)
    _, first_rows = np.unique(group_ids, return_index=True)
    code_of_group = first_rows.argsort().argsort()
    kept = FlatColumn.from_array(runtime, np.sort(first_rows).astype(np.int32), INT32)
    return entries.take(kept), code_of_group[group_ids]


def _check_order_is_kept(node: LayoutNode, new_codes: list[Ints]) -> None:
    """Raise unless the categories of each dictionary still ascend, with these new codes."""
    if not all(map(still_ascend, new_codes)):
        raise NoCommonOrder(
            f"a list or a struct holds a {node.type} whose chunks have different categories, and "
            f"joining them would change their order; {ORDER_REMEDY}"
        )


def _without_unused_entries(batch: RecordBatch, node: LayoutNode) -> RecordBatch:
    """Shrink a dictionary that is far larger than its batch, as that of a partition's piece is."""
    codes = batch.node_column(node)
    dictionary = batch.dictionaries[node.dictionary]
    if node.type.ordered or dictionary.rows <= max(codes.rows, _SMALL_DICTIONARY_ROWS):
        return batch
    entry_for_each_row = replace(dictionary.take(codes, missing=0), digest=os.urandom(16))
    row_numbers = compute.sequence(batch.runtime, codes.rows, 0, 1, codes.type)
    return _with_codes(batch, node, row_numbers, entry_for_each_row)


def _with_codes(
    batch: RecordBatch, node: LayoutNode, codes: FlatColumn, dictionary: RecordBatch
) -> RecordBatch:
    """Replace a node's codes and dictionary. Its null mask stays."""
    dictionaries = list(batch.dictionaries)
    dictionaries[node.dictionary] = dictionary
    return replace(batch.with_column_buffer(node.data, codes), dictionaries=tuple(dictionaries))
