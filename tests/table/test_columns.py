"""Column's operations, against Python's own arithmetic and pyarrow."""

import datetime as dt
import math
import operator
import re
import uuid
from decimal import Context, Decimal, localcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spanmem as sm
from tests import oracle, samples

pytestmark = pytest.mark.kernels

INTEGERS = [pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64()]
DECIMALS = [pa.decimal32(7, 2), pa.decimal64(15, 3), pa.decimal128(38, 4), pa.decimal256(30, 1)]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


def column(values, type=None):
    return sm.Table.from_arrow({"c": pa.array(values, type)})["c"]


def listed(result):
    array = result.to_arrow()
    array.validate(full=True)
    assert array.type == result.type
    return array.to_pylist()


def each(function, *lists):
    return [None if None in row else function(*row) for row in zip(*lists, strict=True)]


def random(type, seed=0, rows=1500):
    return samples.array(np.random.default_rng(seed), type, rows)


def fits(value, type):
    if pa.types.is_decimal(type):
        return abs(value) < 10 ** (type.precision - type.scale)
    return np.iinfo(str(type)).min <= value <= np.iinfo(str(type)).max


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul])
def test_exact_arithmetic_is_exact_or_raises(ctx, op):
    for seed, (left, right) in enumerate(
        (a, b) for a in INTEGERS + DECIMALS for b in [*DECIMALS, a]
    ):
        a, b = random(left, seed, 300), random(right, seed + 99, 300)
        type = op(column([], left), column([], right)).type
        with localcontext(Context(prec=100)):
            wanted = each(op, a.to_pylist(), b.to_pylist())
        good = np.array([value is None or fits(value, type) for value in wanted])
        found = op(column(a.filter(good)), column(b.filter(good)))
        assert listed(found) == [value for value, ok in zip(wanted, good, strict=True) if ok]
        for row in np.flatnonzero(~good)[:3]:
            with pytest.raises(OverflowError, match=re.escape(str(type))):
                op(column(a[row : row + 1]), column(b[row : row + 1]))


def test_overflow_under_a_null_is_no_error(ctx):
    hidden = pa.array(np.array([2**62, 1]), mask=np.array([True, False]))
    assert listed(column(hidden) * 8) == [None, 8]


def test_result_types(ctx):
    price, n = column([Decimal("1.50")], pa.decimal128(15, 2)), column([3], pa.int32())
    single = column([0.1], pa.float32())
    for result, type, value in [
        (price * (1 - price), pa.decimal128(31, 4), Decimal("-0.75")),
        (price + Decimal("0.001"), pa.decimal128(17, 3), Decimal("1.501")),
        (price * n, pa.decimal128(25, 2), Decimal("4.5")),
        (price * 0.5, pa.float64(), 0.75),
        (price / 2, pa.float64(), 0.75),
        (n / 2, pa.float64(), 1.5),
        (n + n, pa.int32(), 6),
        (np.int8(2) - n, pa.int64(), -1),
        (-price, pa.decimal128(16, 2), Decimal("-1.5")),
        (single == 0.1, pa.bool_(), True),
        (single * 0, pa.float32(), 0.0),
        (n + None, pa.int32(), None),
    ]:
        assert (result.type, listed(result)) == (type, [value])


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("left", [*FLOATS, pa.int32(), pa.uint64(), pa.decimal128(12, 2)], ids=str)
def test_float_arithmetic(ctx, op, left):
    a, b = random(left), random(pa.float64(), 1)
    with np.errstate(all="ignore"):
        wanted = each(lambda x, y: float(op(np.float64(x), y)), a.to_pylist(), b.to_pylist())
    assert repr(listed(op(column(a), column(b)))) == repr(wanted)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.int8(), pa.int8()),
        (pa.int64(), pa.uint64()),
        (pa.int16(), pa.decimal32(7, 2)),
        (pa.decimal128(38, 0), pa.decimal128(38, 30)),
        (pa.decimal256(76, 0), pa.int64()),
        (pa.float32(), pa.float16()),
        (pa.float64(), pa.int8()),
        (pa.bool_(), pa.bool_()),
        (pa.string_view(), pa.large_string()),
        (pa.binary(3), pa.binary()),
        (pa.dictionary(pa.int8(), pa.string()), pa.run_end_encoded(pa.int16(), pa.string())),
        (pa.timestamp("s"), pa.timestamp("ms")),
        (pa.duration("ms"), pa.duration("s")),
        (pa.time32("ms"), pa.time64("us")),
    ],
    ids=str,
)
def test_comparisons(ctx, left, right):
    a, b = random(left), random(right, 1)
    xs, ys = a.to_pylist(), b.to_pylist()
    value = next(
        x for x in xs if x is not None and x == x and (type(x) is not Decimal or abs(x) < 1e9)
    )
    for op in COMPARISONS:
        assert listed(op(column(a), column(b))) == each(op, xs, ys)
        assert listed(op(value, column(a))) == each(op, [value] * len(xs), xs)


