import asyncio

import pytest

import spanmem as sm
from tests import samples
from tests.workers import MiB, xp


@pytest.mark.slow
def test_a_stream_larger_than_the_budgets_comes_by_source_and_in_order(session):
    def job(ctx):
        with sm.AllGather() as gathering:
            array = xp(ctx.device).empty(MiB)
            for turn in range(24 // ctx.size):
                array[:] = turn
                gathering.insert(array)
            gathering.insert(sm.Table.from_arrow(samples.numbers(ctx.rank, 1000)))
            gathering.finish()
            sm.barrier()
            found = [
                (source, value.to_arrow() if isinstance(value, sm.Table) else int(value.mean()))
                for source, value in gathering
            ]
        return found, ctx.stats().peak_host_bytes <= 64 * MiB

    turns = range(24 // session.size)
    wanted = [(r, v) for r in range(session.size) for v in [*turns, samples.numbers(r, 1000)]]
    assert session.run(job) == [(wanted, True)] * session.size


def test_unordered_values_come_before_their_senders_finish(pair):
    async def job(ctx):
        with sm.AllGather(ordered=False) as gathering:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(gathering), 0.01)
            await sm.barrier_async()
            if ctx.rank == 1:
                await gathering.insert_async("early")
            first = await anext(gathering)
            await sm.barrier_async()
            await gathering.insert_async(None)
            gathering.finish()
            return first, sorted([found async for found in gathering])

    assert (
        pair.run(lambda ctx: asyncio.run(job(ctx))) == [((1, "early"), [(0, None), (1, None)])] * 2
    )


def test_closing_frees_what_was_not_taken_and_what_is_yet_to_come(pair):
    def job(ctx):
        with sm.AllGather() as gathering:
            gathering.insert(bytes(MiB))
            if ctx.rank == 1:
                with pytest.raises(sm.RankFailed, match="ended its job"):
                    asyncio.run(asyncio.wait_for(sm.recv_async(0), None))
                gathering.insert(bytes(MiB))
            gathering.finish()

    pair.run(job)
    assert pair.run(lambda ctx: len(ctx.comm_runtime.receive_queue._arrived)) == [0, 0]


def test_a_wait_that_was_given_up_does_not_keep_its_job_from_ending(pair):
    async def give_up():
        with sm.AllGather(ordered=False) as gathering, pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(gathering), 0.05)

    with pytest.raises(sm.RankFailed, match="rank 0 ended its job without calling send"):
        pair.run(lambda ctx: (sm.AllGather(), sm.recv(0)) if ctx.rank else asyncio.run(give_up()))


def test_misuse_is_an_error(pair):
    def job(ctx):
        with sm.AllGather() as gathering:
            if ctx.rank:
                gathering.finish()
                with pytest.raises(ValueError, match="is finished"):
                    gathering.insert(1)
                with pytest.raises(sm.RankFailed, match="rank 0 closed an AllGather without"):
                    list(gathering)
        with pytest.raises(ValueError, match="is closed"):
            next(gathering)
        return sm.all_gather(ctx.rank)

    assert pair.run(job) == [[0, 1]] * 2
    with pytest.raises(ValueError, match=r"next\(AllGather\)"):
        pair.run(lambda ctx: list(sm.AllGather()))


def test_one_that_is_never_read_leaves_nothing(pair):
    def job(ctx):
        keys = set()
        for turn in range(20):
            with sm.AllGather() as gathering:
                keys.add(gathering._key)
                gathering.insert(turn)
                gathering.finish()
        sm.barrier()
        return len(keys), [
            key for _, key in list(ctx.process_group.eager_queue._boxes) if key in keys
        ]

    assert pair.run(job) == [(20, [])] * 2
