"""Row groups into record batches of about a given size.

pyarrow takes a number of rows, and the footer says little of their size: a dictionary's entry may
stand for any number of values.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_SAMPLE_ROWS = 16
_SHORT_ENTRY_BYTES = 128
_SMALL_CHUNK_BYTES = 8 << 20
_TEXTS = [pa.string(), pa.large_string(), pa.string_view()]
_TEXTS += [pa.binary(), pa.large_binary(), pa.binary_view()]

Opener = Callable[[list[int]], pq.ParquetFile]
"""Opens the file, to read these of its leaf columns as dictionaries."""


def decode(
    opener: Opener, groups: list[int], names: list[str] | None, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """The columns ``names``, or all.

    Text with long dictionary entries is read as a dictionary, and expanded in slices.
    """
    file = opener([])
    schema, footers = file.schema_arrow, [file.metadata.row_group(n) for n in groups]
    every = [file.schema.column(i) for i in range(file.metadata.num_columns)]
    columns = leaves_by_column(schema.names, every)
    leaves = {i: every[i] for name in (columns if names is None else names) for i in columns[name]}
    row_bytes = max(
        (1 + sum(stated_bytes(footer.column(i), leaf) for i, leaf in leaves.items()))
        / footer.num_rows
        for footer in footers
    )
    if any(leaf.max_definition_level > 1 or leaf.max_repetition_level for leaf in leaves.values()):
        rows = min(max(int(batch_bytes / row_bytes), 1), _SAMPLE_ROWS)
        sample = next(file.iter_batches(rows, groups[:1], names, use_threads=False))
        row_bytes = max(row_bytes, sample.nbytes / len(sample))
    texts = {
        i: leaf.path
        for i, leaf in leaves.items()
        if leaf.physical_type == "BYTE_ARRAY" and len(columns.get(leaf.path, ())) == 1
        if schema.field(leaf.path).type in _TEXTS
    }
    longest = _longest_entries(opener, groups, footers, texts, batch_bytes)
    long = [leaf for leaf, nbytes in longest.items() if nbytes > _SHORT_ENTRY_BYTES]
    row_bytes += sum(nbytes for leaf, nbytes in longest.items() if leaf not in long)
    rows = sum(footer.num_rows for footer in footers)
    rows = math.ceil(rows / math.ceil(rows * max(row_bytes, 1) / batch_bytes))
    if not long:
        yield from file.iter_batches(rows, groups, names, use_threads=False)
        return
    for record in opener(long).iter_batches(rows, groups, names, use_threads=False):
        yield from _expand(record, [texts[leaf] for leaf in long], schema, batch_bytes)


def leaves_by_column(names: list[str], leaves: list[Any]) -> dict[str, list[int]]:
    """A leaf's path is its column's name, perhaps with more after a dot. Names may hold dots."""
    columns: dict[str, list[int]] = {name: [] for name in names}
    for index, leaf in enumerate(leaves):
        path = leaf.path
        while path:
            if path in columns:
                columns[path].append(index)
            path = path.rpartition(".")[0]
        if not leaf.path:
            columns[""].append(index)
    return columns


def stated_bytes(chunk: Any, leaf: Any) -> int:
    """Numbers take up to 8 bytes decoded, and the view or offset of a text up to 16."""
    if leaf.physical_type == "BYTE_ARRAY":
        return int(16 * chunk.num_values + chunk.total_uncompressed_size)
    return int(chunk.num_values * max(leaf.length, 16 if leaf.precision > 0 else 8))


def _longest_entries(
    opener: Opener, groups: list[int], footers: list[Any], texts: dict[int, str], batch_bytes: int
) -> dict[int, int]:
    """For the text columns whose dictionaries could matter, the longest entry's bytes.

    A large chunk is left out, since read as a dictionary it would all be kept until its end.
    """
    longest: dict[int, int] = {}
    small = [
        leaf
        for leaf in texts
        if all(f.column(leaf).total_uncompressed_size <= _SMALL_CHUNK_BYTES for f in footers)
    ]
    rows = sum(footer.num_rows for footer in footers)
    for group, footer in zip(groups, footers, strict=True):
        chunks = ((leaf, footer.column(leaf)) for leaf in small)
        doubtful = [
            leaf
            for leaf, chunk in chunks
            if chunk.has_dictionary_page and rows * chunk.total_uncompressed_size > batch_bytes
        ]
        if not doubtful:
            continue
        names = [texts[leaf] for leaf in doubtful]  # the first row comes with the whole dictionary
        first = next(opener(doubtful).iter_batches(1, [group], names, use_threads=False))
        for leaf in doubtful:
            found = pc.max(_lengths(first[texts[leaf]].dictionary)).as_py() or 0
            longest[leaf] = max(longest.get(leaf, 0), found)
    return longest


def _lengths(entries: pa.Array) -> pa.Array:
    return pc.binary_length(entries.cast(pa.large_binary()))


def _expand(
    record: pa.RecordBatch, names: list[str], schema: pa.Schema, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    sizes = np.zeros(len(record), np.int64)
    for name in names:
        sizes += (
            _lengths(record[name].dictionary).take(record[name].indices).fill_null(0).to_numpy()
        )
    starts = np.flatnonzero(np.diff(sizes.cumsum() // batch_bytes, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(record)], strict=True):
        part = record[start:end]
        for name in names:
            field, entries = schema.field(name), part[name].dictionary.cast(pa.large_binary())
            values = entries.take(part[name].indices).cast(field.type)
            part = part.set_column(part.schema.get_field_index(name), field, values)
        yield part
