import dataclasses
import os
import pickle
import subprocess
import sys
import textwrap

import pytest

import spanmem as sm
from tests import watch


def test_results_come_in_rank_order(session, device):
    def job(ctx, first, *, second):
        sm.barrier()
        return ctx.rank, ctx.size, ctx.device, sm.all_gather(first * ctx.rank + second)

    size, gathered = session.size, [10 * rank + 1 for rank in range(session.size)]
    results = session.run(job, 10, kwargs={"second": 1})
    assert results == [(rank, size, device, gathered) for rank in range(size)]


def test_state_lasts_and_an_exception_keeps_the_session(pair):
    def fail(ctx):
        if ctx.rank == 1:
            raise KeyError("the cause")
        try:
            sm.barrier()
        except sm.RankFailed as error:
            ctx.state["saw"] = error.rank, "in fail" in error.traceback
            raise

    pair.run(lambda ctx: ctx.state.update(kept=ctx.rank))
    with pytest.raises(sm.RankFailed, match="rank 1 raised KeyError: 'the cause'") as raised:
        pair.run(fail)
    assert isinstance(raised.value, KeyError) and raised.value.rank == 1
    assert pickle.loads(pickle.dumps(raised.value)).traceback == raised.value.traceback
    states = pair.run(lambda ctx: sm.all_gather([ctx.state.pop(k, None) for k in ("kept", "saw")]))
    assert states[0] == [[0, (1, True)], [1, None]]


@pytest.mark.parametrize(
    "error",
    [(OSError, 5, "odd"), (UnicodeDecodeError, "a", b"", 0, 1, "odd"), (SystemExit, "odd")],
    ids=lambda error: error[0].__name__,
)
def test_any_exception_reaches_the_caller(pair, error):
    def job(ctx):
        raise error[0](*error[1:])

    with pytest.raises(sm.RankFailed, match="odd"):
        pair.run(job)


def test_what_holds_memory_cannot_be_returned(pair):
    for job in (lambda c: sm.Table.from_arrow({"a": [1]}), lambda c: [sm.Shuffler(1)], lambda c: c):
        with pytest.raises(TypeError, match=r"ctx\.state"):
            pair.run(job)


def test_ranks_that_make_different_calls_get_an_error(pair):
    with pytest.raises(ValueError, match=r"called (barrier|all_gather)\(\) where rank \d called"):
        pair.run(lambda ctx: sm.barrier() if ctx.rank else sm.all_gather(1))
    with pytest.raises(sm.RankFailed, match=r"rank 0 ended its job without calling barrier\(\)"):
        pair.run(lambda ctx: ctx.rank and sm.barrier())
    assert pair.run(lambda ctx: sm.all_gather(ctx.rank)) == [[0, 1]] * 2


def test_statistics_are_frozen(pair):
    stats, _ = pair.run(lambda ctx: ctx.stats())
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.sent_bytes = 0


def test_closing_leaves_no_process():
    with sm.Session(ranks=2, device="cpu") as session:
        pids = session.run(lambda ctx: (os.getpid(), subprocess.Popen(["sleep", "600"]).pid))
    watch.until(lambda: not any(watch.alive(pid) for both in pids for pid in both), "their end")
    with pytest.raises(RuntimeError, match="is closed"):
        session.run(print)


def test_a_script_needs_no_main_guard_and_its_ranks_die_with_it(tmp_path):
    (tmp_path / "beside.py").write_text("def pid(ctx): return __import__('os').getpid()")
    script = """
        import sys, spanmem as sm, beside
        session = sm.Session(ranks=2, device="cpu")
        print(*session.run(beside.pid), flush=True)
        session.run(lambda ctx: __import__("time").sleep(600))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE
    ) as caller:
        pids = caller.stdout.readline().split()
        caller.kill()
    assert len(pids) == 2
    watch.until(lambda: not any(watch.alive(int(pid)) for pid in pids), "the ranks to end")


def test_taking_the_cpu_is_said_once_for_all_ranks():
    script = "import spanmem as sm; print(*sm.run(lambda ctx: ctx.device, ranks=2, device='auto'))"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=hidden, capture_output=True, text=True
    )
    assert done.stdout == "cpu cpu\n"
    assert done.stderr == "spanmem: no GPU is visible, so this runs on the CPU\n"


def test_bad_settings_fail_before_any_process_starts(monkeypatch, tmp_path):
    monkeypatch.delattr(subprocess, "Popen")
    (tmp_path / "file").touch()
    for settings, message in [
        ({"ranks": 0}, "ranks: the count must be from 1"),
        ({"host_memory": "plenty"}, "host_memory: 'plenty' is not a size"),
        ({"spill_dir": tmp_path / "file"}, "cannot spill to"),
    ]:
        with pytest.raises(ValueError, match=message):
            sm.run(print, device="cpu", **settings)
