"""Pipelines, which a GPU runs as one kernel: their results, and their launches and waits."""

import datetime
import gc
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.query import actions
from spanmem.query.codegen.kernel import GeneratedKernel
from spanmem.query.logical import nodes
from spanmem.query.planning import physical_plan
from spanmem.runtime.scalars import DeviceScalars
from tests import plans

pytestmark = pytest.mark.kernels


def facts(rows, groups, null_share=0.1):
    rng = np.random.default_rng(groups)

    def sparse(values, type=None):
        return pa.array(values, type, mask=rng.random(rows) < null_share)

    group = rng.integers(0, groups, rows)
    cents = rng.integers(-(10**14), 10**14, rows).tolist()
    return pa.table(
        {
            "g": sparse(group - 3),
            "name": sparse([f"group {number}" for number in group]),
            "flag": sparse(group % 2 == 0),
            "small": sparse(rng.integers(-128, 128, rows).astype("int8")),
            "unsigned": sparse(rng.integers(0, 2**45, rows).astype("uint64")),
            "money": sparse([Decimal(each) / 100 for each in cents], pa.decimal128(15, 2)),
            "wide": sparse([Decimal(each) * 10**16 for each in cents], pa.decimal128(38, 0)),
            "real": sparse(rng.integers(-99, 99, rows) / 4, pa.float32()),
            "day": sparse(rng.integers(-500, 20_000, rows).astype("int32"), pa.date32()),
        }
    )


@pytest.mark.parametrize("keys", [[], ["g"], ["name", "flag"]], ids=str)
@pytest.mark.parametrize("groups", [3, 200, 5000])
def test_aggregates_of_few_groups_and_of_many(sessions, device, keys, groups):
    wanted = [(name, "sum") for name in ("small", "unsigned", "money", "wide", "real")]
    wanted += [(name, f) for name in ("money", "real", "day", "unsigned") for f in ("min", "max")]
    wanted += [("name", "count"), ("small", "mean")]
    table = facts(20_000, groups)

    def build(ds):
        aggregates = {f"{name}_{f}": (name, f) for name, f in wanted}
        return ds.filter(lambda t: t["small"] > -100).group_by(keys).agg(**aggregates)

    columns = [*keys, *(f"{f}({name}) as {name}_{f}" for name, f in wanted)]
    sql = f"select {', '.join(columns)} from t where small > -100 group by all"
    plans.assert_same_rows(plans.run(sessions(device, 1), build, table), plans.ask(sql, t=table))


