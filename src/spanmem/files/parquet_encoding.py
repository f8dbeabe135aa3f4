"""Chooses how pyarrow stores each column of a file, from a sample of its first rows.

Left to itself it builds a dictionary for every column of every row group, and gives up on one only
at a mebibyte. For ids and prices, deltas are five times faster and half the size.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.table.form import Ints

_LEAST_ROWS = 1 << 15  # to repay the sampling
_SAMPLE_ROWS = 4096
_MOST_ENTRIES = 100_000
_SPARE_BITS = 2  # that deltas may take beyond a dictionary's codes


def options_for(rows: pa.Table) -> dict[str, Any]:
    """Keywords for a ``ParquetWriter``."""
    options: dict[str, Any] = {"write_page_checksum": True, "store_decimal_as_integer": True}
    names = rows.column_names
    # pyarrow names the leaves of nested columns by paths with dots.
    flat = not any(t.num_fields or isinstance(t, pa.BaseExtensionType) for t in rows.schema.types)
    if len(rows) < _LEAST_ROWS or not flat or len(set(names)) < len(names):
        return options
    picks = np.sort(np.random.default_rng(0).choice(len(rows), _SAMPLE_ROWS, replace=False))
    chosen = {name: _encoding(rows[name], picks) for name in names}
    options["use_dictionary"] = [name for name in names if chosen[name] is None]
    options["column_encoding"] = {name: chosen[name] for name in names if chosen[name]}
    return options


def _encoding(column: pa.ChunkedArray, picks: Ints) -> str | None:
    """None for a dictionary."""
    kinds, type = pa.types, column.type
    tests = kinds.is_integer, kinds.is_date, kinds.is_time, kinds.is_timestamp, kinds.is_duration
    whole = any(test(type) for test in tests) or (kinds.is_decimal(type) and type.precision <= 18)
    if not (whole or type in (pa.float32(), pa.float64(), pa.large_string(), pa.large_binary())):
        return None
    sample = _take(column, picks).drop_null()
    if not len(sample):
        return None
    if whole:
        words = np.frombuffer(sample.buffers()[1], f"i{min(type.byte_width, 8)}")
        words = words[:: max(type.byte_width // 8, 1)][sample.offset :][: len(sample)]
        counts = np.unique(words, return_counts=True)[1]
    else:
        found = pc.value_counts(sample).field(1)
        counts = np.frombuffer(found.buffers()[1], np.int64, len(found))
    # Chao's estimate, from the values that were seen once and twice.
    once, twice = (int(np.count_nonzero(counts == times)) for times in (1, 2))
    entries = len(counts) + once * (once - 1) / (2 * twice + 2)
    if not whole:
        return "PLAIN" if entries > _MOST_ENTRIES else None
    dense = math.log2(int(words.max()) - int(words.min()) + 1) <= math.log2(entries) + _SPARE_BITS
    return "DELTA_BINARY_PACKED" if entries > _MOST_ENTRIES or (dense and entries > 256) else None


def _take(column: pa.ChunkedArray, picks: Ints) -> pa.Array:
    """Chunk by chunk, since pyarrow would first join them all."""
    start, parts = 0, []
    for chunk in column.chunks:
        own = picks[(picks >= start) & (picks < start + len(chunk))] - start
        # Not through pa.array, which imports pandas.
        parts.append(
            chunk.take(pa.Array.from_buffers(pa.int64(), len(own), [None, pa.py_buffer(own)]))
        )
        start += len(chunk)
    return pa.concat_arrays(parts)
