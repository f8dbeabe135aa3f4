"""Ordered dictionaries sort and compare by their order, as pandas' ordered categoricals do."""

import operator
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests import plans, samples

LEVELS = ["none", "low", "unused", "medium", "high"]
DTYPE = pd.CategoricalDtype(LEVELS, ordered=True)
INEQUALITIES = [operator.lt, operator.le, operator.gt, operator.ge]


def chunk(values, categories, codes="int8"):
    numbers = [None if value is None else categories.index(value) for value in values]
    entries = pa.array(categories, pa.string())
    return pa.DictionaryArray.from_arrays(pa.array(numbers, codes), entries, ordered=True)


def rated(rows, seed=0):
    """Make a table whose chunks have different categories, and pandas' frame of the same rows."""
    rng, chunks = np.random.default_rng(seed), []
    for categories in (["medium", "high"], [], ["low", "medium", "high"], LEVELS):
        used = [None, *(level for level in categories if level != "unused")]
        chunks.append(chunk([used[i] for i in rng.integers(0, len(used), rows // 4)], categories))
    table = pa.table({"c": pa.chunked_array(chunks), "i": np.arange(rows)})
    table = table.append_column("k", [rng.integers(0, rows // 3, rows)])
    return table, pd.DataFrame(table.to_pydict()).astype({"c": DTYPE})


def assert_same(found, wanted):
    pd.testing.assert_frame_equal(found.to_pandas(), wanted.reset_index(drop=True))


@pytest.mark.parametrize("operator_budget", [None, 1 << 12])
@pytest.mark.parametrize("descending", [False, True])
def test_sort(session, descending, operator_budget):
    table, frame = rated(1200)
    wanted = frame.sort_values(["c", "k"], ascending=not descending, kind="stable")
    found = plans.run(
        session, lambda ds: ds.sort(["c", "k"], descending), table, operator_budget=operator_budget
    )
    assert_same(found, wanted)


@pytest.mark.parametrize("descending", [False, True])
def test_head_after_sort(pair, descending):
    table, frame = rated(100_000)
    wanted = frame.sort_values("c", ascending=not descending, kind="stable").head(5000)
    assert_same(plans.run(pair, lambda ds: ds.sort("c", descending).head(5000), table), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("operator_budget", [None, 1 << 12])
def test_min_and_max(session, operator_budget):
    table, frame = rated(1200)
    extremes = {"least": ("c", "min"), "n": ("c", "count"), "greatest": ("c", "max")}
    found = plans.run(
        session,
        lambda ds: ds.group_by("k").agg(**extremes).sort("k"),
        table,
        operator_budget=operator_budget,
    )
    assert_same(found, frame.groupby("k", as_index=False).agg(**extremes))
    assert found["least"].type == table["c"].type
    for rows, wanted in [(table, ("none", frame.c.count(), "high")), (table[:0], (None, 0, None))]:
        found = plans.run(session, lambda ds: ds.group_by().agg(**extremes), rows)
        assert plans.rows(found) == [wanted]


def test_comparisons_with_values_and_columns(ctx):
    (left, a), (right, b) = rated(200), rated(200, seed=1)
    wide = right["c"].cast(pa.dictionary(pa.int32(), pa.large_string(), ordered=True))
    x, y = sm.Table.from_arrow(left)["c"], sm.Table.from_arrow({"c": wide})["c"]
    for op in INEQUALITIES:
        for found, wanted, null in [
            (op(x, "medium"), op(a.c, "medium"), a.c.isna()),
            (op("unused", x), op("unused", a.c), a.c.isna()),
            (op(x, y), op(a.c, b.c), a.c.isna() | b.c.isna()),
        ]:
            assert found.to_arrow() == pa.chunked_array([pa.array(wanted, mask=null.to_numpy())])
    assert (x < None).to_arrow().null_count == 200
    assert not any((x == "absent").to_arrow().to_pylist())


def test_a_filter_after_an_outer_join_and_filling_its_nulls(session):
    table, frame = rated(400)
    table, frame = table[300:], frame[300:]
    keys = pa.table({"i": np.arange(250, 400)})

    def build(keys, ds):
        filled = keys.join(ds, "i", "left").with_columns(c=lambda t: t["c"].fill_null("none"))
        return filled.sort(["c", "i"]).filter(lambda t: t["c"] < "medium").select("i", "c")

    wanted = keys.to_pandas().merge(frame, "left", "i").fillna({"c": "none"})
    wanted = wanted[wanted.c < "medium"].sort_values(["c", "i"])[["i", "c"]]
    assert_same(plans.run(session, build, keys, table), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("operator_budget", [None, 1 << 12])
def test_the_order_and_unused_categories_travel_with_the_rows(session, operator_budget):
    table, frame = rated(400)
    keys = pa.table({"i": np.arange(-50, 350)})
    for build, wanted in [
        (lambda ds, _: ds.shuffle("k").persist(), frame),
        (lambda ds, _: sm.concat([ds.head(100), ds]).distinct("i"), frame),
        (lambda ds, keys: keys.join(ds, "i", "left"), keys.to_pandas().merge(frame, "left")),
        (lambda ds, _: ds.group_by("c").agg(i=("i", "min")), frame.drop_duplicates("c")),
    ]:
        found = plans.run(session, build, table, keys, operator_budget=operator_budget)
        assert_same(found.select(["c", "i"]).sort_by("i"), wanted[["c", "i"]])


def test_files_with_different_categories_and_a_round_trip(session, tmp_path):
    table, frame = rated(400)
    for number, batch in enumerate(table.to_batches()):
        pq.write_table(pa.table(batch), tmp_path / f"{number}.parquet")

    def job(ctx):
        sm.read_parquet(tmp_path / "*.parquet").shuffle("k", 4).write_parquet(tmp_path / "out")
        return sm.read_parquet(tmp_path / "out").sort(["c", "i"]).collect()

    assert_same(session.run(job)[0], frame.sort_values(["c", "i"]))


def test_a_row_group_made_of_chunks_with_different_categories(ctx, tmp_path):
    chunks = [chunk([None], [], "int32"), chunk(["high", "none", "low"], LEVELS, "int32")]
    sm.from_arrow({"c": pa.chunked_array(chunks)}).write_parquet(tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out")["c"].dtype == DTYPE


@pytest.mark.parametrize(
    "categories",
    [
        pa.array([3, 1, 2]),
        pa.array([2.5, -1.0, 0.0]),
        pa.array(["c", "a", "b"], pa.string_view()),
        pa.array(map(Decimal, (3, 1, 2)), pa.decimal128(5, 1)),
        pa.array([3, 1, 2], pa.int32()).cast(pa.date32()),
    ],
    ids=lambda categories: str(categories.type),
)
def test_categories_of_any_flat_type(ctx, categories):
    chunks = [
        pa.DictionaryArray.from_arrays(pa.array([1, 0], "uint8"), entries, ordered=True)
        for entries in (categories[1:], categories[:2])
    ]
    table, (low, middle, high) = pa.table({"c": pa.chunked_array(chunks)}), categories.to_pylist()
    assert sm.from_arrow(table).sort("c").collect()["c"].to_pylist() == [low, middle, middle, high]
    column = sm.Table.from_arrow(table)["c"]
    assert (column >= middle).to_arrow().to_pylist() == [True, True, True, False]
    one_array = sm.Table.from_arrow(samples.DeviceArrayOnly(sm.Table.from_arrow(table)))
    assert one_array.to_arrow()["c"].chunk(0).dictionary.to_pylist() == [low, middle, high]


def test_repeated_and_null_entries(ctx):
    column = pa.DictionaryArray.from_arrays([3, 1, 2, 0], ["z", None, "a", "z"], ordered=True)
    ds = sm.from_arrow({"c": column, "i": range(4)})
    assert ds.sort("c").collect()["i"].to_pylist() == [0, 3, 2, 1]
    assert plans.rows(ds.group_by().agg(a=("c", "min"), b=("c", "max")).collect()) == [("z", "a")]


def test_a_polars_enum(ctx):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"c": pl.Series(["high", None, "low", "medium"], dtype=pl.Enum(LEVELS))})
    ds = sm.from_arrow(frame).with_columns(c=lambda t: t["c"].fill_null("none"))
    found = ds.filter(lambda t: t["c"] < "high").sort("c").collect()
    wanted = frame.select(pl.col("c").fill_null("none")).filter(pl.col("c") < "high").sort("c")
    assert found["c"].to_pylist() == wanted["c"].to_list() == ["none", "low", "medium"]


def test_a_cast_to_other_codes_and_where_keep_the_order(ctx):
    wide = pa.dictionary(pa.int32(), pa.string(), ordered=True)
    table = {"a": chunk(["high", "medium"], LEVELS[3:]), "b": chunk(["low", "none"], LEVELS)}
    t = sm.Table.from_arrow(table | {"first": [True, False]})
    assert t["b"].cast(wide).to_arrow().chunk(0) == chunk(["low", "none"], LEVELS, "int32")
    chosen = sm.where(t["first"], t["a"], t["b"].cast(wide))
    assert chosen.to_arrow().chunk(0) == chunk(["high", "none"], LEVELS, "int32")
    assert (t["b"].cast(pa.string()) < "m").to_arrow().to_pylist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "words"),
    [(["high", "low"], "disagree on whether"), (["low", "medium"], "no chunk .* says whether")],
)
def test_orders_that_conflict_or_leave_a_gap_are_refused(session, second, words):
    chunks = [chunk(["low", "high"] * 3, ["low", "high"]), chunk(second * 7, second)]
    table = pa.table({"c": pa.chunked_array(chunks)})
    for build in (
        lambda ds: ds.sort("c"),
        lambda ds: ds.sort("c").head(1),
        lambda ds: ds.group_by().agg(top=("c", "max")),
    ):
        with pytest.raises(ValueError, match=f"{words} .*the same categories"):
            plans.run(session, build, table)
    found = plans.run(session, lambda ds: ds.filter(lambda t: t["c"] != "absent"), table)
    assert found["c"].to_pylist() == table["c"].to_pylist()


def test_what_has_no_place_in_the_order_is_refused(ctx):
    columns = {"c": chunk(["low"], LEVELS), "backwards": chunk(["low"], LEVELS[::-1])}
    columns["apart"] = chunk(["hot"], ["cold", "hot"])
    t = sm.Table.from_arrow(columns | {"text": ["low"], "flag": [True]})
    for mistake, error, words in [
        (lambda: t["c"] < "absent", ValueError, "'absent' is not among the categories of .*'c'"),
        (lambda: t["c"].fill_null("absent"), ValueError, "not among the categories"),
        (lambda: t["c"] < 1, TypeError, "cannot compute"),
        (lambda: t["c"].fill_null(1), TypeError, "no type in common"),
        (lambda: t["text"] < t["c"], TypeError, "only one of them has an order"),
        (lambda: t["c"] < t["backwards"], ValueError, "disagree"),
        (lambda: sm.where(t["flag"], t["c"], t["backwards"]), ValueError, "disagree"),
        (lambda: sm.where(t["flag"], t["c"], t["apart"]) < "low", ValueError, "no common order"),
        (lambda: t["text"].cast(t["c"].type), TypeError, "nothing says what its order is"),
    ]:
        with pytest.raises(error, match=words):
            mistake()


@pytest.mark.parametrize("type", [pa.int64(), pa.time64("ns"), pa.float16(), pa.decimal64(15, 2)])
@pytest.mark.parametrize("nested", [False, True])
def test_an_order_that_parquet_would_lose_is_refused(ctx, tmp_path, type, nested):
    def table(categories):
        entries = pa.array(categories, type)
        column = pa.DictionaryArray.from_arrays([0, 1, 2], entries, ordered=True)
        return pa.table({"c": pa.StructArray.from_arrays([column], ["in"]) if nested else column})

    with pytest.raises(ValueError, match=r"column 'c' .* lose the order of its categories"):
        sm.from_arrow(table([3, 1, 2])).write_parquet(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    ascending = table([1, 2, 3])
    sm.from_arrow(ascending).write_parquet(tmp_path / "out")
    found = pq.read_table(tmp_path / "out").flatten()[0]
    assert found.chunk(0).cast(type) == pa.array([1, 2, 3], type)


def test_categories_inside_a_list_keep_their_order_or_are_refused(ctx, tmp_path):
    def lists(*categories):
        chunks = [pa.ListArray.from_arrays([0, 1], chunk(["medium"], own)) for own in categories]
        return sm.from_arrow(pa.table({"c": pa.chunked_array(chunks), "i": [1, 0]}))

    upper, lower = ["medium", "high"], ["low", "medium"]
    found = lists(lower, upper).sort("i").collect()["c"].chunk(0).values
    assert found.dictionary.to_pylist() == ["low", "medium", "high"]
    with pytest.raises(ValueError, match="would change their order"):
        lists(upper, lower).sort("i").collect()
    lists(upper, lower).write_parquet(tmp_path / "out")
    chunks = sm.read_parquet(tmp_path / "out").collect()["c"].chunks
    assert [own.values.dictionary.to_pylist() for own in chunks] == [upper, lower]
