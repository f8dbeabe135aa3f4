"""Expressions give Polars' values in whole queries, which on a GPU run as generated kernels."""

import itertools
import random

import polars as pl
import pytest
from polars import col

import spanmem as sm
from tests.query.functions import cases
from tests.query.functions.reference import by_polars, outcome, stored
from tests.query.functions.test_against_polars import translations

EXPRESSIONS_IN_A_QUERY = 16


@pytest.fixture(scope="module")
def engine(device):
    budgets = {"device_memory": "256MiB", "host_memory": "256MiB"}
    with sm.polars.Engine(ranks=1, fallback=False, device=device, **budgets) as engine:
        yield engine


def check(engine, frame, exprs):
    named = {f"result{number}": expr for number, expr in enumerate(exprs)}
    query = frame.lazy().select(**named)
    expected, result = query.collect(engine="in-memory"), query.collect(engine=engine)
    assert result.schema == expected.schema
    for name, expr in named.items():
        assert stored(result[name]) == stored(expected[name]), str(expr)


@pytest.mark.kernels
@pytest.mark.parametrize("extremes", [True, False], ids=["extremes", "small"])
@pytest.mark.parametrize("family", cases.FAMILIES, ids=lambda family: family.__name__)
def test_a_sample_of_each_family(engine, family, extremes):
    frame = cases.frame(extremes)
    exprs = [expr for expr, _ in translations(family)]
    random.Random(extremes).shuffle(exprs)
    passing = (expr for expr in exprs if not isinstance(outcome(by_polars, frame, expr), type))
    check(engine, frame, itertools.islice(passing, EXPRESSIONS_IN_A_QUERY))


def test_functions_of_the_host(engine):
    frame = cases.with_other_types(cases.frame(extremes=False))
    exprs = [e for e in cases.on_host() if not isinstance(outcome(by_polars, frame, e), type)]
    check(engine, frame, exprs)


def test_a_product_of_more_than_128_bits_is_computed_again(engine):
    frame = pl.DataFrame({"x": ["1.5", "123456.789"]}).cast(pl.Decimal(38, 24))
    check(engine, frame, [col("x") * col("x")])


@pytest.mark.parametrize("expr", [col("i32").cast(pl.Int8), col("price") / col("price2")], ids=str)
def test_polars_error_reaches_the_user(engine, expr):
    frame = cases.frame(extremes=False)
    with pytest.raises(outcome(by_polars, frame, expr)):
        frame.lazy().select(expr).collect(engine=engine)


def test_a_total_is_divided_as_polars_divides_a_single_row(engine):
    check(engine, pl.DataFrame({"x": [40.0, 9.0]}), [col("x").sum() // 49])
