"""A filter's literals against columns of other types, with Python's exact comparisons as judge."""

import math
import operator
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from spanmem.io.opening import open_parquet
from spanmem.io.predicates import expressions
from tests.io.sources import read_all

field = pc.field
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
NUMBERS = [
    pa.array([-128, 0, 2, 127], pa.int8()),
    pa.array([-(2**63), -1, 2**53, 2**53 + 1, 2**63 - 1]),
    pa.array([0, 2**63, 2**64 - 1], pa.uint64()),
    pa.array([-0.0, 2.5, 65504], pa.float16()),
    pa.array([-0.0, 0.1, 2**24, math.inf], pa.float32()),
    pa.array([-math.inf, 0.0, 2.5, 2**24 + 1, 2.0**53, 2.0**63, 1e300, math.nan]),
    pa.array([Decimal("-0.5"), Decimal("2.5"), Decimal("99.9")], pa.decimal32(3, 1)),
    pa.array([Decimal("2.500000000000000001"), 2**53 + 1, 10**20 - 1], pa.decimal128(38, 18)),
]
DAY = 86_400
MOMENTS = [
    pa.array([-1, 0, 1, 2_932_896], pa.date32()),
    pa.array([-1, 1, DAY * 1000, 253_402_214_400_000], pa.timestamp("ms")),
    pa.array([-1, 10**6, 10**6 + 1, DAY * 10**9, 2**63 - 1], pa.timestamp("ns")),
]
INSTANTS = [
    pa.array([0, 1, 3600], pa.timestamp("s", "Asia/Tokyo")),
    pa.array([-1, 10**6, 10**6 + 1], pa.timestamp("us", "-05:00")),
]
TIMES = [pa.array([0, 1, 2], pa.time32("ms")), pa.array([1, 10**6, 10**6 + 1], pa.time64("ns"))]
SPANS = [pa.array([-1, 1, 2**62], pa.duration("s")), pa.array([1, 10**9], pa.duration("ns"))]
TEXTS = [
    pa.array(["", "ab", "é"], pa.string_view()),
    pa.array(["ab", "b"]).dictionary_encode(),
    pa.array([b"ab", "é".encode()], pa.binary(2)),
]
CASES = [
    pytest.param(column, family, id=str(column.type))
    for family in (NUMBERS, MOMENTS, INSTANTS, TIMES, SPANS, TEXTS)
    for column in family
]


def exact(array):
    if pa.types.is_temporal(array.type):
        unit = getattr(array.type, "unit", "day")
        tick = {"day": DAY * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}[unit]
        return [count * tick for count in array.view(f"int{array.type.bit_width}").to_pylist()]
    convert = {Decimal: Fraction, str: str.encode}
    return [convert.get(type(value), lambda same: same)(value) for value in array.to_pylist()]


def kept(path, filter):
    """Return the row groups that are not ruled out, and the rows of the whole file that match."""
    plan = open_parquet(path, filter=filter).plan
    record = pq.read_table(path).combine_chunks().to_batches()[0]
    rows = plan.predicate.keep(record, ["row"])["row"].to_pylist()
    return [group.number for group in plan.row_groups], rows


@pytest.mark.slow
@pytest.mark.parametrize(("column", "family"), CASES)
def test_literals_are_compared_exactly(tmp_path, column, family):
    path, values = tmp_path / "a.parquet", exact(column)
    stored = pa.concat_arrays([column, pa.nulls(1, column.type)])
    pq.write_table(pa.table({"c": stored, "row": range(len(stored))}), path, row_group_size=1)
    turn = 0
    for literals in family:
        for literal, value in zip(literals, exact(literals), strict=True):
            for test in COMPARISONS[turn % 2 :: 2]:
                wanted = [row for row, own in enumerate(values) if test(own, value)]
                groups, rows = kept(path, test(field("c"), pc.scalar(literal)))
                assert rows == wanted and set(groups) >= set(wanted), (test, literal)
                if not pa.types.is_floating(column.type):
                    assert groups == wanted, (test, literal)
            wanted = [row for row, own in enumerate(values) if not value < own]
            groups, rows = kept(path, ~(pc.scalar(literal) < field("c")))
            assert rows == wanted and set(groups) >= set(wanted), literal
            turn += 1
        members = {str(value) if value != value else value for value in exact(literals)}
        wanted = [r for r, own in enumerate(values) if (str(own) if own != own else own) in members]
        groups, rows = kept(path, field("c").isin(literals))
        assert rows == wanted and set(groups) >= set(wanted), literals
        groups, rows = kept(path, ~field("c").isin(literals))
        assert rows == sorted({*range(len(stored))} - {*wanted}) and set(groups) >= set(rows)


