"""The pages on Polars and SQL."""

import contextlib

import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.docs import shop
from tests.docs.snippet import shows

pl = pytest.importorskip("polars")
TOTALS = {"user": [3, 2, 1], "total": [11.0, 45.0, 50.0]}


@pytest.fixture
def stocked(snippet):
    shop.stock(snippet.folder)


@shows("README.md", "sm.polars.Engine()")
def test_the_first_query(snippet, stocked, ctx):
    names = snippet.run()
    assert names.totals.sort("price")["price"].to_list() == TOTALS["total"]
    assert names.dearest["price"].to_list() == [40, 30, 20]


@pytest.mark.exhaustive
@shows("README.md", "spanmem sql")
def test_the_first_query_from_a_shell(snippet, stocked):
    assert " 4 " in snippet.shell()


@shows("polars.md", "import polars as pl")
def test_a_whole_program(snippet, stocked, capsys):
    names = snippet.run()
    assert names.frame.to_dict(as_series=False) == TOTALS
    assert names.count.item() == 5
    assert pq.read_table("totals.parquet").to_pydict() == TOTALS
    assert "3 rows" in capsys.readouterr().out


@shows("polars.md", "kept.n_rows_total")
def test_a_kept_result(snippet, stocked, ctx):
    names = snippet.run(pl=pl, engine=sm.polars.Engine(fallback=False))
    assert (names.shown, names.dear.height) == ([5], 4)


@shows("polars.md", "sm.from_polars(dear)")
def test_a_dataset_of_a_query(snippet, stocked, ctx):
    with contextlib.chdir(snippet.folder):
        snippet.run(pl=pl).job(ctx)
    assert sorted(pq.read_table("dear")["price"].to_pylist()) == [11, 20, 30, 40]


@pytest.mark.exhaustive
@shows("polars.md", "spanmem sql -f")
def test_the_commands(snippet, stocked):
    (snippet.folder / "query.sql").write_text("select * from orders where price > 10")
    assert "Cy" in snippet.shell()
    assert pq.read_table("dear.parquet").num_rows == 4


@shows("from-cudf-polars.md", "RayEngine()")
def test_changing_the_engine(snippet, ctx):
    assert snippet.run(lf=pl.LazyFrame({"a": [1, 2]}).sum()).result.item() == 3
