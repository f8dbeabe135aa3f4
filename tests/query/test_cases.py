"""Small inputs that similar systems got wrong."""

import math
from collections import Counter
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spanmem as sm
from tests import oracle, plans, samples


@pytest.mark.parametrize("partitions", [None, 1, 7, 300])
def test_integers_of_two_widths_match(session, partitions):
    def build(a, b):
        return a.shuffle("k", partitions).join(b.shuffle("k", partitions), "k")

    narrow, wide = (pa.table({"k": pa.array(range(1000), type)}) for type in ("int32", "int64"))
    found, plan = plans.explained(session, build, narrow, wide)
    assert found.sort_by("k") == narrow
    assert "last run: no shuffle" in plan


def test_partitions_of_keys_that_hash_apart_are_not_trusted(session):
    days = pa.table({"k": pa.array(range(1000), pa.int32()).cast(pa.date32())})
    stamps = days.cast(pa.schema({"k": pa.timestamp("s")}))
    found = plans.run(
        session, lambda a, b: a.shuffle("k", 8).join(b.shuffle("k", 8), "k"), days, stamps
    )
    assert found.sort_by("k") == days


def test_zeros_nans_and_null_are_three_groups(session):
    nans = np.array([0x7FF8000000000001, 0xFFF0000000000002], np.uint64).view(np.float64)
    keys = pa.array([0.0, nans[0], None, -0.0, nans[1]])
    found = plans.run(
        session, lambda ds: ds.group_by("k").agg(n=(None, "count")), pa.table({"k": keys})
    )
    assert set(plans.rows(found)) == {(0, 2), ("nan", 2), (None, 1)} and len(found) == 3


def test_dictionaries_in_different_orders(session):
    chunks = [
        pa.DictionaryArray.from_arrays([0, 0, 1], entries) for entries in (["a", "b"], ["b", "a"])
    ]
    table = pa.table({"k": pa.chunked_array(chunks)})
    found = plans.run(session, lambda ds: ds.group_by("k").agg(n=(None, "count")).sort("k"), table)
    assert plans.rows(found) == [("a", 3), ("b", 3)]
    assert found["k"].type == table["k"].type


def test_categories_that_together_outgrow_their_codes(session):
    def chunk(first):
        codes = pa.array(np.arange(200) % 100, pa.int8(), np.arange(200) == 7)
        return pa.DictionaryArray.from_arrays(codes, [f"c{first + i}" for i in range(100)])

    order = np.random.default_rng(0).permutation(600)
    table = pa.table({"c": pa.chunked_array(map(chunk, (0, 50, 200))), "v": order})
    other = pa.table({"c": pa.array(["c3", "new"], pa.dictionary(pa.int16(), pa.string()))})
    plain = table.cast(pa.schema({"c": pa.string(), "v": pa.int64()}))
    for build, sql in [
        (lambda t, _: t.sort("v"), "from t"),
        (lambda t, _: t.sort("v").head(400), "from t where v < 400"),
        (lambda t, _: t.select("c").distinct(), "select distinct c from t"),
        (lambda t, _: t.group_by("c").agg(s=("v", "sum")), "select c, sum(v) s from t group by c"),
        (lambda t, _: t.join(t, "v").drop("c_right"), "from t"),
    ]:
        found = plans.run(session, build, table, other)
        assert found["c"].type == table["c"].type
        plans.assert_same_rows(found, plans.ask(sql, t=plain))
    found = plans.run(session, lambda a, b: a.join(b, "c", "full"), table, other)
    assert Counter(plans.rows(found)) == Counter([*plans.rows(plain), ("new", None)])


@pytest.mark.parametrize("rows", [(2, 0), (0, 2), (60, 50)], ids=str)
def test_a_full_join_keeps_every_type(session, rows):
    types = samples.FLAT + samples.NESTED
    left, right = (
        samples.table(side, types, count).append_column("k", pa.array(np.arange(count) + 30 * side))
        for side, count in enumerate(rows)
    )
    found = plans.run(session, lambda a, b: a.join(b, "k", "full").sort("k"), left, right)
    names = left.column_names[:-1]
    assert found.column_names == [*names, "k", *(f"{name}_right" for name in names)]
    for side, table in ((found.select(names), left), (found.drop([*names, "k"]), right)):
        assert side.schema.types == types
        assert [field.metadata for field in side.schema] == [f.metadata for f in table.schema][:-1]
        own = dict(zip(table["k"].to_pylist(), oracle.rows_of(table.drop("k")), strict=True))
        absent = repr((None,) * len(types))
        assert oracle.rows_of(side) == [own.get(key, absent) for key in found["k"].to_pylist()]
    assert len(found) == len({*left["k"].to_pylist(), *right["k"].to_pylist()})


