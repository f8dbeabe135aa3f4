"""What a row group's statistics prove about its values.

pyarrow's own pruning takes a float's bounds to cover NaN, which they leave out, and so loses rows.
"""

import json
import math
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.files.predicate import Facts, is_value

_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def facts_of(group: Any, leaves: dict[int, pa.Field]) -> Facts:
    """``leaves`` has flat columns, by their place among the file's leaf columns."""
    found = (_cases(group.column(leaf), field) for leaf, field in leaves.items())
    return [cases for cases in found if cases]


def _cases(chunk: Any, field: pa.Field) -> list[pc.Expression]:
    if (statistics := chunk.statistics) is None:
        return []
    column = pc.field(field.name)
    nulls = statistics.null_count if statistics.has_null_count else None
    if nulls == chunk.num_values:
        return [column.is_null()]
    try:
        bounds = _bounds(statistics, field.type) if statistics.has_min_max else None
        low, high = (pa.scalar(bound, field.type) for bound in bounds or ())
    except (ValueError, TypeError, OverflowError):  # none, or text that was cut inside a character
        return []
    cases = [(column >= low) & (column <= high)]
    if nulls != 0:
        cases.append(column.is_null())
    if pa.types.is_floating(field.type):
        cases.append(is_value(field.name, pa.scalar(math.nan, field.type)))
    return cases


def _bounds(statistics: Any, type: pa.DataType) -> tuple[Any, ...] | None:
    raw = statistics.min_raw, statistics.max_raw
    if type in (pa.float32(), pa.float64()):
        return None if any(map(math.isnan, raw)) else raw
    if pa.types.is_decimal(type):
        whole = (int.from_bytes(n, signed=True) if isinstance(n, bytes) else n for n in raw)
        return tuple(Decimal(f"{n}e{-type.scale}") for n in whole)
    if pa.types.is_timestamp(type) or pa.types.is_time(type):
        unit = json.loads(statistics.logical_type.to_json()).get("timeUnit")
        return raw if _UNITS.get(unit) == type.unit else None
    if type in (pa.date32(), pa.bool_(), pa.large_binary()):
        return raw
    if pa.types.is_integer(type) or type == pa.large_string():
        return statistics.min, statistics.max
    return None
