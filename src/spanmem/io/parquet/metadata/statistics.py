"""Finds what the statistics in a Parquet footer prove about a column's values.

Only what parquet.thrift allows a reader to trust is used:

- ``min_value`` and ``max_value`` count only if the file says that they follow the type's order.
- The older ``min`` and ``max`` were found by signed comparison. That is right for signed numbers,
  and wrong for unsigned ones, for text, and for decimals that are stored as bytes.
- Bounds leave NaNs out, a bound that is NaN means nothing, and a zero may have either sign.
- A bound of a text may be cut short, even inside a character, so it is compared as bytes.
- 96-bit timestamps have no order.

Bounds are also dropped where they contradict each other, or their writer is known to be wrong.
"""

import json
import re
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import pyarrow as pa

from spanmem.io.parquet.metadata.footer import ParquetFooter
from spanmem.io.parquet.thrift.reader import bytes_of
from spanmem.io.predicates.literals import Exact
from spanmem.io.predicates.zone_map import ALL_NULL, ColumnStatistics, ZoneMap
from spanmem.table import types

_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_FORMATS = {"BOOLEAN": "<?", "INT32": "<i", "INT64": "<q", "FLOAT": "<f", "DOUBLE": "<d"}
_FIELDS = ("num_values", "null_count", "min_value", "max_value", "min", "max")

_Decoder = Callable[[bytes], Any]


def zone_map_of(footer: ParquetFooter, column: int) -> ZoneMap:
    """Return `statistics_of` a column as a zone map, which is kept with the footer."""

    def make() -> ZoneMap:
        scale = types.scale_of(types.plain(footer.schema.field(column).type))
        return ZoneMap.of(statistics_of(footer, column), 10 ** max(scale, 0))

    return footer.derived(("zone map", column), make)


def statistics_of(footer: ParquetFooter, column: int) -> list[ColumnStatistics]:
    """Return what is known of a column of the footer's schema, in each row group."""
    stored = footer.schema.field(column).type
    type = types.plain(stored)
    writer = footer.created_by
    if pa.types.is_nested(type) or (pa.types.is_dictionary(stored) and not _is_new_arrow(writer)):
        return [ColumnStatistics()] * len(footer.rows)
    number = footer.leaves_of[column][0]
    leaf = footer.leaves[number]
    decode = _decoder(leaf, type, writer)
    trusts_new = footer.has_type_order[number]
    trusts_old = leaf.physical_type in _FORMATS and not pa.types.is_unsigned_integer(type)
    found = []
    fields = (footer.chunks[name][:, number].tolist() for name in _FIELDS)
    for values, nulls, *binaries in zip(*fields, strict=True):
        low, high, old_low, old_high = (bytes_of(footer.message, binary) for binary in binaries)
        if nulls == values:
            found.append(ColumnStatistics() if low or high or old_low or old_high else ALL_NULL)
            continue
        stated = {
            _bounds(decode, low, high) if trusts_new else None,
            _bounds(decode, old_low, old_high) if trusts_old else None,
        } - {None}
        # The new and the old bounds must not contradict each other.
        bounds = stated.pop() if len(stated) == 1 else None
        found.append(
            ColumnStatistics(
                bounds, may_have_nulls=nulls != 0, may_have_nans=pa.types.is_floating(type)
            )
        )
    return found


def _is_new_arrow(writer: str) -> bool:
    """Say whether the writer is Arrow 12 or later.

    For a dictionary array, earlier versions and arrow2 counted the wrong values and nulls.
    """
    found = re.match(r"parquet-cpp-arrow version (\d+)", writer)
    return found is not None and int(found[1]) >= 12


def _bounds(
    decode: _Decoder | None, low: bytes | None, high: bytes | None
) -> tuple[Exact, Exact] | None:
    """Decode a pair of bounds, or return None if either is missing, malformed or out of order."""
    if decode is None or low is None or high is None:
        return None
    try:
        bounds = decode(low), decode(high)
    except struct.error:
        return None
    return bounds if bounds[0] <= bounds[1] else None  # which a NaN fails too


def _decoder(leaf: Any, type: pa.DataType, writer: str) -> _Decoder | None:
    """Return the function that makes an `Exact` of a bound, or None if bounds are of no use."""
    struct_format = _FORMATS.get(leaf.physical_type)
    if struct_format is not None:
        unit = _unit_of(leaf, type)
        struct_format = (
            struct_format.upper() if pa.types.is_unsigned_integer(type) else struct_format
        )
        return None if unit is None else lambda raw: struct.unpack(struct_format, raw)[0] * unit
    if pa.types.is_decimal(type):
        if writer.startswith("parquet-cpp version"):  # which compared each byte as signed
            return None
        unit = Fraction(10) ** -type.scale
        return lambda raw: int.from_bytes(raw, "big", signed=True) * unit
    is_ordered = types.is_text(type) and leaf.logical_type.type in ("NONE", "STRING", "UUID")
    return bytes if is_ordered else None


def _unit_of(leaf: Any, type: pa.DataType) -> int | Fraction | None:
    """Return what a stored 1 stands for."""
    if pa.types.is_decimal(type):
        return Fraction(10) ** -int(type.scale)
    if pa.types.is_timestamp(type) or pa.types.is_time(type):
        return _NANOSECONDS.get(json.loads(leaf.logical_type.to_json()).get("timeUnit"))
    if pa.types.is_date32(type) or pa.types.is_duration(type):
        return types.nanoseconds_per_unit(type)
    return 1 if types.is_number(type) or pa.types.is_boolean(type) else None
