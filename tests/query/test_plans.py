"""Building plans, what they choose, and the actions that run them."""

import gc
import re
import threading
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.parquet.reader.source import ParquetSource
from tests import plans

ROWS = pa.table({"k": np.arange(1000) % 37, "v": np.arange(1000), "s": list(map(str, range(1000)))})


def test_functions_of_tables(session):
    def build(ds):
        return (
            ds.filter(lambda t: (t["k"] > 3) | sm.where(t["k"] == 0, None, False))
            .with_columns(
                k=lambda t: t["v"], v=lambda t: t["k"], one=1, sum=lambda t: t["one"] + t["v"]
            )
            .with_columns(double=lambda t: t["k"].values * 2)
            .map_batches(
                lambda t: {"k": t["k"], "all": t["v"] + t["sum"] + t["double"], "s": t["s"]}
            )
            .filter(lambda t: pc.ends_with(t["s"].to_arrow(), "7"))
            .rename({"k": "s", "s": "k"})
            .drop("k")
        )

    sql = "select v as s, k + 1 + 3 * v as all from t where k > 3 and s like '%7' order by v"
    assert plans.run(session, build, ROWS, operator_budget=4096) == plans.ask(sql, t=ROWS)


def test_map_batches_with_a_schema_sees_only_rows(ctx):
    def twice(table):
        assert len(table)
        return pa.concat_tables([table.to_arrow()] * 2)

    assert sm.from_arrow(ROWS).map_batches(twice, ROWS.schema).count() == 2000
    with pytest.raises(TypeError, match="'v' is in a batch but not in its schema"):
        sm.from_arrow(ROWS).map_batches(twice, ROWS.select(["k"]).schema).count()
    never_null = pa.schema([pa.field("x", pa.int64(), False)])
    with pytest.raises(ValueError, match="gave nulls for"):
        sm.from_arrow(ROWS).map_batches(lambda t: {"x": [1, None]}, never_null).count()


def test_a_concat_keeps_its_order_on_any_ranks(session, tmp_path):
    def job(ctx):
        a, b, c = (plans.share(ctx, part, 50) for part in (ROWS[:300], ROWS[300:310], ROWS[310:]))
        whole = sm.concat([sm.concat([a, b.select("v", "s", "k")]).persist(), c])
        whole.write_parquet(tmp_path / "out")
        own = [table.to_arrow() for table in whole.iter_batches()]
        return whole.collect(), whole.head(305).collect(), whole.count(), own

    wholes, heads, counts, own = zip(*session.run(job), strict=True)
    assert (
        all(whole == ROWS for whole in wholes) and heads[0] == ROWS[:305] and set(counts) == {1000}
    )
    assert pq.read_table(tmp_path / "out") == ROWS == pa.concat_tables(chain(*own))


@pytest.mark.parametrize(("rows", "size"), [(1000, 64), (129, 64), (1, 5), (0, 5), (1000, None)])
def test_batches_with_collective_calls_between_them(session, rows, size):
    def job(ctx):
        ds = plans.share(ctx, ROWS[:rows], 100)
        plain = [len(table) for table in ds.iter_batches(size)]
        even = []
        for table in ds.sort("v").iter_batches(size, equal_steps=True):
            sm.barrier()
            even.append(table.to_arrow())
        next(ds.sort("v").iter_batches(size), None)
        next(ds.filter(lambda t: t["v"] > 0).iter_batches(size), None)
        return plain, even

    plain, even = zip(*session.run(job), strict=True)
    assert sum(map(sum, plain)) == rows
    assert not size or all(set(sizes[:-1]) <= {size} for sizes in plain)
    assert len({len(tables) for tables in even}) == 1
    assert all(len(table) <= (size or rows) for tables in even for table in tables)
    assert pa.concat_tables([ROWS[:0], *chain(*even)]) == ROWS[:rows]


def test_stopping_early_stops_the_reading(tight, tmp_path):
    pq.write_table(pa.table({"v": np.arange(2_000_000)}), tmp_path / "f.parquet", 20_000)
    seen, before = [], set(threading.enumerate())
    ds = sm.read_parquet(tmp_path / "f.parquet").filter(
        lambda t: seen.append(len(t)) or t["v"] >= 0
    )
    assert ds.head(3).collect()["v"].to_pylist() == [0, 1, 2]
    for _ in ds.iter_batches(10):
        break
    assert sum(seen) < 1_500_000
    assert not [
        t for t in set(threading.enumerate()) - before if re.search("actor|read|net", t.name)
    ]
    tight.memory.reserve(0.9, "host").close()


