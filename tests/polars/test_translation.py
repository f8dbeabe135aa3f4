"""Constructs that the random plans do not reach, and those that are refused."""

import datetime

import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import spanmem as sm
from spanmem.polars import _private_api

T = pl.LazyFrame(
    {
        "k": [3, 1, None, 1, 2, 3, 1],
        "x": [1.5, None, 4.0, -2.0, 0.5, 7.0, 3.0],
        "s": ["c", "a", "b", None, "a", "c", "b"],
    }
)
U = pl.LazyFrame({"k": [1, 3, 3, 4, None], "y": [0.0, 2.0, 9.0, 1.0, 5.0]})
SIZES = pl.LazyFrame(
    {"e": ["low", "high", "medium", "low"]}, {"e": pl.Enum(["low", "medium", "high"])}
)
DAYS = pl.LazyFrame({"d": [datetime.date(1969, 1, day) for day in (1, 2, 4)]}).with_columns(
    t=col("d").cast(pl.Datetime("ms")), u=col("d") - datetime.date(1969, 1, 3)
)


def sql(text):
    return pl.SQLContext(t=T, u=U).execute(text)


ORDERED = {
    "scalar subquery": sql("select k, (select max(y) from u) m from t"),
    "subquery of one row": sql("select * from t where x > (select y from u where k = 4)"),
    "subquery of no row": sql("select k, (select y from u where k = 9) m from t"),
    "subquery in having": sql(
        "select k from t group by k having sum(x) > (select avg(y) from u) order by k"
    ),
    "not in": sql("select k from t where k not in (select k from u where y < 3) order by k"),
    "not in with a null": sql("select k from t where k not in (select k from u)"),
    "exists": sql("select * from t where exists (select 1 from u where u.k = t.k and y <> x)"),
    "rollup": sql("select k, sum(1) n, sum(x) from t group by rollup(k) order by k, n"),
    "sum of nothing": sql(
        "select sum(x), count(x), count(*), count(distinct s) from t where k > 9"
    ),
    "distinct with an offset": sql("select distinct s from t order by s limit 2 offset 1"),
    "scalars in each row": T.select(col("x") - col("x").mean(), one=1, n=pl.len()),
    "nested aggregates": T.select((col("x") - col("x").mean()).abs().max()),
    "nested in groups": T.group_by("s", maintain_order=True).agg(
        col("k").filter(col("x") == col("x").max()).sum(), first=col("s").first(), one=pl.lit(1)
    ),
    "only literals": T.filter(col("k") > 1).select(a=pl.lit(1), b=pl.lit("b")),
    "one-row frames side by side": pl.concat(
        [T.select(col("x").sum()), U.select(col("y").max())], how="horizontal"
    ),
    "top k by an expression": T.top_k(3, by=col("x") * -1).sort("x"),
    "the same key twice": T.sort(["k", "k", "s"], descending=[True, False, True]),
    "shared row numbers": (
        lambda lf: lf.join(lf, on="i").select(col("k").eq_missing(col("k_right")))
    )(T.unique("k").with_row_index("i")).select(col("k").all()),
    "item of each group": U.unique("k").drop("y").group_by("k").agg(v=col("k").item()).sort("k"),
    "means of times": DAYS.mean(),
    "no columns": T.filter(col("k") > 1).drop("k", "x", "s"),
    "sorted hint": T.sort("k").set_sorted("k").select("k"),
    "nested payload": pl.LazyFrame({"k": [2, 1], "l": [[1], None], "r": [{"a": "x"}, None]}).sort(
        "k"
    ),
}
UNORDERED = {
    "left join with a condition": sql("select * from t left join u on t.k = u.k and x < y"),
    "left join with no key": sql("select * from t left join u on x < y"),
    "inner join with a condition": sql("select * from t join u on t.k = u.k and x + y > 4"),
    "key expressions": T.join(U, left_on=col("k") + 1, right_on=col("k") * 1, how="full"),
    "keys of two types": T.join(U.cast({"k": pl.Int8}), on="k", how="left"),
    "between": T.join_where(U, col("x") > col("y") - 2, col("x") < col("y") + 2),
    "enums that differ": SIZES.join_where(SIZES, col("e") != col("e_right")),
    "enums in order": SIZES.join_where(SIZES, col("e") < col("e_right")),
    "union of a query with itself": sql("select k from t union select k from t"),
}
UNSUPPORTED = {
    "Window": T.select(col("x").sum().over("k")),
    "median": T.group_by("k").agg(col("x").median()),
    "first": T.group_by("k").agg(col("x").first()),
    "implode": T.group_by("k").agg("x"),
    "validate": T.join(U.unique("k"), on="k", validate="m:1"),
    "(?i)as.?of": T.drop_nulls().sort("x").join_asof(U.sort("y"), left_on="x", right_on="y"),
    "horizontal concat": pl.concat([T.select("x"), U.select("y")], how="horizontal_extend"),
    "explode": pl.LazyFrame({"l": [[1, 2]]}).explode("l"),
    "nested type": pl.LazyFrame({"l": [[1, 2], [1]]}).unique(),
    "does not show": T.map_batches(lambda frame: frame),
    "group_by_dynamic|does not show": DAYS.group_by_dynamic("d", every="1d").agg(pl.len()),
    "Int128": T.cast({"k": pl.Int128}),
}


