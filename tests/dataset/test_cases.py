"""Small inputs that similar systems got wrong."""

import math
from decimal import Decimal

import numpy as np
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


@pytest.mark.parametrize("room", [None, 1 << 15])
def test_every_flat_type_is_a_key(pair, room):
    table = samples.table(0, samples.FLAT, 150)
    names = table.column_names

    def job(ctx):
        with plans.cramped(ctx, room):
            ds = plans.share(ctx, table)
            each = [ds.group_by(name).agg(n=(name, "count")).count() for name in names]
            return each, ds.join(sm.concat([ds, ds]), names, nulls_equal=True).count()

    wanted = [len(set(plans.rows(table.select([name])))) for name in names]
    assert pair.run(job)[0] == (wanted, 300)


@pytest.mark.parametrize(
    ("type", "large"),
    [(pa.int64(), 2**63 - 1), (pa.decimal128(38, 2), Decimal("9" * 36 + ".99"))],
    ids=["int64", "decimal"],
)
def test_a_sum_is_exact_or_an_error(session, type, large):
    def total(*values):
        table = pa.table({"k": [1] * len(values), "v": pa.array(values, type)})
        return plans.run(session, lambda ds: ds.group_by("k").agg(s=("v", "sum")), table, room=256)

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
    found = plans.run(pair, lambda a, b: a.join(b, "k", how).drop("k"), left, right, room=2048)
    wanted = plans.ask(f"select {columns} from l {how} join r using (k)", l=left, r=right)
    plans.assert_same_rows(found, wanted)


def test_one_long_text_that_many_rows_match(tight):
    texts = sm.from_arrow({"k": range(2000), "text": ["x" * 500_000] + [""] * 1999})
    joined = sm.from_arrow({"k": np.zeros(4000, int)}).head(300).join(texts, "k")
    assert sum(table.nbytes for table in joined.iter_batches()) > 300 * 500_000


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