def test_dates(ctx):
    days = np.random.default_rng(0).integers(-700_000, 2_900_000, 5000).astype(np.int32)
    dates = pa.array(days, pa.date32(), mask=days % 7 == 0)
    stamps = pa.array(days.astype(np.int64) * 86_399_123, pa.timestamp("ms"))
    local = stamps.cast(pa.timestamp("ms", "+09:00"))
    for array in (dates, dates.cast(pa.date64()), stamps, local):
        for part in ("year", "month", "day"):
            assert listed(getattr(column(array), part)()) == getattr(pc, part)(array).to_pylist()
    day = column([dt.date(1969, 12, 31)])
    assert listed(day + dt.timedelta(days=2)) == [dt.date(1970, 1, 2)]
    assert listed(day - dt.timedelta(hours=1)) == [dt.datetime(1969, 12, 30, 23)]
    assert listed(day - dt.date(1969, 12, 1)) == [dt.timedelta(days=30)]
    assert listed((day < "1970-01-01") & (day < dt.datetime(1969, 12, 31, 0, 0, 1))) == [True]
    assert listed(column([dt.datetime(1969, 12, 31, 23)]).cast("date32")) == listed(day)


def test_values_of_pandas_numpy_and_extension_types(ctx):
    stamps, spans = column([1, 0], pa.timestamp("ns")), column([1, 0], pa.duration("ns"))
    ids = column([uuid.UUID(int=1).bytes, None], pa.uuid())
    for result in (
        stamps == pd.Timestamp(1),
        stamps.is_in([pd.Timestamp(1), dt.date(2000, 1, 1)]),
        stamps.is_in(np.array([1], "M8[ns]")),
        spans == pd.Timedelta(1),
        column([None, "b"]).is_in(pd.Series(["a", None])),
        ids.fill_null(uuid.UUID(int=2)) == uuid.UUID(int=1),
    ):
        assert listed(result) == [True, False]
    assert ids.fill_null(uuid.UUID(int=2)).type == pa.uuid()
    assert (dt.timedelta(1) + column([dt.date.min])).type == pa.date32()


def test_logic_is_three_valued(ctx):
    a, b = random(pa.bool_()), random(pa.bool_(), 1)
    for x, y in ((a, b), (a, b.fill_null(True)), (a.fill_null(False), b.fill_null(True))):
        assert listed(column(x) & column(y)) == pc.and_kleene(x, y).to_pylist()
        assert listed(column(x) | column(y)) == pc.or_kleene(x, y).to_pylist()
        assert listed(~column(x)) == pc.invert(x).to_pylist()
    for constant in (True, False, None):
        assert (
            listed(constant | column(a)) == pc.or_kleene(a, pa.scalar(constant, "bool")).to_pylist()
        )


@pytest.mark.parametrize(
    "pattern",
    ["", "%", "a%", "%é", "%ab%b%", "_", "a_b", "%_é_%", r"%\%", r"\_%", "%.\n%", r"a\\%"],
)
def test_like(ctx, pattern):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"abé%_.\n\\"], n)) for n in rng.integers(0, 6, 3000)] + [None]
    steps = re.findall(r"(?s)\\.|.", pattern)
    regex = "".join({"%": ".*", "_": "."}.get(step) or re.escape(step[-1]) for step in steps)
    wanted = each(lambda text: bool(re.fullmatch(regex, text, re.DOTALL)), texts)
    assert listed(column(texts, pa.string_view()).like(pattern)) == wanted
    assert any(wanted)


@pytest.mark.parametrize("type", [*samples.FLAT, *samples.NESTED[:14]], ids=str)
def test_where_and_nulls_for_any_type(ctx, type):
    a, b, flags = random(type, 0, 300), random(type, 1, 300), random(pa.bool_(), 2, 300)
    xs, ys = a.to_pylist(), b.to_pylist()
    wanted = [x if flag else y for flag, x, y in zip(flags.to_pylist(), xs, ys, strict=True)]
    found = sm.where(column(flags), column(a), column(b))
    assert (found.type, repr(listed(found))) == (type, repr(wanted))
    assert listed(column(a).is_null()) == [x is None for x in xs]


def test_constants_take_the_columns_type_if_they_fit(ctx):
    small, flags = column([1, None], pa.int8()), column([True, None])
    for result, type, values in [
        (small.fill_null(0), pa.int8(), [1, 0]),
        (small.fill_null(1000), pa.int64(), [1, 1000]),
        (small.fill_null(0.5), pa.float64(), [1, 0.5]),
        (column([None, 1.5], pa.float32()).fill_null(2), pa.float32(), [2, 1.5]),
        (column([None], pa.decimal128(15, 2)).fill_null(-3), pa.decimal128(15, 2), [-3]),
        (column(["a", None], pa.string_view()).fill_null("é"), pa.string_view(), ["a", "é"]),
        (sm.where(flags, "yes", "no"), pa.string(), ["yes", "no"]),
        (sm.where(flags, 1, None), pa.int64(), [1, None]),
        (sm.where(flags, None, small), pa.int8(), [None, None]),
    ]:
        assert (result.type, listed(result)) == (type, values)


