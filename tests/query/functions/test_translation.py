import datetime
import functools
import operator
import pickle
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars import col

import spanmem as sm
from spanmem.polars import dtypes
from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.expr.traversal import conjuncts
from spanmem.query.functions.formatting import format_expr
from tests.query.functions import cases
from tests.query.functions.reference import batch_of, by_evaluate, by_polars, stored, translated


@pytest.fixture(scope="module")
def frame():
    return cases.with_other_types(cases.frame(extremes=False))


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        (
            pl.sql_expr("price * (1 - price2) - (wide - wide2)"),
            "price * (1 - price2) - (wide - wide2)",
        ),
        ((col("flag") | ~col("flag2")) & (col("i8") < 3), "(flag or not flag2) and i8 < 3"),
        (~(col("i8") > col("i82")).is_in([True]), "not ((i8 > i82) in [true])"),
        (-(col("i8") + 1), "-(i8 + 1)"),
        (col("i8").is_between(1, 5, "left"), "i8 >= 1 and i8 < 5"),
        (col("i32").is_in(list(range(2000))), "i32 in [0, 1, 2, 3, 4, 5, 6, 7, ... 1,992 more]"),
        (col("date") > datetime.date(1995, 3, 15), "date > 1995-03-15"),
        (col("text") == "it's", 'text == "it\'s"'),
        (col("text") == "x" * 99, "text == '" + "x" * 59 + "..."),
        (col("f64").cast(pl.Int8, strict=False), "cast(f64, int8, 'lenient')"),
        (pl.when("flag").then(col("text").str.head(2)), "when(flag, str.head(text, 2), null)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_text_of_an_expression(frame, expr, text):
    ours = translated(frame, expr)
    assert format_expr(ours) == text
    assert pickle.loads(pickle.dumps(ours)) == ours


@pytest.mark.parametrize(
    ("expr", "named"),
    [
        (col("i8").cum_sum(), "cum_sum"),
        (col("i8") - col("i8").mean(), "mean"),
        (col("i8").is_unique(), "IsUnique"),
        (col("i8").fill_null(strategy="forward"), "fill_null_with_strategy"),
        (col("i8").map_elements(lambda value: value, pl.Int8), "does not show"),
        (col("i8") + pl.Series(range(cases.ROWS)), "a Series of 240 values"),
        (col("day").str.to_date(), "no format"),
        (col("i64") + col("u64"), "Int128"),
        (col("category").to_physical(), "to_physical"),
        (
            col("text").cast(pl.Categorical(pl.Categories(physical=pl.UInt8, name="few"))),
            "a cast to Categorical",
        ),
        (col("ns").is_between(np.datetime64(1001, "ns"), np.datetime64(1002, "ns")), "nanoseconds"),
        (col("ns").is_in([np.datetime64(1001, "ns")]), "unless it is given as a Series"),
        (functools.reduce(lambda a, _: a.abs() - 1, range(60), col("i8")), "more than 100 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_refused_by_name(frame, expr, named):
    with pytest.raises(sm.Unsupported, match=named):
        translated(frame, expr)


@pytest.mark.parametrize(
    "dtype", [pl.Datetime("ns"), pl.Datetime("ns", "Asia/Kolkata"), pl.Duration("ns"), pl.Time]
)
@pytest.mark.parametrize("count", [0, 1001, 5 * 10**8, 10**13 + 999, -1001])
def test_a_literal_keeps_its_nanoseconds(dtype, count):
    count = abs(count) if dtype == pl.Time else count
    frame = pl.DataFrame(schema={"x": dtype})
    _, literal = translated(frame, col("x") > pl.lit(count).cast(dtype)).arguments
    assert literal.value.value == count


def test_a_long_chain_of_conditions_is_balanced(ctx, frame):
    conditions = [col("i32") * n != col("i322") for n in range(2, 302)]
    expr = functools.reduce(operator.and_, conditions)
    ours, table = translated(frame, expr), frame.to_arrow()
    assert len(conjuncts(ours)) == len(conditions)
    result = by_evaluate(ours, table.schema, batch_of(ctx, table))
    assert stored(result) == stored(by_polars(frame, expr))


def test_the_deepest_expression_runs(ctx, frame):
    expr = pl.sql_expr("price" + " * 1" * 97)
    ours, table = translated(frame, expr.sign()), frame.to_arrow()
    result = by_evaluate(ours, table.schema, batch_of(ctx, table))
    assert stored(result) == stored(by_polars(frame, expr.sign()))


@pytest.mark.parametrize(
    ("type", "expr", "on_gpu"),
    [
        (pa.string(), col("x").str.head(1) == "1", True),
        (pa.string_view(), pl.when(col("x") > "1").then("x").otherwise(pl.lit("no")), True),
        (pa.decimal64(12, 2), col("x") * Decimal("1.5"), True),
        (pa.timestamp("s"), col("x").cast(pl.Int64), False),
        (pa.timestamp("s"), col("x") > datetime.datetime(1970, 1, 1, 0, 0, 1), False),
        (pa.date64(), col("x").dt.year(), False),
    ],
    ids=str,
)
def test_a_column_may_have_a_type_that_polars_converts(ctx, type, expr, on_gpu):
    values = pa.array([0, 86_400_000, None])
    table = pa.table({"x": values.cast(pa.string() if not pa.types.is_temporal(type) else type)})
    table = table.cast(pa.schema({"x": type}))
    frame = pl.DataFrame(table)
    ours = translated(frame, expr, table.schema)
    assert has_cuda_form(ours) == on_gpu
    result = by_evaluate(ours, table.schema, batch_of(ctx, table))
    assert result.to_list() == by_polars(frame, expr).to_list()


def test_dtypes_convert_both_ways(frame):
    assert dtypes.to_arrow(pl.String) == pa.large_string()
    for dtype in frame.drop("level").dtypes:
        assert dtypes.to_polars(dtypes.to_arrow(dtype)) == dtype


@pytest.mark.parametrize("dtype", [pl.Object, pl.Int128, pl.List(pl.Struct({"a": pl.UInt128}))])
def test_a_dtype_that_cannot_be_held_is_refused(dtype):
    with pytest.raises(sm.Unsupported, match="the type"):
        dtypes.to_arrow(dtype)
