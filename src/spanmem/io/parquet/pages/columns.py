"""Describes the columns that the page kernels can handle, and names Parquet's enumerations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.table.layout import as_large

BITS, LITTLE_ENDIAN, BIG_ENDIAN, TEXT = range(4)
"""The kinds of stored value."""
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, DELTA_BINARY_PACKED, RLE_DICTIONARY = 0, 2, 3, 5, 8

_SIZES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class PageColumn:
    """A flat column that the page kernels can decode and encode.

    A value has ``size`` bytes as stored, and ``width`` in Arrow. Text has a large ``type``.
    """

    name: str
    type: pa.DataType
    leaf: int
    optional: bool
    kind: int
    size: int
    width: int


def flat_columns(metadata: Any, names: Sequence[str]) -> list[PageColumn] | None:
    """Describe the named columns of a file, or return None unless the kernels can handle all."""
    stored: pq.ParquetSchema = metadata.schema
    schema = stored.to_arrow_schema()
    leaves = [stored.column(i) for i in range(metadata.num_columns)]
    numbers = {leaf.path: i for i, leaf in enumerate(leaves)}
    fields = set(schema.names)
    if len(numbers) < len(leaves) or len(fields) < len(schema):
        return None
    columns = []
    for name in names:
        if name not in numbers or name not in fields:
            return None
        leaf, type = leaves[numbers[name]], schema.field(name).type
        if leaf.max_repetition_level or not (storage := _storage(leaf, type)):
            return None
        type = as_large(type) or type
        columns.append(
            PageColumn(name, type, numbers[name], leaf.max_definition_level > 0, *storage)
        )
    return columns


def _storage(leaf: Any, type: pa.DataType) -> tuple[int, int, int] | None:
    """Return a leaf's kind, size and width, if Arrow's value is the stored one, cut or widened."""
    kinds, size = pa.types, _SIZES.get(leaf.physical_type)
    if isinstance(type, pa.BaseExtensionType):
        return None
    if leaf.physical_type == "BYTE_ARRAY":
        return (TEXT, 0, 8) if as_large(type) else None
    if kinds.is_boolean(type):
        return BITS, 0, 1
    if kinds.is_decimal(type):
        kind = LITTLE_ENDIAN if size else BIG_ENDIAN
        size = size or leaf.length
        return (kind, size, type.byte_width) if 0 < size <= type.byte_width <= 16 else None
    if kinds.is_timestamp(type) or kinds.is_time(type):
        same = f"timeUnit={_UNITS.get(type.unit)}" in str(leaf.logical_type)
    else:
        tests = kinds.is_integer, kinds.is_floating, kinds.is_date32, kinds.is_duration
        same = any(test(type) for test in tests)
    fits = same and size and type.byte_width <= size
    return (LITTLE_ENDIAN, size, type.byte_width) if fits and size else None
