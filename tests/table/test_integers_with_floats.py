"""Integers beyond 2^53 beside floats. Python compares those exactly, and gives the answers."""

import itertools
import math
import operator

import pyarrow as pa
import pytest

import spanmem as sm
from tests import plans

BIG = 2**53 + 1
FLOATS = [2.0**53, 2.0**53 + 2, -(2.0**53), 2.0**63, -(2.0**63), 2.0**64, 3.0, 0.5, math.inf]
INTEGERS = {
    "int64": [BIG - 1, BIG, BIG + 1, BIG + 2, -BIG, 2**63 - 1, -(2**63), 3],
    "uint64": [BIG - 1, BIG, 2**63, 2**63 + 1, 2**64 - 1, 3],
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def column(values, type):
    return sm.Table.from_arrow({"c": pa.array(values, type)})["c"]


def listed(column):
    return column.to_arrow().to_pylist()


@pytest.mark.parametrize("type", INTEGERS)
@pytest.mark.parametrize("op", COMPARISONS)
def test_comparisons(ctx, type, op):
    pairs = list(itertools.product([*INTEGERS[type], None], [*FLOATS, math.nan, None]))
    integers, floats = zip(*pairs, strict=True)
    a, b = column(integers, type), column(floats, "float64")

    def wanted(left, right):
        return [None if None in pair else op(*pair) for pair in zip(left, right, strict=False)]

    assert listed(op(a, b)) == wanted(integers, floats)
    assert listed(op(b, a)) == wanted(floats, integers)
    for value in FLOATS:
        assert listed(op(a, value)) == wanted(integers, itertools.repeat(value))
    for value in INTEGERS[type]:
        assert listed(op(b, value)) == wanted(floats, itertools.repeat(value))


@pytest.mark.parametrize("type", INTEGERS)
def test_is_in(ctx, type):
    integers, floats = [*INTEGERS[type], None], [*FLOATS, None]
    a, b = column(integers, type), column(floats, "float64")
    assert listed(a.is_in(b)) == [value in floats for value in integers]
    assert listed(b.is_in(a)) == [value in integers for value in floats]
    assert listed(b.is_in(column([BIG], type))) == [False] * len(floats)


@pytest.mark.slow
@pytest.mark.parametrize("type", INTEGERS)
def test_a_join_matches_only_equal_keys(pair, type):
    left = pa.table({"k": pa.array([*INTEGERS[type], None], type)})
    right = pa.table({"k": [*FLOATS, None], "found": [True] * (len(FLOATS) + 1)})
    found = plans.run(pair, lambda a, b: a.join(b, "k", "left"), left, right)
    wanted = [(k, k in FLOATS or None) for k in left["k"].to_pylist()]
    assert sorted(plans.rows(found), key=repr) == sorted(wanted, key=repr)
    with pytest.raises(OverflowError, match="does not fit double"):
        plans.run(pair, lambda a, b: a.join(b, "k", "full"), left, right)


def test_no_integer_is_rounded_unless_it_is_cast(ctx):
    with pytest.raises(OverflowError, match="integers that double would round"):
        column([BIG, None], "int64").fill_null(0.0)
    assert listed(column([BIG - 1, None], "int64").fill_null(0.5)) == [BIG - 1, 0.5]
    assert listed(column([BIG], "int64").cast("float64")) == [float(BIG)]


def test_a_cast_to_a_narrower_float_never_makes_a_number_infinite(ctx):
    for value, old, new in [(1e300, "f8", "f4"), (-7e4, "f4", "f2")]:
        with pytest.raises(OverflowError, match="does not fit"):
            column([1, value], old).cast(new)
    odd = [math.inf, -math.inf, math.nan, None, 0.5]
    assert repr(listed(column(odd, "f8").cast("f4"))) == repr(odd)
