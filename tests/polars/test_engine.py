"""The engine's actions, its ranks, its errors and its fallback."""

import gc
import os
import signal
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pyarrow as pa
import pytest
from polars import col
from polars.testing import assert_frame_equal

import spanmem as sm
from spanmem.memory.buffer import Tier
from spanmem.polars._execution.ranks import held_in_session
from spanmem.polars._sources.frames import FrameRows
from tests.plans import cramped
from tests.watch import until

ROWS = pl.LazyFrame({"n": range(20_000)}).with_columns(k=col("n") % 7, s=col("n").cast(pl.String))
ROWS = ROWS.collect().lazy()
TOTALS = ROWS.group_by("k").agg(col("n").sum()).sort("k")
WINDOW = ROWS.select(col("n").sum().over("k"))
FAILING = ROWS.select(col("n").cast(pl.Int8))
FALLBACK = "spanmem cannot run .*Window.*streaming engine.*budgets do not hold"


def test_collect_all(engine):
    totals, head = pl.collect_all([TOTALS, ROWS.head(3)], engine=engine)
    assert_frame_equal(totals, TOTALS.collect())
    assert_frame_equal(head, ROWS.head(3).collect())


@pytest.mark.parametrize("lf", [ROWS, ROWS.sort("s"), pl.concat([ROWS, ROWS])], ids=range(3))
def test_batches_come_in_order_and_in_their_size(engine, lf):
    batches = list(lf.collect_batches(engine=engine, chunk_size=7001))
    assert {batch.height for batch in batches[:-1]} == {7001}
    assert_frame_equal(pl.concat(batches), lf.collect())


def test_batches_are_an_arrow_stream_and_may_be_left_unread(engine):
    next(ROWS.collect_batches(engine=engine))
    assert pa.table(TOTALS.collect_batches(engine=engine)) == TOTALS.collect().to_arrow()
    assert list(ROWS.filter(col("n") < 0).collect_batches(engine=engine)) == []


def test_batches_are_no_larger_than_the_budget_allows(ctx):
    with cramped(ctx, 64 << 10):
        batches = list(ROWS.collect_batches(engine=sm.polars.Engine(fallback=False)))
    assert max(batch.to_arrow().nbytes for batch in batches) <= 2 * (64 << 10)


def test_a_kept_result(engine):
    kept = ROWS.filter(col("k") > 0).execute(engine=engine)
    wanted = ROWS.filter(col("k") > 0).collect()
    assert kept.n_rows_total == wanted.height
    assert_frame_equal(kept.head, wanted.head())
    lf = kept.lazy()
    assert lf.collect_schema() == wanted.schema
    assert "kept" in engine.explain(lf)
    assert_frame_equal(lf.tail(3).collect(engine=engine), wanted.tail(3))
    assert ROWS.head(0).execute(engine=engine).lazy().collect(engine=engine).shape == (0, 3)


def test_polars_reads_the_true_rows_of_a_kept_result(engine):
    lf = ROWS.execute(engine=engine).lazy()
    lf.collect(engine=engine)
    for step in [
        lambda lf: lf,
        lambda lf: lf.select(pl.len()),
        lambda lf: lf.filter(col("n") > 5).select("s").head(4),
        lambda lf: lf.head(9).filter(col("k") == 1),
    ]:
        assert_frame_equal(step(lf).collect(), step(ROWS).collect())


def held_bytes(ctx):
    ctx.runtime.memory.trim()
    return sum(pool.used_bytes for pool in ctx.runtime.memory.pools.values())


def test_kept_rows_are_freed_with_the_last_frame_or_the_engine(sessions, device):
    session = sessions(device, 3)

    def results_held():
        return session.run(lambda ctx: len(held_in_session(ctx)))

    with sm.polars.Engine(session=session) as engine:
        lf = ROWS.execute(engine=engine).lazy().filter(col("k") == 1)
        gc.collect()
        assert lf.collect(engine=engine).height == 2857
        assert results_held() == [1, 1, 1]
        del lf
        until(lambda: results_held() == [0, 0, 0], "the rows to be freed")
        kept = ROWS.execute(engine=engine)
    assert results_held() == [0, 0, 0]
    with pytest.raises(Exception, match="engine that kept this result is closed"):
        kept.lazy().collect()


