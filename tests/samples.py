"""Random Arrow arrays of every type, with nulls, and with offsets into their buffers."""

import numpy as np
import pyarrow as pa

FLAT = [
    pa.null(),
    pa.bool_(),
    *(pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    pa.float16(),
    pa.float32(),
    pa.float64(),
    pa.decimal32(7, 2),
    pa.decimal64(15, 2),
    pa.decimal128(18, 3),
    pa.decimal256(9, 1),
    pa.decimal128(38, 4),
    pa.decimal256(76, 0),
    pa.date32(),
    pa.time32("s"),
    pa.time64("us"),
    pa.timestamp("us", "UTC"),
    pa.duration("ms"),
    pa.month_day_nano_interval(),
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
    pa.binary(3),
    pa.uuid(),
    pa.dictionary(pa.int8(), pa.string()),
    pa.dictionary(pa.uint32(), pa.float64(), ordered=True),
    pa.run_end_encoded(pa.int16(), pa.string()),
    pa.run_end_encoded(pa.int64(), pa.int32()),
]


def _fields(types):
    return [pa.field(f"f{i}", type) for i, type in enumerate(types)]


WRAPPERS = [
    pa.list_,
    pa.large_list,
    pa.list_view,
    pa.large_list_view,
    lambda inner: pa.list_(inner, 2),
    lambda inner: pa.map_(pa.int32(), inner),
    lambda inner: pa.struct(_fields([inner, pa.string()])),
    lambda inner: pa.sparse_union(_fields([inner, pa.int16()]), [3, 1]),
    lambda inner: pa.dense_union(_fields([pa.string(), inner]), [5, 2]),
]
NESTED = [
    *(wrap(inner) for wrap in WRAPPERS for inner in (pa.int64(), pa.string_view())),
    pa.struct([]),
    pa.list_(pa.null()),
    pa.list_(pa.decimal256(50, 1)),
    pa.list_view(pa.decimal128(12, 2)),
    pa.list_(pa.list_(pa.list_(pa.bool_()))),
    pa.list_(pa.dictionary(pa.int16(), pa.string())),
    pa.list_view(pa.struct(_fields([pa.list_(pa.binary(3), 2), pa.bool_()]))),
    pa.dictionary(pa.int32(), pa.list_(pa.int8())),
    pa.run_end_encoded(pa.int32(), pa.list_(pa.string())),
    pa.fixed_shape_tensor(pa.float32(), [2, 3]),
]


def flat_types():
    from hypothesis import strategies as st  # here, since it would slow the start of every rank

    return st.sampled_from(FLAT)


def any_types():
    from hypothesis import strategies as st

    return st.recursive(
        flat_types(), lambda inner: st.builds(lambda w, t: w(t), st.sampled_from(WRAPPERS), inner)
    )


def array(rng, type, length, nulls=0.2):
    skip = int(rng.integers(0, 12))
    return _whole(rng, type, length + skip + 3, nulls).slice(skip, length)


def table(seed, types, length, nulls=0.2):
    rng = np.random.default_rng(seed)
    schema = pa.schema(
        [pa.field(f"c{i}", type, metadata={"place": str(i)}) for i, type in enumerate(types)],
        {"origin": "test"},
    )
    return pa.Table.from_arrays([array(rng, t, length, nulls) for t in types], schema=schema)


def _whole(rng, type, n, nulls):
    kinds = pa.types
    mask = rng.random(n) < nulls
    validity = pa.py_buffer(np.packbits(~mask, bitorder="little")) if mask.any() else None

    def build(*buffers, children=None, masked=True):
        buffers = [validity if masked else None, *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(type, n, buffers, children=children)

    def inner(child, count):
        return array(rng, child, int(count), nulls)

    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, _whole(rng, type.storage_type, n, nulls))
    if kinds.is_null(type):
        return pa.nulls(n)
    if kinds.is_dictionary(type):
        codes = pa.array(rng.integers(0, 7, n), type.index_type, mask=mask)
        return pa.DictionaryArray.from_arrays(
            codes, inner(type.value_type, 9), ordered=type.ordered
        )
    if kinds.is_run_end_encoded(type):
        ends = pa.array(np.union1d(rng.integers(1, n, n // 2), [n]), type.run_end_type)
        return pa.RunEndEncodedArray.from_arrays(ends, inner(type.value_type, len(ends)), type)
    if kinds.is_struct(type):
        return build(children=[inner(field.type, n) for field in type])
    if kinds.is_union(type):
        codes = rng.choice(type.type_codes, n).astype(np.int8)
        places = [np.arange(n, dtype=np.int32)] if type.mode == "dense" else []
        return build(codes, *places, children=[inner(f.type, n) for f in type], masked=False)
    if kinds.is_fixed_size_list(type):
        return build(children=[inner(type.value_type, n * type.list_size)])
    if kinds.is_nested(type):
        width = np.int64 if str(type).startswith("large") else np.int32
        sizes = rng.integers(0, 4, n).astype(width)
        if "list_view" in str(type).partition("<")[0]:
            starts = rng.integers(0, n, n).astype(width)
            return build(starts, sizes, children=[inner(type.value_type, n + 4)])
        offsets = (np.concatenate(([0], sizes.cumsum())) + 2).astype(width)
        if kinds.is_map(type):
            pair = [
                pa.array(np.arange(offsets[-1]), pa.int32()),
                inner(type.item_type, offsets[-1]),
            ]
            child = pa.StructArray.from_arrays(pair, fields=[type.key_field, type.item_field])
            return build(offsets, children=[child])
        return build(offsets, children=[inner(type.value_type, offsets[-1])])
    if kinds.is_floating(type):
        odd = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 6e-8, 1e-40], n)
        values = np.where(rng.random(n) < 0.3, odd, rng.normal(size=n))
        return build(values.astype(f"f{type.byte_width}"))
    if kinds.is_decimal(type):
        digits = rng.integers(1, type.precision + 1, n).tolist()
        numbers = [int(rng.integers(-999, 1000)) * 10**d // 1001 for d in digits]
        numbers = [max(number, 1 - 10**type.precision) for number in numbers]
        return build(b"".join(x.to_bytes(type.byte_width, "little", signed=True) for x in numbers))
    if kinds.is_temporal(type) and not kinds.is_interval(type):
        return build(rng.integers(0, 80_000, n).astype(f"i{type.byte_width}"))
    if kinds.is_primitive(type) or kinds.is_fixed_size_binary(type):
        return build(rng.bytes(n * max(type.bit_width // 8, 1)))
    words = [rng.bytes(16).hex()[:size] for size in rng.integers(0, 30, n)]
    return pa.array([None if m else word for m, word in zip(mask, words, strict=True)], type)


def numbers(seed, rows, columns=4):
    """Columns k, v1, v2, ... of random int64."""
    rng = np.random.default_rng(seed)
    names = ["k", *(f"v{i}" for i in range(1, columns))]
    return pa.table({name: rng.integers(-(2**63), 2**63, rows) for name in names})


class DeviceArrayOnly:
    def __init__(self, table):
        self.__arrow_c_device_array__ = table.__arrow_c_device_array__