@pytest.mark.slow
@pytest.mark.parametrize("operator_budget", [None, 1 << 15])
def test_every_flat_type_is_a_key(pair, operator_budget):
    table = samples.table(0, samples.FLAT, 150)
    names = table.column_names

    def job(ctx):
        with plans.cramped(ctx, operator_budget):
            ds = plans.share(ctx, table)
            each = [ds.group_by(name).agg(n=(name, "count")).count() for name in names]
            return each, ds.join(sm.concat([ds, ds]), names, nulls_equal=True).count()

    wanted = [len(set(plans.rows(table.select([name])))) for name in names]
    assert pair.run(job)[0] == (wanted, 300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type", "large"),
    [(pa.int64(), 2**63 - 1), (pa.decimal128(38, 2), Decimal("9" * 36 + ".99"))],
    ids=["int64", "decimal"],
)
def test_a_sum_is_exact_or_an_error(session, type, large):
    def total(*values):
        table = pa.table({"k": [1] * len(values), "v": pa.array(values, type)})
        return plans.run(
            session, lambda ds: ds.group_by("k").agg(s=("v", "sum")), table, operator_budget=256
        )

    negative = Decimal(large).copy_negate() if type != pa.int64() else -large
    assert total(*[large] * 30, *[negative] * 29)["s"].to_pylist() == [large]
    for values in ([large, 1], [large] * 4, [negative] * 3):
        with pytest.raises(OverflowError, match="the sum of column 'v' does not fit"):
            total(*values)


def test_aggregates_of_nothing_and_of_unusual_types(session):
    table = pa.table(
        {
            "x": pa.array([1e9 + 1, 1e9 + 2, 1e9 + 3, None]),
            "flag": [True, True, False, None],
            "span": pa.array([1, 2, 3, None], pa.duration("s")),
            "id": pa.array([b"bb", b"aa", b"cc", None], pa.binary(2)),
            "tags": [[1], None, [], None],
            "none": pa.nulls(4),
        }
    )
    wanted = {"var": ("x", "var"), "flags": ("flag", "sum"), "spans": ("span", "sum")}
    wanted |= {"least": ("id", "min"), "lists": ("tags", "count"), "nones": ("none", "sum")}
    wanted |= {"top": ("none", "max"), "kinds": ("flag", "count_distinct"), "n": (None, "count")}
    whole, nothing = (
        plans.run(session, lambda ds: ds.group_by().agg(**wanted), rows)
        for rows in (table, table[:0])
    )
    six = pa.scalar(6, pa.duration("s")).as_py()
    assert plans.rows(whole) == [(1, 2, six, b"aa", 2, None, None, 2, 4)]
    assert plans.rows(nothing) == [(None, None, None, None, 0, None, None, 0, 0)]


@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_a_key_that_is_too_frequent_on_both_sides(pair, how):
    left = pa.table({"k": [7] * 150 + [1, 2, None], "v": range(153)})
    right = pa.table({"k": [7] * 120 + [2, 3, None], "w": range(123)})
    columns = "v" if how in ("semi", "anti") else "v, w"
    found = plans.run(
        pair, lambda a, b: a.join(b, "k", how).drop("k"), left, right, operator_budget=2048
    )
    wanted = plans.ask(f"select {columns} from l {how} join r using (k)", l=left, r=right)
    plans.assert_same_rows(found, wanted)


def test_one_long_text_that_many_rows_match(tight):
    texts = sm.from_arrow({"k": range(2000), "text": ["x" * 500_000] + [""] * 1999})
    joined = sm.from_arrow({"k": np.zeros(4000, int)}).head(300).join(texts, "k")
    assert sum(table.nbytes for table in joined.iter_batches()) > 300 * 500_000


@pytest.mark.slow
def test_large_dictionaries_that_differ_between_batches(tight):
    def chunk(n):
        return pa.array([f"{n}-{i:040}" for i in range(15_000)]).dictionary_encode()

    order = np.random.default_rng(0).permutation(450_000)
    table = pa.table({"d": pa.chunked_array(map(chunk, range(30))), "k": order})
    found = sm.from_arrow(table).sort("k").collect()
    assert found["d"].type == table["d"].type
    assert found["d"].cast("string") == table["d"].cast("string").take(order.argsort())