def test_kept_rows_in_this_process_are_freed_at_once(ctx):
    engine = sm.polars.Engine()
    before = held_bytes(ctx)
    kept = ROWS.execute(engine=engine)
    assert held_bytes(ctx) > before + 20_000
    del kept
    assert held_bytes(ctx) <= before


def test_each_rank_is_sent_only_its_share_of_a_frame(sessions, device, monkeypatch):
    sent = []

    def note(rows):
        sent.append(rows.frame.height)
        return vars(rows)

    monkeypatch.setattr(FrameRows, "__getstate__", note, raising=False)
    TOTALS.collect(engine=sm.polars.Engine(session=sessions(device, 3)))
    assert (len(sent), sum(sent)) == (3, 20_000)


def test_explain_has_rows_and_times_after_a_run(engine):
    lf = ROWS.sort("s").head(12)
    assert " ms" not in engine.explain(lf)
    lf.collect(engine=engine)
    assert " rows, " in engine.explain(lf)
    assert "SORT" in lf.explain(engine=engine)


@pytest.mark.parametrize("format", ["parquet", "csv", "ipc", "ndjson"])
def test_a_sink_writes_one_file(engine, tmp_path, format):
    lf, path = ROWS.sort("s").drop("s"), tmp_path / "new" / "out"
    getattr(lf, f"sink_{format}")(path, mkdir=True, engine=engine)
    assert_frame_equal(getattr(pl, f"read_{format}")(path), lf.collect())


def test_a_sink_replaces_a_file_whole_or_not_at_all(engine, tmp_path):
    path = tmp_path / "out.parquet"
    ROWS.head(0).sink_parquet(path, engine=engine)
    assert pl.read_parquet(path).shape == (0, 3)
    path.chmod(0o640)
    ROWS.sink_parquet(path, engine=engine, metadata={"who": "me"})
    assert pl.read_parquet_metadata(path)["who"] == "me"
    with pytest.raises(pl.exceptions.InvalidOperationError):
        FAILING.sink_parquet(path, engine=engine)
    pl.scan_parquet(path).head(5).sink_parquet(path, engine=engine)
    assert_frame_equal(pl.read_parquet(path), ROWS.head(5).collect())
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert os.listdir(tmp_path) == ["out.parquet"]


def test_a_sink_refuses_a_folder_and_bad_options(local, tmp_path):
    (tmp_path / "thesis.docx").touch()
    with pytest.raises(IsADirectoryError):
        ROWS.sink_parquet(tmp_path, engine=local)
    with pytest.raises(FileNotFoundError):
        ROWS.sink_parquet(tmp_path / "no" / "out", engine=local)
    with pytest.raises(ValueError, match="compression"):
        ROWS.sink_parquet(tmp_path / "out", compression="rar", engine=local)
    assert os.listdir(tmp_path) == ["thesis.docx"]


def test_polars_errors_come_as_they_are_and_the_engine_lives_on(engine):
    for lf in [ROWS.select("absent"), FAILING, pl.sql("select * from absent")]:
        with pytest.raises(pl.exceptions.PolarsError) as wanted:
            lf.collect()
        with pytest.raises(pl.exceptions.PolarsError) as found:
            lf.collect(engine=engine)
        assert type(found.value) is type(wanted.value)
    assert_frame_equal(TOTALS.collect(engine=engine), TOTALS.collect())


def test_each_action_falls_back_with_one_warning(ctx, tmp_path):
    engine = sm.polars.Engine()

    def sunk():
        WINDOW.sink_parquet(tmp_path / "out", engine=engine)
        return pl.read_parquet(tmp_path / "out")

    for action in [
        lambda: WINDOW.collect(engine=engine),
        lambda: pl.collect_all([TOTALS, WINDOW], engine=engine)[1],
        lambda: pl.concat(WINDOW.collect_batches(engine=engine)),
        lambda: WINDOW.execute(engine=engine).lazy().collect(),
        lambda: (
            ROWS.execute(engine=engine)
            .lazy()
            .select(col("n").sum().over("k"))
            .collect(engine=engine)
        ),
        sunk,
    ]:
        with pytest.warns(pl.exceptions.PerformanceWarning, match=FALLBACK) as caught:
            assert_frame_equal(action(), WINDOW.collect())
        assert [warning.filename for warning in caught] == [__file__]


