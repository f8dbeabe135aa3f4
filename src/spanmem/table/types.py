"""Which types go together, and the type of what they make."""

import numpy as np
import pyarrow as pa

from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, arrow_layout_of, storage_of

MAX_DIGITS = 38
DAY = 86_400 * 10**9
_TICKS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_is = pa.types


def plain(type: pa.DataType) -> pa.DataType:
    """The type of the values that an encoding or an extension stands for."""
    type = storage_of(type)
    if _is.is_dictionary(type):
        return unsized(plain(type.value_type))
    return plain(type.value_type) if _is.is_run_end_encoded(type) else type


def unsized(type: pa.DataType) -> pa.DataType:
    """A type whose nulls take no bytes of text, as those that kernels make do not."""
    return pa.large_binary() if _is.is_fixed_size_binary(type) else type


def is_flat(type: pa.DataType) -> bool:
    return arrow_layout_of(plain(type)) in (
        ArrowLayout.NULL,
        ArrowLayout.BOOLEAN,
        ArrowLayout.FIXED,
        *BYTE_LAYOUTS,
    )


def is_ordered(type: pa.DataType) -> bool:
    return is_flat(type) and not _is.is_interval(plain(type))


def has_category_order(type: pa.DataType) -> bool:
    """Say whether a type is an ordered dictionary of flat values, which sorts by its categories."""
    if not (_is.is_dictionary(type) and type.ordered):
        return False
    return arrow_layout_of(storage_of(type.value_type)) in (
        ArrowLayout.BOOLEAN,
        ArrowLayout.FIXED,
        *BYTE_LAYOUTS,
    )


def is_text(type: pa.DataType) -> bool:
    return arrow_layout_of(type) in BYTE_LAYOUTS


def is_string(type: pa.DataType) -> bool:
    return bool(_is.is_string(type) or _is.is_large_string(type) or _is.is_string_view(type))


def is_fixed_point(type: pa.DataType) -> bool:
    return bool(_is.is_integer(type) or _is.is_decimal(type))


def is_number(type: pa.DataType) -> bool:
    return is_fixed_point(type) or _is.is_floating(type)


def is_date_or_timestamp(type: pa.DataType) -> bool:
    return bool(_is.is_date(type) or _is.is_timestamp(type))


def zone_of(type: pa.DataType) -> str | None:
    return type.tz if _is.is_timestamp(type) else None


def nanoseconds_per_unit(type: pa.DataType) -> int:
    """The nanoseconds in a unit of a date, a time or a duration."""
    if _is.is_date(type):
        return DAY if _is.is_date32(type) else _TICKS["ms"]
    return _TICKS[type.unit]


def scale_of(type: pa.DataType) -> int:
    return int(type.scale) if _is.is_decimal(type) else 0


def digits_of(type: pa.DataType) -> int:
    return int(type.precision) if _is.is_decimal(type) else len(str(range_of(type)[1]))


def range_of(type: pa.DataType) -> tuple[int, int]:
    """The least integer that a type stores, and the greatest."""
    if _is.is_decimal(type):
        return 1 - 10**type.precision, 10**type.precision - 1
    if _is.is_unsigned_integer(type) or _is.is_boolean(type):
        return 0, (1 << type.bit_width) - 1
    return -(1 << type.bit_width - 1), (1 << type.bit_width - 1) - 1


def decimal(digits: int, scale: int) -> pa.DataType:
    if scale > MAX_DIGITS:
        raise TypeError(
            f"the result would have {scale} digits after the point, and {MAX_DIGITS} is the "
            "most; cast to float64, or to fewer digits"
        )
    return pa.decimal128(max(min(digits, MAX_DIGITS), scale, 1), scale)


def factor(type: pa.DataType, finer: pa.DataType) -> int:
    """What turns one's stored integers into the other's."""
    if _is.is_temporal(type) and not _is.is_interval(type):
        return nanoseconds_per_unit(type) // nanoseconds_per_unit(finer)
    return int(10 ** (scale_of(finer) - scale_of(type)))


def common(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The plain type in which two plain types are compared; None if they cannot be."""
    if a == b or _is.is_null(b):
        return a
    if _is.is_null(a):
        return b
    if is_text(a) and is_text(b):
        return a if is_string(a) and is_string(b) else pa.large_binary()
    if is_number(a) and is_number(b):
        return _common_number(a, b)
    if is_date_or_timestamp(a) and is_date_or_timestamp(b):
        if bool(zone_of(a)) != bool(zone_of(b)):
            return None
        if _is.is_date(a) != _is.is_date(b):
            return b if _is.is_date(a) else a
        return min(a, b, key=nanoseconds_per_unit)
    alike = any(test(a) and test(b) for test in (_is.is_duration, _is.is_time))
    return min(a, b, key=nanoseconds_per_unit) if alike else None


def _common_number(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if _is.is_floating(a) or _is.is_floating(b):
        narrow = all(_is.is_floating(type) and type.bit_width < 64 for type in (a, b))
        return pa.float32() if narrow else pa.float64()
    if _is.is_integer(a) and _is.is_integer(b):
        both = np.promote_types(str(a), str(b))
        return pa.decimal128(20, 0) if both.kind == "f" else pa.from_numpy_dtype(both)
    scale = max(scale_of(a), scale_of(b))
    return decimal(max(digits_of(type) - scale_of(type) for type in (a, b)) + scale, scale)


def hashed_as(type: pa.DataType) -> object:
    """Equal for types in which equal values have equal hashes."""
    type = plain(type)
    if _is.is_decimal(type):
        return "decimal", type.scale
    if _is.is_temporal(type) and not _is.is_interval(type):
        return "time", nanoseconds_per_unit(type)
    families = {"integer": _is.is_integer, "float": _is.is_floating, "text": is_text}
    return next((name for name, test in families.items() if test(type)), type)
