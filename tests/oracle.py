"""The right answers, from docs/formats.md in plain Python and from pyarrow."""

import math
import struct
from decimal import Context, Decimal

import numpy as np
import pyarrow as pa

MASK = (1 << 64) - 1


def fold(state, word):
    x = ((state + 0x9E3779B97F4A7C15) ^ word) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def digest(value):
    if value is None:
        return 0x6E756C6C6E756C6C
    if isinstance(value, float):
        if math.isnan(value):
            return 0x7FF8000000000000
        return struct.unpack("<Q", struct.pack("<d", value + 0.0))[0]
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        state = fold(0, len(data))
        for at in range(0, len(data), 8):
            state = fold(state, int.from_bytes(data[at : at + 8], "little"))
        return state
    if isinstance(value, Wide):
        state, rest = value.number & MASK, value.number
        while not -(1 << 63) <= rest < 1 << 63:
            rest >>= 64
            state = fold(state, rest & MASK)
        return state
    return int(value) & MASK


class Wide:
    def __init__(self, number):
        self.number = number


def key_values(column):
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return key_values(pa.chunked_array([c.storage for c in column.chunks], kind.storage_type))
    if pa.types.is_interval(kind):
        packed = (v and struct.pack("<iiq", *v) for v in column.to_pylist())
        return [v and Wide(int.from_bytes(v, "little", signed=True)) for v in packed]
    if pa.types.is_temporal(kind):
        return column.cast(pa.int64() if kind.bit_width == 64 else pa.int32()).to_pylist()
    return [
        Wide(int(v.scaleb(kind.scale, Context(prec=80)))) if isinstance(v, Decimal) else v
        for v in column.to_pylist()
    ]


def partition_of(values, partitions):
    state = 0
    for value in values:
        state = fold(state, digest(value))
    return (state >> 32) * partitions >> 32


def partitions_of(table, on, partitions):
    rows = zip(*(key_values(table[name]) for name in on), strict=True)
    return np.array([partition_of(row, partitions) for row in rows], np.int64)


def partitions_of_integers(keys, partitions):
    """The same for one column of integers with no nulls, fast."""
    x = np.asarray(keys).astype(np.int64).view(np.uint64) ^ np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return ((x >> np.uint64(32)) * np.uint64(partitions) >> np.uint64(32)).astype(np.int64)


def rows_of(table):
    """Rows as text, so that NaNs and the signs of zeros compare, whatever the encoding."""
    return [repr(row) for row in zip(*(_values(c) for c in table.columns), strict=True)]


def _values(column):
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):  # a date that Python cannot hold
        return [str(column.slice(i, 1).combine_chunks()) for i in range(len(column))]


def assert_same(found, wanted):
    found.validate(full=True)
    assert found.schema.equals(wanted.schema, check_metadata=True)
    assert rows_of(found) == rows_of(wanted)


def assert_partitioned(found, table, on, partitions):
    """``found`` maps partitions to their tables, which must hold the right rows in order."""
    homes, rows = partitions_of(table, on, partitions), rows_of(table)
    assert sorted(found) == list(range(partitions))
    for partition, part in found.items():
        part.validate(full=True)
        assert part.schema.equals(table.schema, check_metadata=True)
        assert rows_of(part) == [rows[i] for i in np.flatnonzero(homes == partition)]


def drain(shuffler, **options):
    return {
        partition: pa.concat_tables(p.to_arrow() for p in shuffler.extract(partition, **options))
        for partition in shuffler.local_partitions
    }


def merged(results):
    return {partition: part for result in results for partition, part in result.items()}
