"""Row groups into record batches of about a given size.

pyarrow takes a number of rows, and the footer says little of their size: a dictionary's entry may
stand for any number of values.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.table.form import as_large

_SAMPLE_ROWS = 16
_SHORT_ENTRY_BYTES = 128
_SMALL_CHUNK_BYTES = 8 << 20

Opener = Callable[[list[int]], pq.ParquetFile]
"""Opens the file, to read these of its leaf columns as dictionaries."""


def decode(
    opener: Opener, groups: list[int], names: list[str] | None, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """The columns ``names``, or all.

    They come in any order, and views may come as large strings. Text that is stored as codes is
    read as a dictionary and expanded here, which is faster, and bounds what long entries take.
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
        if len(columns) == len(schema)
        if as_large(schema.field(leaf.path).type)
    }
    coded = {leaf for leaf in texts if all(_is_all_codes(f.column(leaf)) for f in footers)}
    others = {leaf: name for leaf, name in texts.items() if leaf not in coded}
    for leaf, nbytes in _longest_entries(opener, groups, footers, others, batch_bytes).items():
        if nbytes > _SHORT_ENTRY_BYTES:
            coded.add(leaf)
        else:
            row_bytes += nbytes
    rows = sum(footer.num_rows for footer in footers)
    rows = math.ceil(rows / math.ceil(rows * max(row_bytes, 1) / batch_bytes))
    if not coded:
        yield from file.iter_batches(rows, groups, names, use_threads=False)
        return
    # A reader of their own, since dictionaries end a batch at the end of each row group.
    fields = [schema.field(texts[leaf]) for leaf in coded]
    apart = dict.fromkeys(field.name for field in fields)
    codes = opener(list(coded)).iter_batches(rows, groups, list(apart), use_threads=False)
    plain = [name for name in names or columns if name not in apart]
    if not plain:
        for record in codes:
            yield from _expand(record.select([]), record, fields, batch_bytes)
        return
    ahead = pa.Table.from_batches([next(codes)])
    for record in file.iter_batches(rows, groups, plain, use_threads=False):
        while len(ahead) < len(record):
            ahead = pa.Table.from_batches([*ahead.to_batches(), next(codes)])
        own, ahead = ahead[: len(record)], ahead[len(record) :]
        yield from _expand(record, own, fields, batch_bytes)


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


def _is_all_codes(chunk: Any) -> bool:
    """A value that is stored plainly takes at least four bytes."""
    return (
        chunk.has_dictionary_page
        and chunk.total_uncompressed_size <= min(3 * chunk.num_values, _SMALL_CHUNK_BYTES)
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )


def _lengths(entries: pa.Array) -> pa.Array:
    return pc.binary_length(entries.cast(pa.large_binary()))


def _expand(
    record: pa.RecordBatch, codes: Any, fields: list[pa.Field], batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """``record`` with the text that the same rows of ``codes`` stand for, in slices."""
    columns = [_in_one_piece(codes[field.name]) for field in fields]
    lengths = [_lengths(column.dictionary) for column in columns]
    starts = [0]
    if len(record) * sum(pc.max(some).as_py() or 0 for some in lengths) > batch_bytes:
        sizes = np.zeros(len(record), np.int64)
        for some, column in zip(lengths, columns, strict=True):
            sizes += some.take(column.indices).fill_null(0).to_numpy()
        starts = np.flatnonzero(np.diff(sizes.cumsum() // batch_bytes, prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(record)]):
        arrays = record[start:end].columns
        for field, column in zip(fields, columns, strict=True):
            entries = column.dictionary.cast(pa.large_binary()).view(as_large(field.type))
            arrays.append(entries.take(column.indices[start:end]))
        yield pa.RecordBatch.from_arrays(arrays, record.schema.names + [f.name for f in fields])


def _in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    if isinstance(column, pa.Array):
        return column
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