def test_each_action_runs_the_plan_unless_it_is_persisted(tight):
    seen = []
    ds = sm.from_arrow(ROWS).filter(lambda t: seen.append(len(t)) or t["v"] < 10)
    assert (ds.count(), ds.count(), seen) == (10, 10, [0, 1000, 1000])
    with ds.persist() as kept:
        made = kept.sort("v", True)
        assert (made.count(), kept.count(), len(seen)) == (10, 10, 4)
    with pytest.raises(ValueError, match="closed"):
        made.count()


def test_a_small_side_is_broadcast_and_large_ones_are_filtered_and_shuffled(pair):
    large = pa.table({"k": np.arange(200_000), "v": np.arange(200_000)})

    def job(ctx, rows, how):
        with plans.cramped(ctx, 1 << 18):
            before = ctx.stats().sent_bytes
            keys = plans.share(ctx, pa.table({"k": np.arange(rows) * 7}))
            joined = plans.share(ctx, large).join(keys, "k", how)
            return joined.count(), ctx.stats().sent_bytes - before

    def outcome(rows, how):
        counts, sent = zip(*pair.run(job, rows, how), strict=True)
        return counts[0], sum(sent) / (8 * len(large))

    assert outcome(2000, "left") == (200_000, pytest.approx(0, abs=0.05))
    assert outcome(20_000, "left") == (200_000, pytest.approx(0.55, abs=0.05))
    assert outcome(20_000, "inner") == (20_000, pytest.approx(0.15, abs=0.05))


def test_explain(ctx):
    ds, small = sm.from_arrow(ROWS), sm.from_arrow(ROWS[:5].select(["k"]))
    query = ds.join(small, "k").group_by("k").agg(n=("v", "sum")).sort("n", True).head(2)
    assert query.collect().num_rows == 2
    assert query.explain().splitlines() == [
        "head 2",
        "  sort by n descending, as a range shuffle",
        "    top 2 of each rank by n descending",
        "      group by k: n = sum(v)",
        "        inner join on k, by broadcast or shuffle [last run: broadcast the right side]",
        "          select k, v",
        "            runtime filters on k",
        "              from arrow: k, v, s",
        "          runtime filters on k",
        "            from arrow: k",
    ]


@pytest.mark.parametrize("partitions", [5, 8])
def test_a_written_partitioning_skips_later_shuffles(
    sessions, session, device, partitions, tmp_path
):
    def write(ctx):
        plans.share(ctx, ROWS).shuffle("k", partitions).write_parquet(tmp_path / "a")
        totals = sm.read_parquet(tmp_path / "a").group_by("k").agg(total=("v", "sum"))
        totals.rename({"k": "key"}).write_parquet(tmp_path / "b")

    def read(ctx):
        a, b = (sm.read_parquet(tmp_path / name) for name in "ab")
        joined = a.shuffle("k").join(b, left_on="k", right_on="key").distinct(["k", "v"])
        before = ctx.stats().sent_bytes
        joined = joined.select("v", "total")
        return (
            joined.persist().count(),
            ctx.stats().sent_bytes - before,
            joined.explain(),
            joined.collect(),
        )

    sessions(device, 2).run(write)
    assert len(list((tmp_path / "b").glob("part-*.parquet"))) == partitions
    wanted = plans.ask("select v, sum(v) over (partition by k) as total from t", t=ROWS)
    for count, sent, plan, found in session.run(read):
        assert (count, sent) == (1000, 0)
        assert plan.count("already") == 3
        plans.assert_same_rows(found, wanted)