@pytest.mark.parametrize("name", [*ORDERED, *UNORDERED])
def test_gives_what_polars_gives(engine, name):
    lf = (ORDERED | UNORDERED)[name]
    assert_frame_equal(lf.collect(engine=engine), lf.collect(), check_row_order=name in ORDERED)


def test_without_polars_optimizations(local):
    for name, lf in (ORDERED | UNORDERED).items():
        found = lf.collect(engine=local, optimizations=pl.QueryOptFlags.none())
        assert_frame_equal(found, lf.collect(), check_row_order=name in ORDERED)


@pytest.mark.parametrize("construct", UNSUPPORTED)
def test_what_cannot_be_translated_is_named(local, construct):
    with pytest.raises(sm.Unsupported, match=construct):
        UNSUPPORTED[construct].collect(engine=local)


@pytest.mark.parametrize(
    "lf",
    [sql("select (select y from u) m, k from t"), U.filter(col("k") > 9).select(col("y").item())],
)
def test_an_item_of_other_than_one_row_raises_as_in_polars(engine, lf):
    with pytest.raises(pl.exceptions.ComputeError) as wanted:
        lf.collect(engine="in-memory")
    with pytest.raises(pl.exceptions.ComputeError) as found:
        lf.collect(engine=engine)
    assert str(wanted.value).startswith(str(found.value))


def test_an_order_is_restored_only_where_it_is_seen(local):
    centered = T.with_columns(col("x") - col("x").mean())
    assert "sort" in local.explain(centered)
    assert "sort" not in local.explain(centered.group_by("k").agg(col("x").sum()))


def test_a_query_has_the_same_plan_each_time(local):
    text = "select k from t where x > (select avg(y) from u where u.k = t.k)"
    assert local.explain(sql(text)) == local.explain(sql(text))


def test_a_deep_plan_is_translated_and_sent(engine):
    lf = T
    for _ in range(250):
        lf = lf.with_row_index().select("x", k=col("index") + col("k"))
    assert_frame_equal(lf.collect(engine=engine), lf.collect())


def test_an_unknown_plan_version_says_which_polars_to_install(local, monkeypatch):
    monkeypatch.setattr(_private_api, "PLAN_VERSION", 0)
    with pytest.raises(ImportError, match=r"pip install 'polars==2\.2\.\*'"):
        T.collect(engine=local)


def test_sql_counts_more_rows_than_fit_32_bits(local):
    assert "uint32" not in local.explain(sql("select count(*), count(x) from t group by k"))


def test_a_slice_with_no_end_has_no_length(local):
    assert "4294967" not in local.explain(T.filter(col("k") > 0).slice(2)).replace(",", "")
    assert_frame_equal(T.sort("x").slice(2).collect(engine=local), T.sort("x").slice(2).collect())