def test_is_in(ctx):
    assert listed(column([1, 2, None], pa.int8()).is_in({2, 1000})) == [False, True, False]
    assert listed(column(["a", None]).is_in(["b", None])) == [False, True]
    assert listed(column([-0.0, math.nan, 0.1], "f4").is_in([0, math.nan, 0.1])) == [True] * 3
    assert listed(column([Decimal("1.50"), Decimal(2)]).is_in([2])) == [False, True]
    assert listed(column([dt.date(2020, 1, 2)]).is_in(["2020-01-02"])) == [True]
    assert listed(column([1]).is_in([])) == [False]
    assert listed(column([1, 2]).is_in(column([2, 2]))) == [False, True]


def test_casts(ctx):
    wide = Decimal("-1234567890123456789012345678.9999")
    for values, old, new, wanted in [
        ([-1.9, 2.9, None], "f8", "int8", [-1, 2, None]),
        ([1.8e19], "f8", "uint64", [int(1.8e19)]),
        ([wide, Decimal("-0.0199")], pa.decimal128(38, 4), pa.decimal128(38, 2), None),
        ([wide], pa.decimal256(50, 4), "f8", [pytest.approx(float(wide))]),
        ([Decimal("-0.05")], pa.decimal128(15, 2), "f4", [pytest.approx(-0.05)]),
        ([7], "int8", pa.decimal256(40, 20), [7]),
        ([0, 3], "int8", "bool", [False, True]),
        ([True], "bool", "int16", [1]),
        (["12", None], pa.string_view(), "int32", [12, None]),
        ([12], "int32", "string", ["12"]),
        (["a"], pa.dictionary(pa.int8(), pa.string()), pa.string_view(), ["a"]),
        ([0.25], "f8", pa.decimal128(5, 2), [Decimal("0.25")]),
        ([None], pa.null(), "string", [None]),
    ]:
        wanted = wanted or [Decimal("-1234567890123456789012345678.99"), Decimal("-0.01")]
        assert listed(column(values, old).cast(new)) == wanted
    for values, new in [
        ([128], "int8"),
        ([-1], "uint64"),
        ([math.nan], "int64"),
        ([wide], "int64"),
    ]:
        with pytest.raises(OverflowError, match=new):
            column(values).cast(new)
    with pytest.raises(ValueError, match="'c' to int8"):
        column(["x"]).cast("int8")


@pytest.mark.parametrize("type", samples.FLAT, ids=str)
def test_hash_is_the_shuffles(ctx, type):
    array = pa.chunked_array([random(type, 0, 200)])
    wanted = [oracle.fold(0, oracle.digest(value)) for value in oracle.key_values(array)]
    assert listed(column(array.chunk(0)).hash()) == wanted


def test_columns_in_different_batches_and_beyond_the_budget(tight):
    values = np.arange(3_000_000)
    table = sm.Table.from_arrow({"a": values, "b": values[::-1].copy()})
    other = sm.Table.from_arrow(pa.table({"c": pa.chunked_array([values[:7], values[7:]])}))
    both = sm.Table.from_arrow({"sum": table["a"] + table["b"] + other["c"], "a": values})
    assert both.to_arrow().equals(pa.table({"sum": values + values[-1], "a": values}))


def test_mistakes_are_named(ctx):
    numbers, text = column([1, 2]), column(["a", "b"])
    for mistake, error, words in [
        (lambda: numbers + text, TypeError, r"'c' \(int64\) \+ column 'c' \(string\)"),
        (lambda: text > 1, TypeError, r"\(string\) > 1"),
        (lambda: numbers & numbers, TypeError, "&"),
        (lambda: numbers + column([1]), ValueError, "1 and 2 rows"),
        (lambda: (numbers > 1) and (numbers < 2), TypeError, "&, |"),
        (lambda: column([False]) or numbers, TypeError, "neither true nor false"),
        (lambda: numbers.like("a"), TypeError, "like takes text"),
        (lambda: text.like("a\\"), ValueError, "backslash"),
        (lambda: text.year(), TypeError, "year takes dates"),
        (lambda: text.is_in([1]), TypeError, "among int64"),
        (lambda: text.is_in("a"), TypeError, "list"),
        (lambda: sm.where(numbers > 1, text, 1), TypeError, "no type in common"),
        (lambda: column([[1]]) == 1, TypeError, "list"),
        (lambda: numbers + object(), TypeError, "no Column"),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert numbers and not column([], "int8")


def test_a_dictionary_scalar_whose_entry_is_null_is_null(ctx):
    scalar = pa.DictionaryArray.from_arrays([0], pa.array([None], pa.string()))[0]
    assert (sm.Table.from_arrow({"s": ["a"]})["s"] == scalar).to_arrow().to_pylist() == [None]
