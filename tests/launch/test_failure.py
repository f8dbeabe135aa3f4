"""One of three ranks fails, in each way and each phase of a shuffle."""

import os
import time

import pytest

import spanmem as sm
from tests import samples, watch
from tests.launch.jobs import PHASES, blames, shuffle_until_it_fails

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("phase", "fault", "reason"),
    [
        *((phase, "killed", "was killed by signal 9") for phase in PHASES),
        *((phase, "frozen", "stopped answering") for phase in ("insert", "transfer")),
    ],
)
def test_a_dead_or_frozen_rank_is_named_and_ends_the_session(
    device, phase, fault, reason, tmp_path
):
    settings = {"device_memory": "32MiB", "host_memory": "16MiB", "spill_dir": tmp_path / "spill"}
    timeout = 6 if fault == "frozen" else 30
    with sm.Session(ranks=3, device=device, heartbeat_timeout=timeout, **settings) as session:
        with pytest.raises(sm.RankFailed, match=f"rank 1 {reason}") as raised:
            session.run(shuffle_until_it_fails, phase, fault, tmp_path)
        assert raised.value.rank == 1
        assert blames(tmp_path) == {0: 1, 2: 1}
        assert not any(watch.alive(path.name[4:]) for path in tmp_path.glob("pid-*"))
        assert not os.listdir(tmp_path / "spill")
        with pytest.raises(RuntimeError, match="ended when rank 1"):
            session.run(print)


@pytest.mark.parametrize("phase", PHASES)
def test_a_rank_that_raises_is_named_and_the_session_goes_on(sessions, device, phase, tmp_path):
    session = sessions(device, 3)
    with pytest.raises(ArithmeticError, match="rank 1 raised ArithmeticError: planted"):
        session.run(shuffle_until_it_fails, phase, "raises", tmp_path)
    assert blames(tmp_path) == {0: 1, 2: 1}
    session.run(shuffle_until_it_fails, None, None, tmp_path)
    session.run(lambda ctx: ctx.memory.reserve(0.8).close())  # so nothing is still held


def test_closing_a_shuffle_early_fails_it_for_the_others(pair):
    def job(ctx):
        with sm.Shuffler(2) as s:
            s.insert(samples.numbers(0, 500_000), "k")
            if ctx.rank:
                with pytest.raises(sm.RankFailed, match="rank 0 closed a Shuffler without"):
                    s.finish()
                    s.extract(1)
        return sm.all_gather(ctx.rank)

    assert pair.run(job) == [[0, 1]] * 2


def test_a_slow_rank_is_not_a_failed_one():
    def job(ctx):
        time.sleep(4 * ctx.rank)
        return sm.all_gather(ctx.rank)

    assert sm.run(job, ranks=2, device="cpu", heartbeat_timeout=3) == [[0, 1]] * 2


def test_run_does_not_wait_for_a_rank_that_never_notices():
    with pytest.raises(ZeroDivisionError):
        sm.run(lambda ctx: time.sleep(600) if ctx.rank else 1 / 0, ranks=2, device="cpu")


def test_a_forked_child_does_not_hide_its_ranks_death():
    def job(ctx):
        if ctx.rank:
            if not os.fork():
                time.sleep(600)
            os._exit(3)
        sm.barrier()

    with pytest.raises(sm.RankFailed, match="rank 1 exited with code 3"):
        sm.run(job, ranks=2, device="cpu", heartbeat_timeout=1000)


def test_a_call_that_one_rank_never_made_cannot_answer_a_later_one(pair):
    def job(ctx):
        if ctx.rank == 0:
            with pytest.raises(sm.RankFailed):
                sm.all_gather("stale")

    with pytest.raises(sm.RankFailed, match="rank 1 ended its job"):
        pair.run(job)
    assert pair.run(lambda ctx: sm.all_gather(ctx.rank)) == [[0, 1]] * 2


def test_retries_rerun_a_job_whose_rank_died_and_no_other(tmp_path):
    def job(ctx, deaths, folder):
        tries = sm.broadcast(len(list(folder.iterdir())))
        sm.barrier()
        if ctx.rank == 1:
            (folder / str(tries)).touch()
            assert deaths is not None
            if tries < deaths:
                os._exit(1)
        return sm.all_gather(tries)

    def run(deaths):
        (folder := tmp_path / str(deaths)).mkdir()
        return sm.run(job, deaths, folder, ranks=2, device="cpu", retries=1)

    assert run(deaths=1) == [[1, 1]] * 2
    with pytest.raises(sm.RankFailed, match="rank 1 exited with code 1"):
        run(deaths=2)
    with pytest.raises(AssertionError):
        run(deaths=None)
    assert [len(os.listdir(tmp_path / name)) for name in ("2", "None")] == [2, 1]
    with pytest.raises(ValueError, match="retries must be at least 0"):
        sm.run(print, retries=-1)
