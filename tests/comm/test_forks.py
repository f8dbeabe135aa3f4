"""A forked process is no rank: it does what needs no other, and refuses the rest."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.forking import another_thread_inside, fork


def refuses(*calls):
    def work():
        for call in calls:
            with pytest.raises(RuntimeError, match="forked"):
                call()

    return work


@pytest.fixture
def numbers(tmp_path):
    path = tmp_path / "numbers.parquet"
    pq.write_table(pa.table({"v": np.arange(1000)}), path, row_group_size=100)
    return str(path)


def test_it_cannot_call_other_ranks_or_take_their_messages(sessions, numbers):
    def job(ctx):
        rows, other = sm.read_parquet(numbers), 1 - ctx.rank
        with sm.Shuffler(2) as shuffler, sm.AllGather() as gathering:
            sm.send("for the parent", other)
            sm.barrier()
            work = refuses(
                sm.barrier,
                lambda: sm.all_gather(1),
                lambda: sm.send(np.arange(1 << 17), other),
                lambda: sm.recv(other),
                lambda: ctx.split(0),
                lambda: shuffler.insert({"k": np.arange(100)}, "k"),
                lambda: gathering.insert(1),
                sm.streaming.Network().run,
                rows.count,
            )
            status = fork(work)()
            shuffler.finish()
            gathering.finish()
            return status, sm.recv(other), rows.count(), list(gathering)

    assert sessions("cpu", 2).run(job) == [(0, "for the parent", 1000, [])] * 2


def test_it_works_in_a_context_of_one_rank(sessions, numbers):
    def job(ctx):
        alone = ctx.split(ctx.rank)

        def work():
            sm.send("note", ctx.rank)
            assert sm.recv(ctx.rank) == "note"
            assert sm.read_parquet(numbers, ctx=alone).persist().count() == 1000

        work()
        return fork(work)()

    assert sessions("cpu", 2).run(job) == [0, 0]


def test_it_extracts_a_finished_shuffle(sessions):
    def job(ctx):
        with sm.Shuffler(2) as shuffler:
            shuffler.insert_parts({0: pa.table({"v": [7]}), 1: pa.table({"v": [7]})})
            shuffler.finish()
            pieces = shuffler.extract(shuffler.local_partitions[0])

            def work():
                assert sum(piece.num_rows for piece in pieces) == 2

            return fork(work)()

    assert sessions("cpu", 2).run(job) == [0, 0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_calls_in_flight_stay_the_parents(sessions, ranks):
    def job(ctx):
        pending = sm.recv_async((ctx.rank - 1) % ctx.size)

        def work():
            refuses(pending.result)()
            own = sm.recv_async(ctx.rank, "own")
            sm.send("note", ctx.rank, "own")
            assert own.result() == "note"
            ctx.close()

        with another_thread_inside(ctx.communicator.changed):
            finish = fork(work)
        status = finish()
        sm.barrier()
        sm.send("late", (ctx.rank + 1) % ctx.size)
        return status, pending.result()

    assert sessions("cpu", ranks).run(job) == [(0, "late")] * ranks


def test_prefetch_tasks_stay_the_parents(on_one_cpu_rank):
    def job(ctx):
        tasks, go = ctx.process_group.prefetch, threading.Event()
        task = tasks.start(go.wait, together=True)

        def work():
            refuses(task.take)()
            assert tasks.start(lambda: sm.all_gather(5), together=True).take() == [5]

        status = fork(work)()
        go.set()
        return status, task.take()

    assert on_one_cpu_rank(job) == (0, True)


def test_it_starts_a_dataset_afresh_but_cannot_go_on_with_its_parents(on_one_cpu_rank, numbers):
    def job(ctx):
        rows = sm.read_parquet(numbers)
        batches = rows.iter_batches(10)
        first = next(batches)

        def work():
            refuses(lambda: list(batches))()
            assert rows.count() == 1000

        return fork(work)(), sum(batch.num_rows for batch in (first, *batches))

    assert on_one_cpu_rank(job) == (0, 1000)