def test_floats_sort_with_nan_above_all_and_null_last(session):
    table = pa.table({"x": [1.0, None, math.nan, -math.inf, math.inf]})
    up, down = (plans.run(session, lambda ds, d=d: ds.sort("x", d), table) for d in (False, True))
    assert plans.rows(up) == [(-math.inf,), (1,), (math.inf,), ("nan",), (None,)]
    assert plans.rows(down) == [("nan",), (math.inf,), (1,), (-math.inf,), (None,)]


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_a_semi_join_with_one_key_that_fills_both_sides(tight, how):
    left = sm.from_arrow({"k": np.r_[np.zeros(2_500_000, int), 1]})
    right = sm.from_arrow({"k": np.zeros(2_500_000, int)})
    assert left.join(right, "k", how).count() == {"semi": 2_500_000, "anti": 1}[how]


@pytest.mark.parametrize("how", ["inner", "full", "anti"])
def test_null_keys_are_no_hot_key(tight, how, monkeypatch):
    monkeypatch.delattr("spanmem.query.physical.join.partitioned._block_by_block")
    keys = np.arange(500_000)
    ds = sm.from_arrow({"k": pa.array(keys, mask=keys >= 10), "v": keys})
    assert ds.join(ds, "k", how).count() == {"inner": 10, "full": 999_990, "anti": 499_990}[how]


def test_keys_that_the_other_type_cannot_hold_match_nothing(ctx):
    days = sm.from_arrow({"k": [date(9999, 12, 31), date(2020, 1, 1), date(1, 1, 1), None]})
    stamps = sm.from_arrow({"k": pa.array([datetime(2020, 1, 1)], pa.timestamp("ns")), "v": [1]})
    found = days.join(stamps, "k", "left").sort("k").collect()
    assert found["v"].to_pylist() == [None, 1, None, None] and found["k"].null_count == 1
    with pytest.raises(OverflowError, match=r"key 'k' \(date32"):
        days.join(stamps, "k", "full").collect()


def test_text_that_grows_far_beyond_its_batch(tight):
    urls = pa.array([f"{i:0300}" for i in range(1000)])
    ds = sm.from_arrow({"url": pa.DictionaryArray.from_arrays(np.arange(200_000) % 1000, urls)})
    assert ds.group_by("url").agg(n=(None, "count")).collect()["n"].to_pylist() == [200] * 1000
    assert ds.filter(lambda t: t["url"] == urls[7]).count() == 200
    assert ds.sort("url", True).head(1).collect()["url"].to_pylist() == [urls[-1].as_py()]
    wide = sm.from_arrow({"i": np.arange(60_000)}).with_columns(
        a="x" * 1000, b=lambda t: sm.where(t["i"] > 9, "y" * 500, "z")
    )
    assert wide.filter(lambda t: t["b"] > t["a"]).count() == 60_000


def test_what_pandas_remembers_follows_the_columns(ctx, tmp_path):
    frame = pd.DataFrame(
        {"a": pd.array([2, 1], "Int64"), "b": ["3", "4"], "c": pd.array([1, None], "Int8")}
    )
    ds = sm.from_arrow(pa.table(frame.rename_axis("row")))
    ds = ds.with_columns(a=lambda t: t["a"] / 4).rename({"a": "b", "b": "a"}).sort("b")
    ds.write_parquet(tmp_path / "out")
    wanted = pd.DataFrame({"b": [0.25, 0.5], "a": ["4", "3"], "c": pd.array([None, 1], "Int8")})
    wanted.index = pd.Index([1, 0], name="row")
    pd.testing.assert_frame_equal(ds.collect().to_pandas(), wanted)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), wanted)
    many = sm.from_arrow({"x": range(9)})
    assert many.map_batches(lambda t: t.to_arrow().to_pandas().query("x in (1, 2, 7)")).count() == 3


def test_a_total_of_each_batch_is_not_taken_for_a_total_of_all_rows(ctx):
    ds = sm.from_arrow({"x": [1, 2]})
    with pytest.raises(ValueError, match="only some rows at a time"):
        ds.with_columns(total=lambda t: int(t["x"].values.sum())).collect()
    assert ds.with_columns(one=lambda t: 1).collect()["one"].to_pylist() == [1, 1]
