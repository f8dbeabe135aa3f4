"""`from_polars`, and Polars' expressions over columns whose types are not Polars' own."""

import datetime

import polars as pl
import pyarrow as pa
import pytest
from polars import col

import spanmem as sm

EDGES = pl.DataFrame({"a": [1, 2, 3, 4], "b": ["w", "x", "y", "z"]})


def test_from_polars_counts_a_frame_once(session):
    def job(ctx):
        with sm.polars.Engine() as engine:
            kept = EDGES.lazy().execute(engine=engine).lazy()
            ds = sm.from_polars(kept.filter(col("a") > 1).join(EDGES.lazy(), on="a"))
            del kept
            return sm.from_polars(EDGES).count(), ds.sort("a").collect()["b_right"].to_pylist()

    assert session.run(job) == [(4, ["x", "y", "z"])] * session.size


def test_from_polars_never_falls_back(ctx):
    with pytest.raises(sm.Unsupported, match="Window"):
        sm.from_polars(EDGES.lazy().select(col("a").sum().over("b")))
    with pytest.raises(TypeError, match="takes a LazyFrame"):
        sm.from_polars(EDGES.to_arrow())


@pytest.fixture
def ds(ctx):
    sizes = pa.DictionaryArray.from_arrays(
        pa.array([1, 0], pa.int8()), ["low", "high"], ordered=True
    )
    columns = {
        "text": pa.array(["ab", None]),
        "at": pa.array([0, 86_400], pa.timestamp("s")),
        "size": sizes,
        "span": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
    }
    return sm.from_arrow(pa.table(columns))


def test_columns_that_are_passed_on_keep_their_types(ds):
    later = ds.filter(col("at") > datetime.datetime(1970, 1, 1, 12))
    found = later.with_columns(day=col("at").dt.day(), loud=col("size") == "low").collect()
    assert found.select(ds.schema.names) == ds.collect().slice(1)
    assert found.select(["day", "loud"]).to_pylist() == [{"day": 2, "loud": True}]


def test_aggregates_of_such_columns(ds):
    found = ds.group_by().agg(last=col("at").max(), least=col("text").min(), n=pl.len()).collect()
    assert found.to_pylist() == [{"last": datetime.datetime(1970, 1, 2), "least": "ab", "n": 2}]


def test_what_polars_would_misunderstand_is_refused(ds):
    with pytest.raises(sm.Unsupported, match="'span'"):
        ds.filter(col("span") == b"")
    with pytest.raises(sm.Unsupported, match="categories have an order"):
        ds.filter(col("size") > "low")
    in_order = col("size").cast(pl.Enum(["low", "high"]))
    assert ds.filter(in_order > "low").collect()["text"].to_pylist() == ["ab"]


def test_a_dataset_outlives_the_engine_that_kept_its_rows(ctx):
    with sm.polars.Engine() as engine:
        dataset = sm.from_polars(pl.LazyFrame({"n": [1, 2]}).execute(engine=engine).lazy())
    assert dataset.collect().to_pydict() == {"n": [1, 2]}
