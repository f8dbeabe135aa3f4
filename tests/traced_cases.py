"""Seeded calls of each of `Column`'s operators, over many types, for the tests of tracing."""

import datetime
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa

import spanmem as sm
from spanmem.table.types import has_time_unit

DAY = datetime.date(1995, 3, 15)
MOMENT = datetime.datetime(1969, 12, 31, 23, 59, 59, 250_000)
FLOATS = [0.0, -0.0, 0.1, -2.5, 100.0, 2.0**53, 1e30, float("inf"), float("nan")]
TEXTS = ["", "a", "ab", "a%b", "bé", "12"]
ORDERED = pa.dictionary(pa.int8(), pa.string(), ordered=True)
COLUMNS = {
    pa.bool_(): [True, False],
    pa.int8(): [0, 1, -3, 11, -128],
    pa.int32(): [0, 1, -3, 100, 2**31 - 1],
    pa.int64(): [0, 1, -3, 100, 2**53 + 1, -(2**63)],
    pa.uint8(): [0, 1, 3, 11, 255],
    pa.uint64(): [0, 1, 3, 100, 2**64 - 1],
    pa.float32(): FLOATS,
    pa.float64(): FLOATS,
    pa.decimal128(15, 2): [Decimal(text) for text in ("0", "0.1", "-2.55", "100", "9" * 13)],
    pa.decimal128(38, 4): [Decimal(text) for text in ("0", "0.1", "-2.5555", "100", -(10**30))],
    pa.string(): TEXTS,
    pa.large_string(): TEXTS,
    pa.binary(): [text.encode() for text in TEXTS],
    pa.dictionary(pa.int32(), pa.string()): TEXTS,
    ORDERED: TEXTS[::-1],
    pa.date32(): [DAY, MOMENT.date(), datetime.date(2000, 2, 29), datetime.date(9999, 1, 1)],
    pa.timestamp("us"): [MOMENT, datetime.datetime(1995, 3, 15), datetime.datetime(2999, 1, 1)],
    pa.timestamp("ns", "Asia/Tokyo"): [0, -1, 10**18, 2**63 - 1],
    pa.duration("ms"): [0, -1500, 86_400_000, 2**62],
    pa.null(): [None],
}
VALUES = [None, True, 0, 1, -3, 300, 2**53 + 1, 2**64 - 1, 0.1, 100.0, float("nan")]
VALUES += [Decimal("0.1"), Decimal("-2.555"), "a", "zz", b"ab", "1995-03-15", DAY, MOMENT]
VALUES += [datetime.timedelta(days=2), datetime.timedelta(seconds=1)]
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv
COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


@dataclass
class Case:
    name: str
    rows: pa.Table
    function: Callable


def _binary(operators):
    def make(rng):
        apply, value = rng.choice(operators), rng.choice(VALUES)
        return rng.choice(
            [
                (f"{apply}(a, b)", lambda t: apply(t["a"], t["b"])),
                (f"{apply}(a, {value!r})", lambda t: apply(t["a"], value)),
                (f"{apply}({value!r}, a)", lambda t: apply(value, t["a"])),
            ]
        )

    return make


def _logic(rng):
    apply, value = rng.choice([operator.and_, operator.or_]), rng.choice([True, False, None])
    return rng.choice(
        [
            (f"{apply}(a, c)", lambda t: apply(t["a"], t["c"])),
            (f"{apply}({value}, ~c)", lambda t: apply(value, ~t["c"])),
            (f"{apply}(a is null, c)", lambda t: apply(t["a"].is_null(), t["c"])),
        ]
    )


def _choice(rng):
    x, y = rng.choices(VALUES, k=2)
    return rng.choice(
        [
            ("where(c, a, b)", lambda t: sm.where(t["c"], t["a"], t["b"])),
            (f"where(c, a, {x!r})", lambda t: sm.where(t["c"], t["a"], x)),
            (f"where(c, {x!r}, {y!r})", lambda t: sm.where(t["c"], x, y)),
            (f"fill_null(a, {x!r})", lambda t: t["a"].fill_null(x)),
        ]
    )


def _cast(rng):
    type = rng.choice([*COLUMNS, pa.timestamp("ms"), pa.duration("us")])
    return f"cast(a, {type})", lambda t: t["a"].cast(type)


def _membership(rng):
    pool = rng.choice([*COLUMNS.values()])
    values = rng.sample([*pool, None], rng.randrange(len(pool) + 1))
    return f"is_in(a, {values})", lambda t: t["a"].is_in(iter(values))


def _method(rng):
    name = rng.choice(["year", "month", "day", "hash", "__neg__", "like"])
    given = [rng.choice(["a%", "%b", "_é", "a\\%b", "%", ""])] if name == "like" else []
    return f"{name}(a, {given})", lambda t: getattr(t["a"], name)(*given)


FAMILIES = {
    "arithmetic": _binary(ARITHMETIC),
    "comparisons": _binary(COMPARISONS),
    "logic": _logic,
    "choices": _choice,
    "casts": _cast,
    "membership": _membership,
    "methods": _method,
}


def _column(rng, type, extremes):
    values = COLUMNS[type] if extremes else COLUMNS[type][:-1] or [None]
    if type == ORDERED:
        codes = pa.array(rng.choices([*range(len(values)), None], k=30), pa.int8())
        return pa.DictionaryArray.from_arrays(codes, values, ordered=True)
    return pa.array(rng.choices([*values, None], k=30), type)


def cases(ctx, family, count=60, seed=0):
    """Yields calls whose types go together. Half have values that are likely to overflow."""
    rng, made = random.Random(seed), 0
    while made < count:
        kinds = {"a": rng.choice([*COLUMNS]), "b": rng.choice([*COLUMNS]), "c": pa.bool_()}
        extremes = rng.random() < 0.5
        rows = pa.table({name: _column(rng, type, extremes) for name, type in kinds.items()})
        name, function = FAMILIES[family](rng)
        try:
            function(sm.Table.from_arrow(rows[:0], ctx))
        except (TypeError, ValueError, OverflowError, pa.ArrowException):
            continue
        made += 1
        yield Case(f"{name} of {kinds}", rows, function)


def listed(values):
    """Values in a form in which NaN equals NaN, and -0.0 does not equal 0.0."""
    if has_time_unit(values.type):
        return values.cast(f"int{values.type.bit_width}").to_pylist()
    return list(map(repr, values.to_pylist()))
