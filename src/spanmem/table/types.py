"""Says which Arrow types go together, and the type in which they are compared."""

import numpy as np
import pyarrow as pa

from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, arrow_layout_of, storage_of

MAX_DIGITS = 38
"""The precision of decimal arithmetic, which is done in 128 bits."""
DAY = 86_400 * 10**9
"""The nanoseconds in a day."""
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_VALUE_LAYOUTS = (ArrowLayout.BOOLEAN, ArrowLayout.FIXED, *BYTE_LAYOUTS)
_FLAT_LAYOUTS = (ArrowLayout.NULL, *_VALUE_LAYOUTS)


def plain(type: pa.DataType) -> pa.DataType:
    """Return the type of the values that an encoding or an extension stands for."""
    type = storage_of(type)
    if pa.types.is_dictionary(type):
        return unsized(plain(type.value_type))
    if pa.types.is_run_end_encoded(type):
        return plain(type.value_type)
    return type


def unsized(type: pa.DataType) -> pa.DataType:
    """Turn fixed-size binary into large binary, and pass other types unchanged.

    A null that a kernel makes takes no bytes of text, which a fixed size does not allow.
    """
    return pa.large_binary() if pa.types.is_fixed_size_binary(type) else type


def is_flat(type: pa.DataType) -> bool:
    """Say whether a type's values are not nested, so that a `FlatColumn` can hold them."""
    return arrow_layout_of(plain(type)) in _FLAT_LAYOUTS


def is_ordered(type: pa.DataType) -> bool:
    """Say whether a type's values can be sorted."""
    return is_flat(type) and not pa.types.is_interval(plain(type))


def has_category_order(type: pa.DataType) -> bool:
    """Say whether a type is an ordered dictionary of flat values, which sorts by its categories."""
    if not (pa.types.is_dictionary(type) and type.ordered):
        return False
    return arrow_layout_of(storage_of(type.value_type)) in _VALUE_LAYOUTS


def is_text(type: pa.DataType) -> bool:
    """Say whether a type is any kind of string or binary."""
    return arrow_layout_of(type) in BYTE_LAYOUTS


def is_string(type: pa.DataType) -> bool:
    """Say whether a type is text in UTF-8."""
    return bool(
        pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type)
    )


def is_fixed_point(type: pa.DataType) -> bool:
    """Say whether a type is an integer or a decimal."""
    return bool(pa.types.is_integer(type) or pa.types.is_decimal(type))


def is_number(type: pa.DataType) -> bool:
    return is_fixed_point(type) or pa.types.is_floating(type)


def is_date_or_timestamp(type: pa.DataType) -> bool:
    return bool(pa.types.is_date(type) or pa.types.is_timestamp(type))


def has_time_unit(type: pa.DataType) -> bool:
    """Say whether a type counts units of time: a date, a time, a timestamp or a duration."""
    return bool(pa.types.is_temporal(type) and not pa.types.is_interval(type))


def zone_of(type: pa.DataType) -> str | None:
    """Return a timestamp's time zone; None for one with no zone, and for other types."""
    return type.tz if pa.types.is_timestamp(type) else None


def nanoseconds_per_unit(type: pa.DataType) -> int:
    """Return the length of the unit of a type that `has_time_unit`."""
    if pa.types.is_date(type):
        return DAY if pa.types.is_date32(type) else _NANOSECONDS["ms"]
    return _NANOSECONDS[type.unit]


def scale_of(type: pa.DataType) -> int:
    """Return a decimal's digits after the point; 0 for other types."""
    return int(type.scale) if pa.types.is_decimal(type) else 0


def digits_of(type: pa.DataType) -> int:
    """Return the most digits that a decimal or an integer can have."""
    if pa.types.is_decimal(type):
        return int(type.precision)
    _, greatest = range_of(type)
    return len(str(greatest))


def range_of(type: pa.DataType) -> tuple[int, int]:
    """Return the least integer that a type stores, and the greatest."""
    if pa.types.is_decimal(type):
        return 1 - 10**type.precision, 10**type.precision - 1
    if pa.types.is_unsigned_integer(type) or pa.types.is_boolean(type):
        return 0, (1 << type.bit_width) - 1
    half = 1 << (type.bit_width - 1)
    return -half, half - 1


def decimal(digits: int, scale: int) -> pa.DataType:
    """Return the decimal type of a result, with its digits limited to `MAX_DIGITS`."""
    if scale > MAX_DIGITS:
        raise TypeError(
            f"the result would have {scale} digits after the point, and {MAX_DIGITS} is the "
            "most; cast to float64, or to fewer digits"
        )
    return pa.decimal128(max(min(digits, MAX_DIGITS), scale, 1), scale)


def factor(type: pa.DataType, finer: pa.DataType) -> int:
    """Return what a type's stored integers are multiplied by to become those of a finer one."""
    if has_time_unit(type):
        return nanoseconds_per_unit(type) // nanoseconds_per_unit(finer)
    return int(10 ** (scale_of(finer) - scale_of(type)))


def common(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Return the plain type in which two plain types are compared; None if they cannot be."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if is_text(a) and is_text(b):
        return a if is_string(a) and is_string(b) else pa.large_binary()
    if is_number(a) and is_number(b):
        return _common_number(a, b)
    if is_date_or_timestamp(a) and is_date_or_timestamp(b):
        if bool(zone_of(a)) != bool(zone_of(b)):
            return None
        if pa.types.is_date(a) != pa.types.is_date(b):
            return b if pa.types.is_date(a) else a
        return min(a, b, key=nanoseconds_per_unit)
    if any(test(a) and test(b) for test in (pa.types.is_duration, pa.types.is_time)):
        return min(a, b, key=nanoseconds_per_unit)
    return None


def _common_number(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if pa.types.is_floating(a) or pa.types.is_floating(b):
        are_narrow = all(pa.types.is_floating(type) and type.bit_width < 64 for type in (a, b))
        return pa.float32() if are_narrow else pa.float64()
    if pa.types.is_integer(a) and pa.types.is_integer(b):
        promoted = np.promote_types(str(a), str(b))
        if promoted.kind == "f":  # No integer holds both uint64 and a signed type.
            return pa.decimal128(20, 0)
        return pa.from_numpy_dtype(promoted)
    scale = max(scale_of(a), scale_of(b))
    whole_digits = max(digits_of(type) - scale_of(type) for type in (a, b))
    return decimal(whole_digits + scale, scale)


def hashed_as(type: pa.DataType) -> object:
    """Return a value that is equal for two types if equal values of them have equal hashes."""
    type = plain(type)
    if pa.types.is_decimal(type):
        return "decimal", type.scale
    if has_time_unit(type):
        return "time", nanoseconds_per_unit(type)
    if pa.types.is_integer(type):
        return "integer"
    if pa.types.is_floating(type):
        return "float"
    return "text" if is_text(type) else type