NOON = datetime(2024, 1, 31, 12)
KEY = UUID(int=7)


@pytest.fixture
def count(ctx, tmp_path):
    """Return a function that counts the matches in a file of one row."""
    columns = {
        "price": [Decimal("0.10")],
        "ratio": [0.1],
        "n": [2**53 + 1],
        "inner": [{"n": 2**53 + 1, "s": "1"}],
        "flag": [True],
        "unknown": [None],
        "key": pa.array([KEY.bytes], pa.uuid()),
        "day": [NOON.date()],
        "naive": [NOON],
        "utc": [NOON.replace(tzinfo=UTC)],
        "tokyo": pa.array([NOON.replace(tzinfo=UTC)], pa.timestamp("us", "Asia/Tokyo")),
        "level": pa.array(["low"], pa.dictionary(pa.int8(), pa.string(), ordered=True)),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return lambda filter: len(read_all(ctx, open_parquet(tmp_path, ["n"], filter)))


@pytest.mark.parametrize(
    "filter",
    [
        field("price") == 0.1,
        field("price").isin([0.1]),
        field("ratio") == Decimal("0.1"),
        field("inner", "n") > 2.0**53,
        field("n") + 0 > 2.0**53,
        field("n") > pc.scalar(2**53).cast(pa.float64()),
        field("flag") & ~field("n").isin([]) & ~field("n").isin([None]),
        field("tokyo") == datetime(2024, 1, 31, 7, tzinfo=timezone(timedelta(hours=-5))),
        field("utc") > date(2024, 1, 31),
        field("day").isin(["2024-01-31"]),
        field("naive") > "2024-01-31",
        field("tokyo") == "2024-01-31T13:00:00+01:00",
        field("key") == KEY.bytes,
        ~field("unknown").isin(["a"]),
        field("level").isin(["low"]),
        pc.scalar(True),
        pytest.param(reduce(operator.and_, (field("n") != n for n in range(1200))), id="deep"),
    ],
    ids=str,
)
def test_what_a_user_means_matches(count, filter):
    assert (count(filter), count(~filter)) == (1, 0)


@pytest.mark.parametrize(
    "filter",
    [
        field("n").isin(["9007199254740993"]),
        field("inner", "s").isin([1]),
        field("flag").isin([2]),
        field("naive").isin([NOON.replace(tzinfo=UTC)]),
        field("utc").isin([NOON]),
        field("utc") == NOON,
        field("tokyo") > date(2024, 1, 31),
        field("tokyo") > "2024-01-31",
        field("day") == "2024-01-31 12:00",
        field("day").isin(["01/02/2024"]),
        field("key") == str(KEY),
        field("key").isin([str(KEY)]),
        field("level") < "medium",
    ],
    ids=str,
)
def test_a_comparison_that_is_in_doubt_is_refused(count, filter):
    with pytest.raises(TypeError, match=r"cannot be compared|ordered dictionary"):
        count(filter)


def test_pyarrow_still_pickles_expressions_as_we_read_them():
    expression = pc.starts_with(field("a", "é\n"), "x") | ~field("b").cast("int8").isin([1, None])
    expression &= pc.if_else(field("c").is_null(nan_is_null=True), pc.scalar(1), field("d")) > 2.5
    tree = expressions.parse(expression)
    assert expressions.columns_of(tree) == ["a", "b", "c", "d"]
    assert expressions.build(tree).equals(expression)