def test_every_reader_gives_each_row_once_to_every_action(pair, tmp_path):
    rows = ROWS.set_column(2, "s", pc.binary_join_element_wise("x", ROWS["s"], ""))
    pq.write_table(rows, tmp_path / "f.parquet", 100)
    pyarrow.feather.write_feather(rows, tmp_path / "f.arrow")
    pyarrow.csv.write_csv(rows, tmp_path / "f.csv")
    rows.to_pandas().to_json(tmp_path / "f.jsonl", orient="records", lines=True)

    def job(ctx):
        readers = {"parquet": sm.read_parquet, "arrow": sm.read_ipc}
        readers |= {"csv": sm.read_csv, "jsonl": sm.read_json}
        found = [read(tmp_path / f"f.{kind}") for kind, read in readers.items()]
        some = sm.read_parquet(tmp_path / "f.parquet", ["s"], pc.field("v") < 10)
        found[0].shuffle("k", 4).write_parquet(tmp_path / "by_key")
        others = sm.concat([found[0], found[0]]), sm.read_parquet(tmp_path / "by_key")
        for number, ds in enumerate([*found, *others]):
            wanted = sorted(ds.collect()["v"].to_pylist())
            own = [v for table in ds.iter_batches() for v in table["v"].to_arrow().to_pylist()]
            assert sorted(chain(*sm.all_gather(own))) == wanted
            ds.write_parquet(tmp_path / str(number))
            assert sorted(pq.read_table(tmp_path / str(number))["v"].to_pylist()) == wanted
        return [(ds.collect(), ds.select("v").collect(), ds.count()) for ds in found], some.count()

    assert pair.run(job)[1] == ([(rows, rows.select(["v"]), 1000)] * 4, 10)


def test_a_failed_write_leaves_nothing(session, tmp_path):
    def fail(table):
        if 999 in table["v"].to_arrow().to_pylist():
            raise ArithmeticError("planted")
        return table["v"] >= 0

    def job(ctx, shuffled):
        ds = plans.share(ctx, ROWS).filter(fail)
        (ds.shuffle("k") if shuffled else ds).write_parquet(tmp_path / "out")

    for shuffled in (False, True):
        with pytest.raises(ArithmeticError, match=f"rank {session.size - 1} raised"):
            session.run(job, shuffled)
        assert not list(tmp_path.iterdir())


def test_a_failed_plan_frees_its_memory_and_a_lone_rank_goes_on(ctx):
    ds = sm.from_arrow({"v": np.arange(1_000_000)})
    ds.distinct().count()
    gc.collect()
    gc.disable()
    try:
        before = sum(map(ctx.runtime.memory.spillable_bytes, ctx.runtime.memory.pools))
        doomed = ds.shuffle("v").sort("v").with_columns(w=lambda t: t["v"] * 2**50)
        with pytest.raises(OverflowError) as kept:
            doomed.join(ds, "v").persist()
        assert (
            sum(map(ctx.runtime.memory.spillable_bytes, ctx.runtime.memory.pools))
            < before + 100_000
        )
    finally:
        gc.enable()
    assert "product" in str(kept.value) and ds.count() == 1_000_000


def test_ranks_that_differ_get_an_error_and_go_on(pair, tmp_path):
    for rank in (0, 1):
        pq.write_table(ROWS, tmp_path / f"{rank}.parquet")

    def job(ctx):
        with pytest.raises(
            ValueError, match="'k' is int64 in rank 0's dataset but double in rank 1"
        ):
            sm.from_arrow({"k": [1.5 if ctx.rank else 1]}).distinct().count()
        ds = sm.from_arrow(ROWS, replicated=False)
        for differing in (
            ds.distinct() if ctx.rank else ds,
            ds.distinct(["k", "v"][:: 1 - 2 * ctx.rank]),
            ds.sort("k", ctx.rank == 1),
            ds.join(ds, "k", nulls_equal=ctx.rank == 1),
            sm.read_parquet(tmp_path / f"{ctx.rank}.parquet"),
            sm.read_parquet(tmp_path, filter=pc.field("k") == ctx.rank),
        ):
            with pytest.raises(ValueError, match="the same plan"):
                differing.count()
        return ds.count()

    assert pair.run(job) == [2000, 2000]
    with pytest.raises(TypeError, match=r"ctx\.state"):
        pair.run(lambda ctx: sm.from_arrow(ROWS))


@pytest.mark.slow
def test_a_split_context_has_datasets_of_its_own(sessions, device):
    def job(ctx):
        half = ctx.split(ctx.rank % 2)
        ds = sm.from_arrow({"k": [0], "v": [ctx.rank]}, ctx=half)
        with pytest.raises(ValueError, match="different contexts"):
            ds.join(sm.from_arrow(ROWS), "k")
        return ds.group_by("k").agg(s=("v", "sum")).collect()["s"].to_pylist()

    assert sessions(device, 4).run(job) == [[2], [4], [2], [4]]


