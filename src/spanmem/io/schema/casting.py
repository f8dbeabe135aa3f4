"""Converts an array to another type, and raises rather than change a value.

Arrow's safe casts still round a float64 to a float32, cut a timestamp to its date, turn 2 into
true, and drop the fields of a struct.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.schema.widening import is_list
from spanmem.table import types

_is = pa.types


def convert(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Return the same values in ``type``, or raise a `pyarrow.ArrowException`.

    Text is parsed. A struct's fields are matched by name, and those that it lacks are null.
    """
    if array.type == type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), type)
    if isinstance(type, pa.BaseExtensionType):
        return type.wrap_array(convert(array, type.storage_type))
    if isinstance(array.type, pa.BaseExtensionType):
        return convert(array.storage, type)
    if _is.is_dictionary(type):
        return _to_dictionary(array, type)
    if _is.is_dictionary(array.type):
        entries = _without_views(array.dictionary)
        return convert(entries.take(array.indices), type)
    if _is.is_struct(array.type) and _is.is_struct(type):
        return _to_struct(array, type)
    if all(is_list(each) or _is.is_map(each) for each in (array.type, type)):
        return _to_list(array, type)
    if _is.is_nested(array.type) or _is.is_nested(type):
        raise pa.ArrowInvalid(f"{array.type} and {type} have different shapes")
    return _to_flat(_without_views(array), type)


def convert_field(array: pa.Array, field: pa.Field, absent: int = 0) -> pa.Array:
    """Convert to a field's type, and check that it allows all nulls but ``absent`` ones."""
    if array.null_count > absent and not field.nullable:
        raise pa.ArrowInvalid(f"{field.name!r} has nulls, but is declared not null")
    return convert(array, field.type)


def _without_views(array: pa.Array) -> pa.Array:
    if _is.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if _is.is_binary_view(array.type) else array


def _to_dictionary(array: pa.Array, type: pa.DataType) -> pa.Array:
    is_coded = _is.is_dictionary(array.type)
    if type.ordered and not is_coded:
        raise pa.ArrowInvalid("its values have no stored order")
    if is_coded and types.is_text(array.type.value_type) and types.is_text(type.value_type):
        coded = array
    else:
        coded = _without_views(convert(array, type.value_type)).dictionary_encode()
    codes, entries = coded.indices.cast(type.index_type), convert(coded.dictionary, type.value_type)
    return pa.DictionaryArray.from_arrays(codes, entries, ordered=type.ordered)


def _to_struct(array: pa.StructArray, type: pa.DataType) -> pa.Array:
    children = dict(zip(array.type.names, array.flatten(), strict=True))
    if lost := children.keys() - set(type.names):
        raise pa.ArrowInvalid(f"its field {min(lost)!r} would be lost")
    converted = [
        convert_field(children.get(field.name, pa.nulls(len(array))), field, array.null_count)
        for field in type
    ]
    return pa.StructArray.from_arrays(converted, fields=list(type), mask=_mask_of(array))


def _to_list(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Convert between lists of any layout, and maps."""
    if _is.is_map(array.type):
        array = array.view(pa.list_(array.type.field(0)))
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = pa.array(np.concatenate([[0], lengths.cumsum(dtype=np.int64)]))
    items, mask = array.flatten(), _mask_of(array)
    if _is.is_map(type):
        if not _is.is_struct(items.type) or items.type.num_fields != 2:
            raise pa.ArrowInvalid("its items are not pairs")
        keys, values = map(convert_field, items.flatten(), (type.key_field, type.item_field))
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), keys, values, type, mask=mask)
    items = convert_field(items, type.value_field)
    if _is.is_list(type):
        return pa.ListArray.from_arrays(offsets.cast(pa.int32()), items, type, mask=mask)
    large = pa.large_list(type.value_field)
    return pa.LargeListArray.from_arrays(offsets, items, large, mask=mask).cast(type)


def _mask_of(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def _to_flat(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast between flat types, and check by casting back that no value has changed."""
    source = array.type
    if types.is_date_or_timestamp(source) and types.is_date_or_timestamp(type):
        if bool(types.zone_of(source)) != bool(types.zone_of(type)):
            raise pa.ArrowInvalid("only one of the two has a time zone")
    elif (
        _is.is_temporal(source)
        and _is.is_temporal(type)
        and _is.is_time(source) != _is.is_time(type)
    ):
        raise pa.ArrowInvalid("they are different kinds of time")
    converted = _cast(array, type)
    if types.is_text(source):
        changed = _rounded_integers(array, converted)
    elif types.is_text(type):
        return converted
    else:
        back = _cast(converted, source)
        if _is.is_floating(source):
            array, back = array.cast(pa.float64()), back.cast(pa.float64())
            changed = pc.and_(pc.not_equal(array, back), pc.invert(pc.is_nan(array)))
        else:
            changed = pc.not_equal(array, back)
    if changed is not None and changed.true_count:
        raise pa.ArrowInvalid(f"the value {array.filter(changed)[0]} would change")
    return converted


def _cast(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast safely, but judge by the values where Arrow would refuse by the types alone."""
    if _is.is_integer(array.type) and _is.is_decimal(type):
        array = array.cast(pa.decimal128(20, 0))
    return array.cast(type, safe=not (_is.is_integer(array.type) and _is.is_floating(type)))


def _rounded_integers(texts: pa.Array, parsed: pa.Array) -> pa.Array | None:
    """Mark the whole numbers that were parsed into floats too coarse for their last digit."""
    if not _is.is_floating(parsed.type):
        return None
    limit = 2.0 ** (np.finfo(parsed.type.to_pandas_dtype()).nmant + 1)
    is_large = pc.greater_equal(pc.abs(parsed.cast(pa.float64())), limit)
    return pc.and_(is_large, pc.match_substring_regex(texts, r"^[-+]?\d+$"))
