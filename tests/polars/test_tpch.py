"""The 22 queries of TPC-H, unchanged, against DuckDB."""

from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import spanmem as sm
from spanmem.cli import tpch
from spanmem.io.opening import open_any
from spanmem.polars._execution.plan_frames import translate_for
from spanmem.query.logical.join import Join
from spanmem.query.logical.plan import bottom_up
from tests.plans import cramped

duckdb = pytest.importorskip("duckdb")
SCALE = 0.02
"""At this scale every query has rows, and none of them is only null."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    if not tpch.generator():
        pytest.skip("tpchgen-cli is not installed")
    folder = tmp_path_factory.mktemp("tpch")
    tpch.make(folder, SCALE, "--row-group-bytes", str(1 << 20))
    return {path.stem: path for path in sorted(folder.glob("*.parquet"))}


@pytest.fixture(scope="module")
def queries(public_data):
    found = [path.read_text() for path in sorted((public_data / "tpch-queries").glob("q*.sql"))]
    assert len(found) == 22
    return found


def ask_duckdb(files, queries):
    connection = duckdb.connect(config={"threads": 1})
    for name, path in files.items():
        connection.read_parquet(str(path)).create_view(name)
    return [connection.sql(query).pl() for query in queries]


@pytest.fixture(scope="module")
def answers(files, queries):
    found = ask_duckdb(files, queries)
    assert all(answer.drop_nulls().height for answer in found)
    return found


def scans(files):
    return {name: pl.scan_parquet(path) for name, path in files.items()}


def run_all(engine, tables, queries):
    return [pl.SQLContext(tables).execute(query).collect(engine=engine) for query in queries]


def assert_same(results, answers):
    """DuckDB divides decimals as floats, sums into wider types, and names unnamed columns."""
    for number, (found, wanted) in enumerate(zip(results, answers, strict=True), 1):
        wanted = wanted.rename(dict(zip(wanted.columns, found.columns, strict=True)))
        floats = [name for name, dtype in wanted.schema.items() if dtype.is_float()]
        found = found.cast(dict.fromkeys(floats, pl.Float64))
        try:
            assert_frame_equal(found, wanted.cast(found.schema), rel_tol=1e-7)
        except AssertionError as error:
            error.add_note(f"in query {number}")
            raise


def test_from_parquet(engine, files, queries, answers):
    assert_same(run_all(engine, scans(files), queries), answers)


@pytest.mark.slow
def test_from_kept_tables(local, files, queries, answers):
    kept = {name: lf.execute(engine=local).lazy() for name, lf in scans(files).items()}
    assert_same(run_all(local, kept, queries), answers)


def test_stand_ins_are_joined_in_the_order_of_their_files(local, files, queries):
    def joins(tables, query):
        lf = pl.SQLContext(tables).execute(query)
        plan = translate_for(local._ranks(), lf, pl.QueryOptFlags()).plan
        return [node.spec.keys for node in bottom_up(plan) if isinstance(node, Join)]

    kept = {name: lf.execute(engine=local).lazy() for name, lf in scans(files).items()}
    opened = {name: local.scan(open_any(path)) for name, path in files.items()}
    for query in queries:
        assert joins(kept, query) == joins(opened, query) == joins(scans(files), query)


def in_tiny_batches(ctx, files, queries):
    for _ in range(ctx.rank):  # Polars then numbers its generated columns differently on each.
        pl.SQLContext(scans(files)).execute(queries[1]).explain()
    with cramped(ctx, 256 << 10), sm.polars.Engine(fallback=False) as engine:
        return run_all(engine, scans(files), queries)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.exhaustive), 3])
def test_in_tiny_batches_inside_a_job(sessions, device, ranks, files, queries, answers):
    for results in sessions(device, ranks).run(in_tiny_batches, files, queries):
        assert_same(results, answers)


def test_the_plans_are_those_that_were_reviewed(files, queries, request):
    """Run with ``--update-plans`` to write them again."""
    with sm.polars.Engine(ranks=1, fallback=False, device="cpu") as engine:
        for number, query in enumerate(queries, 1):
            explained = engine.explain(pl.SQLContext(scans(files)).execute(query)) + "\n"
            found = explained.replace(f"{files['nation'].parent}/", "")
            path = Path(__file__).with_name("plans") / f"q{number:02}.txt"
            if request.config.getoption("--update-plans"):
                path.write_text(found)
            assert found == path.read_text()


def within_budgets(ctx, files, queries):
    with sm.polars.Engine(fallback=False) as engine:
        results = run_all(engine, scans(files), queries)
    stats = ctx.stats()
    return results, max(stats.peak_device_bytes, stats.peak_host_bytes)


@pytest.mark.slow
def test_on_ten_times_the_budgets(device, queries, tmp_path):
    tpch.make(tmp_path, 0.1, "--row-group-bytes", str(1 << 20))
    files = {path.stem: path for path in tmp_path.glob("*.parquet")}
    budget = sum(pq.read_table(path).nbytes for path in files.values()) // 10
    budgets = {"device_memory": budget, "host_memory": budget}
    ((results, peak),) = sm.run(within_budgets, files, queries, ranks=1, device=device, **budgets)
    assert peak <= budget
    assert_same(results, ask_duckdb(files, queries))