def test_mistakes_fail_as_the_plan_is_built(ctx):
    ds = sm.from_arrow(ROWS.append_column("tags", pa.nulls(1000, pa.list_(pa.int8()))))
    unknown = "no column 'x' in .*; it has k, v, s, tags"
    for mistake, error, words in [
        (lambda: ds.select("k", "x"), KeyError, unknown),
        (lambda: ds.select("k", "k"), ValueError, "'k' twice"),
        (lambda: ds.select(), ValueError, "at least one"),
        (lambda: ds.drop("x"), KeyError, unknown),
        (lambda: ds.rename({"x": "y"}), KeyError, unknown),
        (lambda: ds.rename({"k": "v"}), ValueError, "named 'v'"),
        (lambda: ds.filter(lambda t: t["x"] > 0), KeyError, unknown),
        (lambda: ds.filter(lambda t: t["k"] + 1), TypeError, "booleans, not int64"),
        (lambda: ds.filter(lambda t: t["k"] and t["v"] > 0), TypeError, "&"),
        (lambda: ds.filter("k > 0"), TypeError, "function"),
        (lambda: ds.with_columns(y=lambda t: t["k"] + t["s"]), TypeError, r"int64.*string"),
        (lambda: ds.with_columns(y=[1, 2]), ValueError, "2 values for 0 rows"),
        (lambda: ds.shuffle("tags"), TypeError, "'tags'.*list<item: int8>"),
        (lambda: ds.shuffle("k", 0), ValueError, "partitions"),
        (lambda: ds.distinct(), TypeError, "'tags'"),
        (lambda: ds.distinct("k", "last"), ValueError, "'last'"),
        (lambda: ds.sort("x"), KeyError, unknown),
        (lambda: ds.sort("k", [True, False]), ValueError, "2 entries"),
        (lambda: ds.head(-1), ValueError, "at least 0"),
        (lambda: ds.join(ds, "x"), KeyError, "'x' in the left dataset"),
        (lambda: ds.join(ds, left_on="k", right_on="s"), TypeError, r"'k' \(int64\).*'s' \(string"),
        (lambda: ds.join(ds, "tags"), TypeError, "flat"),
        (lambda: ds.join(ds, left_on="k"), ValueError, "right_on"),
        (lambda: ds.join(ds, "k", "outer"), ValueError, "full.*'outer'"),
        (lambda: ds.join(ds, "k", suffix=""), ValueError, "named 'v'"),
        (lambda: ds.join(ROWS, "k"), TypeError, "from_arrow"),
        (lambda: ds.group_by("x"), KeyError, unknown),
        (lambda: ds.group_by("k").agg(m=("x", "sum")), KeyError, unknown),
        (lambda: ds.group_by("k").agg(m=("v", "median")), ValueError, "'median'.*count_distinct"),
        (lambda: ds.group_by("k").agg(m=("s", "sum")), TypeError, "'s', which is string"),
        (lambda: ds.group_by("k").agg(k=("v", "sum")), ValueError, "named 'k'"),
        (lambda: ds.group_by("k").agg(m="v"), TypeError, "column, aggregate"),
        (lambda: sm.concat([ds, ds.drop("v")]), ValueError, "'v' is in dataset 0"),
        (lambda: sm.concat([ROWS]), TypeError, "from_arrow"),
        (lambda: ds.collect(root=1), ValueError, "root"),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_many_inputs_are_read_in_turn(tight, tmp_path, monkeypatch):
    pq.write_table(pa.table({"k": np.arange(300_000)}), tmp_path / "f.parquet", 30_000)
    reading, most, read = [], [], ParquetSource.read_groups

    def counted(*args):
        reading.append(None)
        most.append(len(reading))
        try:
            yield from read(*args)
        finally:
            reading.pop()

    monkeypatch.setattr(ParquetSource, "read_groups", counted)
    whole = chained = ds = sm.read_parquet(tmp_path / "f.parquet")
    for _ in range(6):
        whole, chained = sm.concat([whole, ds]), chained.join(ds.head(50_000), "k")
    assert (whole.persist().count(), max(most)) == (7 * 300_000, 1)
    assert chained.count() == 50_000 and max(most) <= 3  # one may still be closing


def test_long_and_much_shared_plans(ctx):
    seen = []
    whole = row = sm.from_arrow({"k": [1]})
    for _ in range(600):
        whole = sm.concat([whole, row])
    shared = row.filter(lambda t: seen.append(len(t)) or t["k"] > 0)
    for _ in range(25):
        shared = shared.join(shared, "k")
    assert whole.count() == 601
    assert (len(shared.collect()), seen, len(shared.explain().splitlines())) == (1, [0, 1], 52)