@pytest.mark.parametrize("keys", [["a"], ["a", "b"]], ids=str)
def test_dense_keys_are_grouped_in_any_order(ctx, keys):
    rng = np.random.default_rng(0)
    a = np.concatenate([rng.integers(-70_000, 70_000, 60_000), np.arange(60_000) // 7])
    b = pa.array(rng.integers(0, 2, len(a)).astype("uint8"), mask=rng.random(len(a)) < 0.2)
    table = pa.table({"a": pa.array(a, mask=rng.random(len(a)) < 0.01), "b": b, "v": a * 3})
    found = sm.from_arrow(table).group_by(keys).agg(v=("v", "sum")).collect()
    sql = f"select {', '.join(keys)}, sum(v) as v from t group by all"
    plans.assert_same_rows(found, plans.ask(sql, t=table))


def test_kept_rows_come_back_whole_and_take_less_room_on_a_gpu(ctx):
    table = facts(70_000, 300)
    table = table.append_column("far", pa.array(np.arange(70_000) - 2**62))
    held = actions.keep(ctx, physical_plan(ctx, sm.from_arrow(table).plan))
    kept = sm.Dataset.from_plan(ctx, nodes.InMemory(held))
    assert kept.collect() == table
    late = kept.filter(lambda t: t["day"] > datetime.date(2020, 1, 1)).select("g", "far", "name")
    sql = "select g, far, name from t where day > '2020-01-01' order by far"
    assert plans.rows(late.collect()) == plans.rows(plans.ask(sql, t=table))
    if ctx.device == "cuda":
        (only,) = held._kept
        assert only.batch.source.select([0, 8, 9]).stored_bytes == 70_000 * (3 + 3 + 4)


def test_the_ranges_of_kept_batches_spare_reading_them(ctx):
    numbers = np.arange(400_000)
    cents = pa.array(numbers).cast(pa.decimal128(19, 0)).cast(pa.decimal128(9, 2))
    table = pa.table({"n": numbers, "day": pa.array(numbers.astype("int32"), pa.date32())})
    table = table.append_column("money", cents)
    parts = [sm.from_arrow(table[start : start + 100_000]) for start in numbers[::100_000]]
    held = actions.keep(ctx, physical_plan(ctx, sm.concat(parts).plan))
    kept = sm.Dataset.from_plan(ctx, nodes.InMemory(held))
    day = datetime.date(1970, 1, 1) + datetime.timedelta(days=199_999)
    for query, wanted, skipped in [
        (kept.filter(lambda t: t["n"] >= 299_999), range(299_999, 400_000), 2),
        (kept.filter(lambda t: t["day"] == day), [199_999], 3),
        (kept.filter(lambda t: t["money"] < Decimal("100000.01")), range(100_001), 2),
        (kept.join(sm.from_arrow({"n": [5, 100_000]}), "n"), [5, 100_000], 2),
    ]:
        query = query.select("n")
        assert sorted(query.collect()["n"].to_pylist()) == list(wanted)
        assert f"skipped {skipped} of 4 batches" in query.explain()


@pytest.fixture
def counted(monkeypatch):
    """Counts the launches of generated kernels and their sources, and the waits for the GPU."""
    counts, sources = Counter(), set()
    launch, read = GeneratedKernel.launch, DeviceScalars.read

    def counting_launch(kernel, *args):
        counts[kernel.name] += 1
        sources.add(kernel.source)
        launch(kernel, *args)

    monkeypatch.setattr(GeneratedKernel, "launch", counting_launch)
    monkeypatch.setattr(DeviceScalars, "read", lambda s: counts.update(["wait"]) or read(s))

    def count(action):
        counts.clear()
        action()
        return counts.copy(), sources

    return count


def star(batches, least):
    """A filter, two probes and a projection over so many batches."""
    rows = np.arange(50_000)
    one = sm.from_arrow({"a": rows % 1000, "b": rows % 7, "x": rows})
    first = sm.from_arrow({"a": np.arange(0, 1000, 2), "y": np.arange(500)})
    second = sm.from_arrow({"b": np.arange(7), "g": np.arange(7) % 3})
    passing = sm.concat([one] * batches).filter(lambda t: t["x"] > least)
    return passing.join(first, "a").join(second, "b").with_columns(z=lambda t: t["x"] * t["y"])


@pytest.mark.gpu
def test_a_further_batch_costs_one_kernel_and_one_wait(counted):
    with sm.init(device="cuda", device_memory="1GiB", host_memory="1GiB"):

        def cost_of_four_more(action):
            few, many = (counted(lambda n=n: action(star(n, 10)))[0] for n in (2, 6))
            return many - few

        grouping = cost_of_four_more(lambda ds: ds.group_by("g").agg(z=("z", "sum")).collect())
        assert grouping == {"aggregate_rows_kernel": 4, "wait": 4}
        selecting = cost_of_four_more(lambda ds: ds.select("g", "z").persist())
        assert selecting == {"select_rows_kernel": 8, "wait": 4}  # to count, and to write


@pytest.mark.gpu
def test_one_compilation_serves_every_literal(counted):
    with sm.init(device="cuda", device_memory="1GiB", host_memory="1GiB"):
        compiled = len(counted(star(1, 10).collect)[1])
        assert len(counted(star(1, 12_345).collect)[1]) == compiled > 0


def test_a_pipeline_lets_go_of_its_batch_without_the_garbage_collector(ctx):
    ds = sm.from_arrow({"a": np.arange(1000)}).map_batches(lambda t: {"a": t["a"] + 0})
    doubled = ds.filter(lambda t: t["a"] > 5).with_columns(b=lambda t: t["a"] * 2)
    memory = ctx.runtime.memory
    ds.collect()  # This leaves a copy of the input on the device.
    gc.collect()
    gc.disable()
    try:
        before = sum(map(memory.spillable_bytes, memory.pools))
        doubled.group_by().agg(b=("b", "sum")).collect()
        doubled.select("b").collect()
        assert sum(map(memory.spillable_bytes, memory.pools)) < before + 4000
    finally:
        gc.enable()


def test_one_row_that_many_joins_multiply_comes_in_batches(ctx):
    ds = sm.from_arrow({"k": np.arange(1000)})
    for name in "abc":
        ds = ds.join(sm.from_arrow({"k": [0] * 60, name: np.arange(60)}), "k")
    with plans.cramped(ctx, 1 << 20):
        sizes = [table.nbytes for table in ds.iter_batches()]
    assert sum(sizes) == 32 * 60**3 and max(sizes) <= 2 << 20


def test_deep_expressions_in_many_projections(ctx):
    def deeper(table):
        x = table["x"]
        for _ in range(20):
            x = (x + 1.0) * 1.0
        return x

    ds = sm.from_arrow({"x": [1.0, 2.0]})
    for _ in range(10):
        ds = ds.with_columns(x=deeper)
    assert ds.collect()["x"].to_pylist() == [201, 202]


def test_keys_that_no_generated_kernel_takes(ctx):
    ds = sm.from_arrow({"k": pa.array([1, 2, 2], pa.decimal256(10, 1))})
    counts = ds.join(ds, "k").group_by("k").agg(n=(None, "count")).sort("n")
    assert counts.collect()["n"].to_pylist() == [1, 4]


def test_readers_of_the_same_files_share_a_scan_only_if_it_fits(ctx, tmp_path):
    numbers = np.arange(50_000)
    pq.write_table(pa.table({"k": numbers % 100, "v": numbers}), tmp_path / "f.parquet", 5000)

    def query(least):
        totals = sm.read_parquet(tmp_path).select("k").group_by("k").agg(n=(None, "count"))
        some = sm.read_parquet(tmp_path).filter(lambda t: t["v"] >= least)
        joined = some.join(totals.filter(lambda t: t["k"] == 7), "k")
        assert set(joined.collect()["n"].to_pylist()) == {500}
        return joined.count(), "[shared" in joined.explain()

    assert query(100) == (499, True)
    assert query(25_000) == (250, False)  # Half of the row groups are skipped instead.
    with plans.cramped(ctx, 1 << 17):
        assert query(100) == (499, False)
