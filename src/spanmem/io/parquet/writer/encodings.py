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
_MIN_ROWS = 1 << 15  # to repay the sampling
_SAMPLE_ROWS = 4096
_FEW_ENTRIES, _MAX_ENTRIES = 256, 100_000
_DELTA_RANGE_FACTOR = 8  # deltas may take three bits more than codes, since they need no dictionary
_OTHER_SAMPLED_TYPES = (pa.float32(), pa.float64(), pa.large_string(), pa.large_binary())


class EncodingChooser:
    """Chooses the writer's options for each file, from any thread.

    Files that are ``alike`` share one choice, since sampling holds the interpreter's lock.
    """

    def __init__(self, alike: bool) -> None:
        self._alike = alike
        self._lock = threading.Lock()
        self._options = WRITER_OPTIONS

    def options_for(self, rows: pa.Table) -> dict[str, Any]:
        """Return the options for a file whose first row group is ``rows``."""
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
    """Return the keywords of a ``ParquetWriter`` for rows like these."""
    options: dict[str, Any] = dict(WRITER_OPTIONS)
    names = rows.column_names
    # pyarrow names the leaves of nested columns by paths with dots.
    flat = not any(t.num_fields or isinstance(t, pa.BaseExtensionType) for t in rows.schema.types)
    if len(rows) < _MIN_ROWS or not flat or len(set(names)) < len(names):
        return options
    sampled_rows = np.sort(np.random.default_rng(0).choice(len(rows), _SAMPLE_ROWS, replace=False))
    chosen = {name: _encoding(rows[name], sampled_rows) for name in names}
    options["use_dictionary"] = [name for name in names if chosen[name] is None]
    options["column_encoding"] = {name: chosen[name] for name in names if chosen[name]}
    return options


def without_deltas(options: dict[str, Any]) -> dict[str, Any]:
    """Replace delta encoding by dictionaries, since fastparquet misreads pyarrow's deltas."""
    if "column_encoding" not in options:
        return options
    plain = {name: kind for name, kind in options["column_encoding"].items() if kind == "PLAIN"}
    others = [name for name in options["column_encoding"] if name not in plain]
    return options | {
        "column_encoding": plain,
        "use_dictionary": options["use_dictionary"] + others,
    }


def _encoding(column: pa.ChunkedArray, sampled_rows: Ints) -> str | None:
    """Return the name of the best encoding for a column, or None for a dictionary."""
    is_integer = _is_stored_as_integer(column.type)
    if not (is_integer or column.type in _OTHER_SAMPLED_TYPES):
        return None
    sample = _take(column, sampled_rows).drop_null()
    if not len(sample):
        return None
    entries = _estimate_distinct(sample, is_integer)
    if entries > _MAX_ENTRIES:
        return "DELTA_BINARY_PACKED" if is_integer else "PLAIN"
    if not is_integer or entries <= _FEW_ENTRIES:
        return None
    first_values = _take(column, np.arange(_SAMPLE_ROWS)).drop_null()
    deltas = np.diff(_words(first_values).astype(float))
    has_small_deltas = len(deltas) and np.ptp(deltas) <= _DELTA_RANGE_FACTOR * entries
    return "DELTA_BINARY_PACKED" if has_small_deltas else None


def _is_stored_as_integer(type: pa.DataType) -> bool:
    kinds = pa.types
    tests = kinds.is_integer, kinds.is_date, kinds.is_time, kinds.is_timestamp, kinds.is_duration
    return any(test(type) for test in tests) or (kinds.is_decimal(type) and type.precision <= 18)


def _estimate_distinct(sample: pa.Array, is_integer: bool) -> float:
    """Return Chao's estimate of a column's distinct values, from those sampled once and twice."""
    if is_integer:
        _, counts = np.unique(_words(sample), return_counts=True)
    else:
        found = pc.value_counts(sample).field(1)
        counts = np.frombuffer(found.buffers()[1], np.int64, len(found))
    once = int(np.count_nonzero(counts == 1))
    twice = int(np.count_nonzero(counts == 2))
    return len(counts) + once * (once - 1) / (2 * twice + 2)


def _words(values: pa.Array) -> Any:
    """View fixed-width values as NumPy integers. A wide decimal gives its lowest word."""
    width = values.type.byte_width
    nbytes = (values.offset + len(values)) * width
    data = np.frombuffer(values.buffers()[1] or b"", np.uint8, nbytes)
    words = data.view(f"i{min(width, 8)}")[:: max(width // 8, 1)]
    return words[values.offset :]


def _take(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """Take sorted rows chunk by chunk, since pyarrow would first join all the chunks."""
    start, parts = 0, []
    for chunk in column.chunks:
        own = rows[(rows >= start) & (rows < start + len(chunk))] - start
        # Not through pa.array, which imports pandas.
        indices = pa.Array.from_buffers(pa.int64(), len(own), [None, pa.py_buffer(own)])
        parts.append(chunk.take(indices))
        start += len(chunk)
    return pa.concat_arrays(parts)
