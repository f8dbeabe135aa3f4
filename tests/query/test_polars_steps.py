"""Polars' expressions in a dataset's steps."""

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests import plans

pl = pytest.importorskip("polars")

ROWS = pa.table(
    {
        "k": np.arange(200) % 7,
        "x": pa.array(np.arange(200) / 4, mask=np.arange(200) % 7 == 3),
        "s": list(map(str, range(200))),
    }
)


def test_steps_give_what_polars_gives(pair):
    def build(rows):
        return (
            rows.filter(pl.col("s").str.contains("1") | (pl.col("x") > 40))
            .with_columns(y=pl.col("x") * 2, k=pl.col("k") % 4)
            .select("k", "y", (pl.col("x") + 1).alias("z"))
            .group_by("k")
            .agg(m=pl.col("y").mean(), total=(pl.col("y") * pl.col("z")).sum(), n=pl.len())
        )

    plans.assert_same_rows(plans.run(pair, build, ROWS), build(pl.DataFrame(ROWS)).to_arrow())


def test_with_no_keys_there_is_one_row(ctx):
    totals = sm.from_arrow(ROWS).group_by().agg(top=pl.col("k").max(), n=pl.col("x").count())
    assert totals.collect().to_pylist() == [{"top": 6, "n": 171}]


def test_a_name_is_no_pattern(ctx):
    ds = sm.from_arrow({"*": [1, 1], "^a$": [2, 2], "a": [3, 4]})
    assert ds.select("^a$", pl.col("a") + 1).collect().to_pydict() == {"^a$": [2, 2], "a": [4, 5]}
    assert ds.group_by("*").agg(n=pl.col("a").sum()).collect().to_pydict() == {"*": [1], "n": [7]}


def test_mistakes_fail_as_the_plan_is_built(ctx):
    ds = sm.from_arrow(ROWS)
    for mistake, error, words in [
        (lambda: ds.filter(pl.col("nope") > 1), pl.exceptions.ColumnNotFoundError, "nope"),
        (lambda: ds.select("nope", pl.col("k")), KeyError, "no column 'nope'"),
        (lambda: ds.with_columns(a=pl.col("k"), b=1), TypeError, "for none, but 'b' is 1"),
        (lambda: ds.group_by("k").agg(a=pl.len(), b=("x", "sum")), TypeError, "for none"),
        (lambda: ds.with_columns(a=pl.col("x").ewm_mean(com=1)), sm.Unsupported, "ewm|Ewm"),
    ]:
        with pytest.raises(error, match=words):
            mistake()