def test_without_fallback_nothing_runs(local, tmp_path):
    for action in [
        lambda: pl.collect_all([FAILING, WINDOW], engine=local),
        lambda: WINDOW.sink_parquet(tmp_path / "out", engine=local),
        lambda: ROWS.sink_parquet(pl.PartitionBy(tmp_path, key="k"), engine=local),
        lambda: ROWS.sink_parquet(tmp_path / "out", lazy=True).collect(engine=local),
        lambda: ROWS.collect(background=True, engine=local),
        lambda: local.explain(WINDOW),
    ]:
        with pytest.raises(sm.Unsupported):
            action()
    assert not os.listdir(tmp_path)


def inside_a_job(ctx, folder):
    def note_call(frame):
        (folder / f"called on {ctx.rank}").touch()
        return frame

    with sm.polars.Engine() as engine, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kept = ROWS.execute(engine=engine).lazy()
        kept.sort("s").sink_parquet(folder / "out", engine=engine)
        frames = [
            TOTALS.collect(engine=engine),
            pl.concat(kept.collect_batches(engine=engine)),
            TOTALS.map_batches(note_call).collect(engine=engine),
            pl.read_parquet(folder / "out"),
        ]
        with pytest.raises(ValueError, match="same table"):
            pl.LazyFrame({"rank": [ctx.rank]}).collect(engine=engine)
    return frames, len(caught)


def test_inside_a_job_all_ranks_get_the_result_and_one_falls_back(sessions, device, tmp_path):
    results = sessions(device, 3).run(inside_a_job, tmp_path)
    for frames, _ in results:
        for found, wanted in zip(frames, [TOTALS, ROWS, TOTALS, ROWS.sort("s")], strict=True):
            assert_frame_equal(found, wanted.collect())
    assert [warned for _, warned in results] == [1, 0, 0]
    assert sorted(os.listdir(tmp_path)) == ["called on 0", "out"]


def with_values_of_each_rank(ctx, folder):
    own = pl.LazyFrame({"n": [ctx.rank], "k": [0]})
    own.sink_parquet(folder / f"{ctx.rank}.parquet")
    own.sink_ipc(folder / f"{ctx.rank}.arrow")
    different = [
        pl.scan_ipc(folder / f"{ctx.rank}.arrow"),
        ROWS.filter(col("k") == ctx.rank),
        ROWS.select(col("n") + ctx.rank),
        ROWS.select((col("n") * (ctx.rank + 2)).sum()),
        own.select(col("n").sum().over("k")),
        pl.scan_parquet(folder / f"{ctx.rank}.parquet").select(col("n").median()),
    ]
    with sm.polars.Engine() as engine, warnings.catch_warnings(action="ignore"):
        for lf in different:
            with pytest.raises(ValueError, match="all ranks must give the same"):
                lf.collect(engine=engine)
        with pytest.raises(ValueError, match=r"a sink to .*0\.csv, but rank 1 has"):
            ROWS.sink_csv(folder / f"{ctx.rank}.csv", engine=engine)

        # Each process orders a set, and numbers categories, in its own way.
        names = ["1", "2", "3"][ctx.rank :] + ["1", "2", "3"][: ctx.rank]
        categories = pl.Series(names, dtype=pl.Categorical).sort().to_frame("s").lazy()
        same = [ROWS.filter(col("s").is_in(names)), categories.select(col("s").shift())]
        return [lf.collect(engine=engine).height for lf in same]


def test_the_ranks_of_a_job_must_have_the_same_query(sessions, device, tmp_path):
    assert sessions(device, 3).run(with_values_of_each_rank, tmp_path) == [[3, 3]] * 3


def test_as_the_default_engine(local):
    wanted, lf = TOTALS.collect(), TOTALS.select("k", "n")
    with pl.Config(engine_affinity=local):
        assert_frame_equal(lf.collect(), wanted)
        assert " rows, " in local.explain(lf)
        with pytest.raises(sm.Unsupported):
            WINDOW.collect()
        assert wanted.gather_every(4).select(col("k").rank())["k"].to_list() == [1, 2]
        assert ROWS.select(col("s").str.reverse()).collect()["s"][12] == "21"


