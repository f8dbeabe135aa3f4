"""Plans that are thousands of steps deep, and plans that use one dataset twice."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scans.files import scans_of
from tests import plans

pytestmark = pytest.mark.slow

ROWS = pa.table({"k": np.arange(10), "v": np.arange(10) * 3, "w": np.arange(10) * 7})

# Each keeps the rows of ROWS, in some order, and the first adds 1 to v.
STEPS = {
    "with_columns": lambda ds, keys: ds.with_columns(v=lambda t: t["v"] + 1),
    "filter": lambda ds, keys: ds.filter(lambda t: t["k"] >= 0),
    "map_batches": lambda ds, keys: ds.map_batches(lambda t: t),
    "select": lambda ds, keys: ds.select(ds.schema.names[::-1]),
    "sort": lambda ds, keys: ds.sort("w"),
    "head": lambda ds, keys: ds.head(10),
    "shuffle": lambda ds, keys: ds.shuffle("k", 2),
    "distinct": lambda ds, keys: ds.distinct("k"),
    "group_by": lambda ds, keys: ds.group_by("k").agg(v=("v", "sum"), w=("w", "max")),
    "join": lambda ds, keys: ds.join(keys, "k"),
    "join as the right side": lambda ds, keys: keys.join(ds, "k"),
    "join with itself": lambda ds, keys: ds.select("k", "v").join(ds.select("k", "w"), "k"),
    "concat": lambda ds, keys: sm.concat([ds, ds.head(0)]),
}


def chained(ctx, names):
    ds, keys = plans.share(ctx, ROWS), plans.share(ctx, ROWS.select(["k"]))
    for name in names:
        ds = STEPS[name](ds, keys)
    return ds


def mixed(count):
    return random.Random(0).choices(list(STEPS), k=count)


def test_a_thousand_steps_of_every_kind_on_two_ranks(pair):
    names = mixed(1000)

    def job(ctx):
        ds = chained(ctx, names).select("k", "v")
        return ds.collect(), ds.explain().count("v + 1")

    added = names.count("with_columns")
    for found, explained in pair.run(job):
        assert found.sort_by("k")["v"].to_pylist() == [3 * k + added for k in range(10)]
        assert explained >= added


@pytest.mark.parametrize(
    ("name", "count"), [("with_columns", 3000), ("head", 3000), ("join", 1100)]
)
def test_thousands_of_steps_of_one_kind(ctx, name, count):
    ds = chained(ctx, [name] * count)
    found = ds.select("v").collect()["v"].to_pylist()
    assert sorted(found) == [3 * k + count * (name == "with_columns") for k in range(10)]
    assert len(ds.explain().splitlines()) > count


def test_the_steps_made_grow_in_proportion_to_the_depth(ctx, monkeypatch):
    made, initialise = itertools.count(), PlanNode.__init__
    monkeypatch.setattr(PlanNode, "__init__", lambda *args: (next(made), initialise(*args))[1])
    pushing_down = ["select", "sort", "head", "shuffle", "join", "join with itself", "concat"]
    for names in (mixed(3000), pushing_down * 400):
        before = next(made)
        chained(ctx, names).select("v").plan_to_run()
        assert next(made) - before < 12 * len(names)


def test_a_long_chain_holds_few_batches_at_once(ctx):
    ds = sm.from_arrow({"v": np.zeros(100_000, np.int64)})
    for _ in range(200):
        ds = ds.with_columns(v=lambda t: t["v"] + 1)
    assert set(ds.collect()["v"].to_pylist()) == {200}
    stats = ctx.stats()
    assert max(stats.peak_host_bytes, stats.peak_device_bytes) < 40 << 20  # all would be 160 MB


def test_a_dataset_that_is_used_twice_has_the_same_rows_both_times(session):
    numbers = np.arange(3000)
    table = pa.table({"k": numbers % 100, "a": numbers, "b": -numbers})

    def job(ctx):
        rng, ds = np.random.default_rng(ctx.rank), plans.share(ctx, table, chunk=50)

        def scrambled(table):
            return table.to_arrow().take(rng.permutation(len(table)))

        found = []
        for varying in (
            ds.filter(lambda t: rng.random(len(t)) < 0.5),
            ds.map_batches(scrambled).distinct("k"),
            ds.distinct("k"),
            ds.join(ds.select("a"), "a").head(70),
            ds.join(ds.select("a"), "a").sort("k").head(70),
        ):
            both = varying.select("k", "a").join(varying.select("a", "b"), "a", "full")
            rows = both.collect()
            found.append((rows["k"].null_count, rows["b"].null_count, "[shared" in both.explain()))
        return found

    assert session.run(job)[0] == [(0, 0, True)] * 5


def test_the_scans_of_a_plan_are_found(ctx, tmp_path):
    for name in "ab":
        sm.from_arrow(ROWS).write_parquet(tmp_path / name)
    a, b = sm.read_parquet(tmp_path / "a"), sm.read_parquet(tmp_path / "b")
    plan = sm.concat([a, b.persist()]).sort("k").join(b, "k").select("v").plan_to_run()
    assert sorted(scan.source.description for scan in scans_of(plan)) == [
        ds.plan.source.description for ds in (a, b)
    ]
