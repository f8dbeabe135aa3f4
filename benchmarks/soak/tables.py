"""Seeded tables, in which columns that compress well lie beside ones that cannot."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

_WORDS = pa.array(["", "AIR", "RAIL", "TRUCK", "a somewhat longer text, with ü and 語 in it"])


def _random(rng: Generator, rows: int) -> pa.Array:
    return pa.array(rng.integers(-(2**63), 2**63, rows))


def _small(rng: Generator, rows: int) -> pa.Array:
    """Of any number of bits, around any value."""
    return pa.array(rng.integers(-(2**61), 2**61) + rng.integers(2 ** rng.integers(34), size=rows))


def _outliers(rng: Generator, rows: int) -> pa.Array:
    """A sample would call them small."""
    values = rng.integers(100, size=rows)
    values[rng.integers(rows, size=4)] = [-(2**63), 2**63 - 1, -1, 2**40]
    return pa.array(values)


def _decimals(rng: Generator, rows: int) -> pa.Array:
    low = rng.integers(-(10**4), 10**7, rows)
    words = np.stack([low, low >> 63], 1)
    return pa.Array.from_buffers(pa.decimal128(15, 2), rows, [None, pa.py_buffer(words)])


def _offsets(rng: Generator, rows: int, longest: int) -> np.ndarray:
    return np.append(0, rng.integers(longest + 1, size=rows).cumsum()).astype(np.int32)


def _bytes(rng: Generator, rows: int) -> pa.Array:
    offsets = _offsets(rng, rows, 40)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rng.bytes(offsets[-1]))]
    return pa.Array.from_buffers(pa.binary(), rows, buffers)


def _lists(rng: Generator, rows: int) -> pa.Array:
    offsets = _offsets(rng, rows, 4)
    return pa.ListArray.from_arrays(offsets, _with_nulls(rng, _small(rng, offsets[-1])))


def _structs(rng: Generator, rows: int) -> pa.Array:
    fields = {name: _with_nulls(rng, _PAYLOADS[name](rng, rows)) for name in ("date", "word")}
    return pa.StructArray.from_arrays(fields.values(), list(fields))


def _with_nulls(rng: Generator, values: pa.Array) -> pa.Array:
    nulls = rng.random(len(values)) < rng.choice(
        [0, 0, 0.01, 0.5, 1], p=[0.3, 0.3, 0.2, 0.15, 0.05]
    )
    return values.take(pa.array(np.arange(len(values)), mask=nulls))


_PAYLOADS: dict[str, Callable[[Generator, int], pa.Array]] = {
    "random": _random,
    "small": _small,
    "outliers": _outliers,
    "tiny": lambda rng, rows: pa.array(rng.integers(-3, 4, rows, np.int16)),
    "float": lambda rng, rows: pa.array(rng.standard_normal(rows)),
    "flag": lambda rng, rows: pa.array(rng.random(rows) < 0.1),
    "date": lambda rng, rows: pa.array(rng.integers(8000, 10500, rows, np.int32), pa.date32()),
    "time": lambda rng, rows: pa.array(rng.integers(999, size=rows).cumsum(), pa.timestamp("ms")),
    "decimal": _decimals,
    "word": lambda rng, rows: _WORDS.take(rng.integers(len(_WORDS), size=rows)),
    "bytes": _bytes,
    "list": _lists,
    "struct": _structs,
}

_KEYS: list[Callable[[np.ndarray], pa.Array]] = [
    pa.array,
    lambda keys: pa.array(keys * 0x5851F42D4C957F2D),
    lambda keys: pa.array(keys.astype(np.int32), pa.date32()),
    lambda keys: pa.array(keys).cast(pa.string()),
]

ROW_BYTES = 64
"""About."""


def share(seed: int, side: int, rank: int, ranks: int, rows: int) -> pa.Table:
    """A rank's part of about ``rows`` a rank. Some ranks have none.

    ``row`` rises through the ranks' parts. Sides of one seed have a ``key`` of one type, and about
    half of their keys in common. A hundredth of side 0 has one key.
    """
    shared, own = np.random.default_rng([seed, side]), np.random.default_rng([seed, side, rank, 1])
    count = max(int(rows * own.uniform(0.5, 1.5)), 1)
    keys = own.integers(rows * ranks, size=count)
    keys[own.random(count) < 0.01 * (side == 0)] = 7
    nulls = pa.array(own.random(count) < 0.01)
    columns = {
        "row": np.arange(count) + (rank << 32),
        "key": pc.if_else(nulls, None, _KEYS[seed % len(_KEYS)](keys)),
    }
    for name in shared.choice(list(_PAYLOADS), 5, replace=False):
        columns[str(name)] = _with_nulls(own, _PAYLOADS[name](own, count))
    return pa.table(columns)[: count * (own.random() > 0.05)]


def whole(seed: int, side: int, ranks: int, rows: int) -> pa.Table:
    return pa.concat_tables(share(seed, side, rank, ranks, rows) for rank in range(ranks))