def test_engines_and_init_in_any_order(device):
    settings = {"ranks": 1, "device": device}
    plain, own = sm.polars.Engine(**settings), sm.polars.Engine(host_memory="64MiB", **settings)
    kept = TOTALS.execute(engine=own).lazy()
    assert own._ranks().ctx.runtime.memory.pools[Tier.HOST].budget == 64 << 20
    with sm.init(device=device, device_memory="1GiB") as ctx:
        assert plain._ranks().ctx is ctx
        assert_frame_equal(kept.collect(engine=own), TOTALS.collect(engine=plain))
        with pytest.raises(ValueError, match="host_memory='1GiB' cannot apply"):
            TOTALS.collect(engine=sm.polars.Engine(host_memory="1GiB"))
    with sm.polars.Engine(host_memory="32MiB", device_memory="64MiB", **settings) as other:
        with pytest.warns(pl.exceptions.PerformanceWarning, match="other ranks keep"):
            fetched = kept.collect(engine=other)
        assert_frame_equal(fetched, TOTALS.collect())
    own.close()
    plain.close()
    with pytest.raises(RuntimeError, match="closed"):
        TOTALS.collect(engine=own)


def test_several_threads_share_an_engine(engine):
    with ThreadPoolExecutor(3) as threads:
        counts = threads.map(lambda n: TOTALS.head(n).collect(engine=engine).height, range(6))
    assert list(counts) == list(range(6))


def test_bad_settings_raise_at_once():
    with pytest.raises(TypeError, match="no setting 'raise_on_fail'"):
        sm.polars.Engine(raise_on_fail=True)
    with pytest.raises(ValueError, match="not a size"):
        sm.polars.Engine(device_memory="lots")


@pytest.mark.slow
def test_an_engine_stops_the_ranks_that_it_started(device):
    engine = sm.polars.Engine(ranks=2, device=device, device_memory="64MiB")
    assert_frame_equal(TOTALS.collect(engine=engine), TOTALS.collect())
    pids = engine._ranks()._session.run(lambda ctx: os.getpid())
    del engine
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_ctrl_c_ends_a_wait_although_polars_handles_it():
    program = """if True:
        import os, queue, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import polars, spanmem.polars
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        queue.SimpleQueue().get()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"KeyboardInterrupt" in done.stderr


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_a_batch_in_a_program_that_only_imported_polars():
    program = """if True:
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import spanmem as sm
        import polars
        calls = []

        def slow(table):
            calls.append(len(table))
            if sum(calls) == 3:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1 * len(table))
            return table

        with sm.init(device="cpu"):
            rows = sm.concat(sm.from_arrow({"a": [row]}) for row in range(300))
            try:
                list(rows.map_batches(slow).group_by().agg(a=("a", "sum")).iter_batches())
            except KeyboardInterrupt:
                print(sum(calls))
    """
    assert int(subprocess.check_output([sys.executable, "-c", program], timeout=120)) < 300


@pytest.mark.slow
def test_an_engine_replaces_ranks_that_were_interrupted_or_lost(device):
    def interrupt(*unused):
        raise KeyboardInterrupt

    with sm.polars.Engine(ranks=2, device=device, device_memory="64MiB") as engine:
        kept = ROWS.execute(engine=engine)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine._ranks()._session._driver, "_gather_results", interrupt)
            TOTALS.collect(engine=engine)
        assert_frame_equal(TOTALS.collect(engine=engine), TOTALS.collect())
        with pytest.raises(RuntimeError, match="have stopped; compute them again"):
            kept.lazy().collect()

        os.kill(engine._ranks()._session.run(lambda ctx: os.getpid())[1], signal.SIGKILL)
        with pytest.raises(sm.RankFailed):
            TOTALS.collect(engine=engine)
        assert_frame_equal(TOTALS.collect(engine=engine), TOTALS.collect())


def check_on_cluster(engine):
    kept = ROWS.execute(engine=engine).lazy()
    assert_frame_equal(pl.concat(kept.collect_batches(engine=engine)), ROWS.collect())
    with pytest.raises(pl.exceptions.InvalidOperationError):
        FAILING.collect(engine=engine)
    assert_frame_equal(TOTALS.collect(engine=engine), TOTALS.collect())


@pytest.mark.slow
def test_on_dask():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(2, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
        sm.polars.Engine(client=client, device="cpu", fallback=False) as engine,
    ):
        check_on_cluster(engine)
