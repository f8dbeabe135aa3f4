"""Row groups into record batches of about a given size.

pyarrow takes a number of rows, and the footer says little of their size: a dictionary's entry may
stand for any number of values.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.table.form import BYTE_LAYOUTS, Form

_SAMPLE_ROWS = 16
_SHORT_ENTRY_BYTES = 128
_SMALL_CHUNK_BYTES = 8 << 20

Opener = Callable[[list[int]], pq.ParquetFile]
"""Opens the file, to read these of its leaf columns as dictionaries."""


def decode(opener: Opener, groups: list[int], batch_bytes: int) -> Iterator[pa.RecordBatch]:
    """Text with long dictionary entries is read as a dictionary, and expanded in slices."""
    with opener([]) as file:
        schema, footers = file.schema_arrow, [file.metadata.row_group(n) for n in groups]
        form = Form(schema.types)
        leaves = [file.schema.column(i) for i in range(file.metadata.num_columns)]
        row_bytes = max(_stated_row_bytes(footer, leaves) for footer in footers)
        if any(leaf.max_definition_level > 1 or leaf.max_repetition_level for leaf in leaves):
            rows = min(max(int(batch_bytes / row_bytes), 1), _SAMPLE_ROWS)
            sample = next(file.iter_batches(rows, groups[:1], use_threads=False))
            row_bytes = max(row_bytes, sample.nbytes / len(sample))
    names = [n for n, c in zip(schema.names, form.columns, strict=True) if c.layout in BYTE_LAYOUTS]
    texts = {
        i: leaf.path
        for i, leaf in enumerate(leaves)
        if leaf.physical_type == "BYTE_ARRAY" and schema.names.count(leaf.path) == 1
        if leaf.path in names and not isinstance(schema.field(leaf.path).type, pa.BaseExtensionType)
    }
    longest = _longest_entries(opener, groups, footers, texts, batch_bytes)
    long = [leaf for leaf, nbytes in longest.items() if nbytes > _SHORT_ENTRY_BYTES]
    row_bytes += sum(nbytes for leaf, nbytes in longest.items() if leaf not in long)
    with opener(long) as file:
        records = file.iter_batches(max(int(batch_bytes / row_bytes), 1), groups, use_threads=False)
        if not long:
            yield from records
            return
        for record in records:
            yield from _expand(record, schema, [texts[leaf] for leaf in long], batch_bytes)


def _stated_row_bytes(footer: Any, leaves: list[Any]) -> float:
    """Numbers take up to 8 bytes decoded, and the view or offset of a text up to 16."""
    total = 1
    for index, leaf in enumerate(leaves):
        chunk = footer.column(index)
        if leaf.physical_type == "BYTE_ARRAY":
            total += 16 * chunk.num_values + chunk.total_uncompressed_size
        else:
            total += chunk.num_values * max(leaf.length, 16 if leaf.precision > 0 else 8)
    return float(total / footer.num_rows)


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
        with opener(doubtful) as file:  # the first row comes with the whole dictionary
            names = [texts[leaf] for leaf in doubtful]
            first = next(file.iter_batches(1, [group], names, use_threads=False))
        for leaf in doubtful:
            found = pc.max(_lengths(first[texts[leaf]].dictionary)).as_py() or 0
            longest[leaf] = max(longest.get(leaf, 0), found)
    return longest


def _lengths(entries: pa.Array) -> pa.Array:
    return pc.binary_length(entries.cast(pa.large_binary()))


def _expand(
    record: pa.RecordBatch, schema: pa.Schema, names: list[str], batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    sizes = np.zeros(len(record), np.int64)
    for name in names:
        sizes += (
            _lengths(record[name].dictionary).take(record[name].indices).fill_null(0).to_numpy()
        )
    starts = np.flatnonzero(np.diff(sizes.cumsum() // batch_bytes, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(record)], strict=True):
        columns = record[start:end].columns
        for index in map(schema.get_field_index, names):
            entries = columns[index].dictionary.cast(pa.large_binary())
            columns[index] = entries.take(columns[index].indices).cast(schema[index].type)
        yield pa.RecordBatch.from_arrays(columns, schema=schema)
