"""Chooses how each column is stored, from a sample of the first rows written.

Otherwise a dictionary is built for every column of every row group, and given up only at a
mebibyte. For ids and prices, deltas are five times faster and half the size.
"""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.table.layout import Ints

WRITER_OPTIONS = {"write_page_checksum": True, "store_decimal_as_integer": True}
_LEAST_ROWS = 1 << 15  # to repay the sampling
_SAMPLE_ROWS = 4096
_FEW_ENTRIES, _MOST_ENTRIES = 256, 100_000
_SPARE = 8  # deltas may take three bits more than codes, since they need no dictionary


class EncodingChooser:
    """Files that are ``alike`` share one choice, since sampling holds the interpreter's lock."""

    def __init__(self, alike: bool) -> None:
        self._alike, self._lock, self._options = alike, threading.Lock(), WRITER_OPTIONS

    def options_for(self, rows: pa.Table) -> dict[str, Any]:
        with self._lock:
            if self._options == WRITER_OPTIONS or not self._alike:
                self._options = options_for(rows)
            return self._options


def empty_file(schema: pa.Schema, metadata: Mapping[Any, Any], **options: Any) -> bytes:
    """Return a Parquet file with no rows, and with key-value ``metadata`` in its footer."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, **(WRITER_OPTIONS | options)) as writer:
        writer.add_key_value_metadata(metadata)
    return bytes(sink.getvalue())


def options_for(rows: pa.Table) -> dict[str, Any]:
    """Keywords for a ``ParquetWriter``."""
    options: dict[str, Any] = dict(WRITER_OPTIONS)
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


def without_deltas(options: dict[str, Any]) -> dict[str, Any]:
    """For pyarrow's writer, whose deltas fastparquet misreads."""
    if "column_encoding" not in options:
        return options
    plain = {name: kind for name, kind in options["column_encoding"].items() if kind == "PLAIN"}
    others = [name for name in options["column_encoding"] if name not in plain]
    return options | {
        "column_encoding": plain,
        "use_dictionary": options["use_dictionary"] + others,
    }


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
        counts = np.unique(_words(sample), return_counts=True)[1]
    else:
        found = pc.value_counts(sample).field(1)
        counts = np.frombuffer(found.buffers()[1], np.int64, len(found))
    # Chao's estimate, from the values that were seen once and twice.
    once, twice = (int(np.count_nonzero(counts == times)) for times in (1, 2))
    entries = len(counts) + once * (once - 1) / (2 * twice + 2)
    if not whole:
        return "PLAIN" if entries > _MOST_ENTRIES else None
    steps = np.diff(_words(_take(column, np.arange(_SAMPLE_ROWS)).drop_null()).astype(float))
    close = entries > _FEW_ENTRIES and len(steps) and np.ptp(steps) <= _SPARE * entries
    return "DELTA_BINARY_PACKED" if close or entries > _MOST_ENTRIES else None


def _words(values: pa.Array) -> Any:
    """Of a wide decimal, the lowest."""
    width = values.type.byte_width
    words = np.frombuffer(
        values.buffers()[1] or b"", np.uint8, (values.offset + len(values)) * width
    )
    return words.view(f"i{min(width, 8)}")[:: max(width // 8, 1)][values.offset :]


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
