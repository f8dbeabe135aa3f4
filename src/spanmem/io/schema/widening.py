"""Finds the one type that holds every value of a column that files store in different types."""

from collections.abc import Sequence

import pyarrow as pa

from spanmem.table import types

_is = pa.types
_LISTS = (
    _is.is_list,
    _is.is_large_list,
    _is.is_fixed_size_list,
    _is.is_list_view,
    _is.is_large_list_view,
)
_EXACT_BITS = {pa.float16(): 11, pa.float32(): 24, pa.float64(): 53}
"""The bits of the largest integers that each float holds exactly."""


def is_list(type: pa.DataType) -> bool:
    """Say whether a type is a list, in any of Arrow's layouts. A map is not."""
    return any(test(type) for test in _LISTS)


def widest_field(fields: Sequence[pa.Field], may_be_absent: bool = False) -> pa.Field | None:
    """Return the first field with the `widest` type of all, or None if there is none."""
    type = widest([field.type for field in fields])
    if type is None:
        return None
    nullable = may_be_absent or any(field.nullable for field in fields)
    return fields[0].with_type(type).with_nullable(nullable)


def widest(found: Sequence[pa.DataType]) -> pa.DataType | None:
    """Return the type that all of these convert to without loss, or None if there is none.

    Times take the finest unit, whose range is the shortest, so their conversion can still fail.
    """
    distinct: list[pa.DataType] = []
    for type in found:
        if type not in distinct and not _is.is_null(type):
            distinct.append(type)
    if len(distinct) < 2:
        return distinct[0] if distinct else pa.null()
    if any(map(_is.is_dictionary, distinct)):
        return _widest_dictionary(distinct)
    if any(isinstance(type, pa.BaseExtensionType) for type in distinct):
        return _widest_extension(distinct)
    for test, choose in (
        (types.is_string, lambda _: pa.large_string()),
        (_is_binary, lambda _: pa.large_binary()),
        (types.is_number, _widest_number),
        (_is.is_timestamp, _widest_timestamp),
        (_is.is_date, _finest),
        (_is.is_time, _finest),
        (_is.is_duration, _finest),
        (is_list, _widest_list),
        (_is.is_map, _widest_map),
        (_is.is_struct, _widest_struct),
    ):
        if all(map(test, distinct)):
            return choose(distinct)
    return None


def _is_binary(type: pa.DataType) -> bool:
    return types.is_text(type) and not types.is_string(type)


def _widest_extension(found: list[pa.DataType]) -> pa.DataType | None:
    """Unify JSON or UUIDs with their storage type.

    Other extensions have parameters, such as a shape or a period, that give their values meaning.
    """
    names = {type.extension_name for type in found if isinstance(type, pa.BaseExtensionType)}
    if names not in ({"arrow.json"}, {"arrow.uuid"}):
        return None
    return widest([getattr(type, "storage_type", type) for type in found])


def _widest_dictionary(found: list[pa.DataType]) -> pa.DataType | None:
    if len({_is.is_dictionary(type) and type.ordered for type in found}) > 1:
        return None  # the order would be lost, or made up
    values = widest([type.value_type if _is.is_dictionary(type) else type for type in found])
    if values is None or not all(map(_is.is_dictionary, found)):
        return values
    codes = widest([type.index_type for type in found]) or pa.int64()
    return pa.dictionary(codes, values, found[0].ordered)


def _widest_number(found: list[pa.DataType]) -> pa.DataType | None:
    floats = [type for type in found if _is.is_floating(type)]
    fixed_point = [type for type in found if not _is.is_floating(type)]
    if any(map(_is.is_decimal, fixed_point)):
        return None if floats else _widest_decimal(fixed_point)
    ranges = [types.range_of(type) for type in fixed_point]
    least = min((low for low, _ in ranges), default=0)
    greatest = max((high for _, high in ranges), default=0)
    if floats:
        bits = max(greatest.bit_length(), *(_EXACT_BITS[type] for type in floats))
        return next((type for type, own in _EXACT_BITS.items() if own >= bits), None)
    prefix = "int" if least < 0 else "uint"
    integers = (pa.type_for_alias(f"{prefix}{bits}") for bits in (8, 16, 32, 64))
    return next((type for type in integers if types.range_of(type)[1] >= greatest), None)


def _widest_decimal(found: list[pa.DataType]) -> pa.DataType | None:
    """Return the decimal that holds some decimals and integers."""
    scale = max(map(types.scale_of, found))
    digits = max(types.digits_of(type) - types.scale_of(type) for type in found) + scale
    if digits > 76:
        return None
    return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)


def _finest(found: list[pa.DataType]) -> pa.DataType:
    return min(found, key=types.nanoseconds_per_unit)


def _widest_timestamp(found: list[pa.DataType]) -> pa.DataType | None:
    zones = {type.tz for type in found}
    if len(zones) == 1:
        return _finest(found)
    return None if None in zones else pa.timestamp(_finest(found).unit, "UTC")


def _widest_list(found: list[pa.DataType]) -> pa.DataType | None:
    item = widest_field([type.value_field for type in found])
    if item is None:
        return None
    sizes = {type.list_size if _is.is_fixed_size_list(type) else None for type in found}
    if len(sizes) == 1 and None not in sizes:
        return pa.list_(item, sizes.pop())
    return pa.list_(item) if all(map(_is.is_list, found)) else pa.large_list(item)


def _widest_map(found: list[pa.DataType]) -> pa.DataType | None:
    key = widest_field([type.key_field for type in found])
    item = widest_field([type.item_field for type in found])
    return None if key is None or item is None else pa.map_(key, item)


def _widest_struct(found: list[pa.DataType]) -> pa.DataType | None:
    """Unify structs by their fields' names, if one of them has every field."""
    by_name: dict[str, list[pa.Field]] = {}
    for type in found:
        if len(set(type.names)) < type.num_fields:
            return None
        for field in type:
            by_name.setdefault(field.name, []).append(field)
    if all(type.num_fields < len(by_name) for type in found):
        return None
    fields = [widest_field(own, may_be_absent=len(own) < len(found)) for own in by_name.values()]
    return None if any(field is None for field in fields) else pa.struct(fields)
