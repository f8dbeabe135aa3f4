import threading

import pytest

import spanmem as sm


def test_a_prefetch_tasks_calls_come_before_later_ones_however_late_it_runs(sessions):
    def job(ctx):
        go = threading.Event()
        if ctx.rank == 1:
            ctx.process_group.prefetch.start(go.wait, together=False)
        task = ctx.process_group.prefetch.start(lambda: sm.all_gather("task"), together=True)
        go.set()
        return sm.all_gather("caller"), task.take()

    assert sessions("cpu", 2).run(job) == [(["caller"] * 2, ["task"] * 2)] * 2


def test_a_job_ends_after_its_prefetch_tasks(sessions):
    def job(ctx):
        found = ctx.state["found"] = []
        for _ in range(5):
            ctx.process_group.prefetch.start(lambda: found.extend(sm.all_gather(1)), together=True)

    sessions("cpu", 2).run(job)
    assert sessions("cpu", 2).run(lambda ctx: len(ctx.state.pop("found"))) == [10, 10]


def test_a_prefetch_task_that_fails_on_one_rank_fails_the_job(sessions):
    def job(ctx):
        def work():
            return 1 / ctx.rank, sm.barrier()

        task = ctx.process_group.prefetch.start(work, together=True)
        with pytest.raises(sm.RankFailed if ctx.rank else ZeroDivisionError):
            task.take()

    with pytest.raises(Exception, match="division by zero"):
        sessions("cpu", 2).run(job)


def test_ranks_that_wait_for_each_other_through_a_prefetch_task_are_told(sessions):
    def job(ctx):
        if ctx.rank:
            sm.recv(0)
        else:
            ctx.process_group.prefetch.start(sm.barrier, together=True).take()

    with pytest.raises(Exception, match=r"rank 0 called barrier\(\) where rank 1 called recv"):
        sessions("cpu", 2).run(job)
