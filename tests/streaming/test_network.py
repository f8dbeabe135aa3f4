import asyncio
import os
import random
import signal
import sys
import threading
from collections import OrderedDict, namedtuple
from types import ModuleType

import numpy as np
import pytest

import spanmem as sm
from spanmem import streaming as st
from spanmem.streaming import _reservations

MiB = 1 << 20


def run(*actors):
    """Each is an actor and its arguments."""
    network = st.Network()
    for actor, *args in actors:
        network.add(actor, *args)
    return network.run()


def channels(names):
    return zip(*(st.channel(name=name) for name in names), strict=True)


async def produce(ctx, sink, values, log=None):
    for value in values:
        await sink.send(value)
        if log is not None:
            log.append(value)


async def consume(ctx, source):
    return [value async for value in source]


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


def table(number, mebibytes=1):
    return sm.Table.from_arrow({"n": np.full(mebibytes * MiB // 8, number)})


def test_a_full_channel_holds_its_sender_back_but_not_its_metadata(ctx):
    sent, (sink, source) = [], st.channel(capacity=3)

    async def describe(ctx, sink):
        await settle()
        sink.send_metadata("schema")

    async def late(ctx, source):
        assert await source.receive_metadata() == "schema"
        assert sent == [0, 1, 2]
        values = await consume(ctx, source)
        with pytest.raises(st.EndOfChannel):
            await source.receive_metadata()
        return values

    found = run((produce, sink, range(9), sent), (describe, sink), (late, source))
    assert found == [None, None, list(range(9))]


def test_several_senders_and_receivers(ctx):
    async def slow(ctx, source):
        return [await settle() or value async for value in source]

    sink, source = st.channel()
    senders = [(produce, sink, range(first, 90, 3)) for first in range(2)]
    senders.append((lambda ctx, ends: produce(ctx, ends["out"], range(2, 90, 3)), {"out": sink}))
    *_, some, others = run(*senders, (slow, source), (slow, source))
    assert sorted(some + others) == list(range(90)) and some and others


def test_a_receiver_that_stops_ends_its_senders(ctx):
    async def first(ctx, source):
        return await source.receive()

    (a, b), (c, d) = st.channel(), st.channel()
    endless = (produce, a, iter(int, 1))
    assert run(endless, (st.map_in_order, b, c, str), (first, d)) == [None, None, "0"]


@pytest.mark.parametrize("kind", ["table", "array", "nested"])
def test_queued_messages_spill(tight, kind):
    xp = pytest.importorskip("cupy") if tight.device == "cuda" else np

    def make(n):
        array = xp.full(MiB // 8, n)
        return {"table": table(n), "array": array, "nested": {"n": n, "data": [array]}}[kind]

    async def check(ctx, source):
        await source.receive_metadata()
        assert ctx.stats().spilled_to_disk_bytes > 40 * MiB
        found = []
        async for value in source:
            array = value["n"].values if kind == "table" else value
            array = value["data"][0] if kind == "nested" else array
            assert isinstance(array, xp.ndarray) and (array == array[0]).all()
            found.append(int(array[0]))
        return found

    async def fill(ctx, sink):
        await produce(ctx, sink, map(make, range(80)))
        sink.send_metadata("all sent")

    sink, source = st.channel(capacity=None)
    assert run((fill, sink), (check, source))[1] == list(range(80))
    assert max(tight.stats().peak_host_bytes, tight.stats().peak_device_bytes) <= 16 * MiB


def test_fan_out_paced_and_buffered(ctx):
    async def one_then_other(ctx, sources):
        return [await consume(ctx, source) for source in sources]

    def network(buffered):
        (sink, source), (sinks, sources) = (
            st.channel(),
            channels("ab"),
        )
        network = st.Network()
        network.add(produce, sink, range(9))
        network.add(st.fan_out, source, sinks, buffered=buffered)
        network.add(one_then_other, sources)
        return network.run()[-1]

    assert network(buffered=True) == [list(range(9))] * 2
    with pytest.raises(st.Deadlock, match="one_then_other waits to receive from channel 'a'"):
        network(buffered=False)


def test_each_branch_of_a_fan_out_has_its_own_message(ctx):
    async def spoil(ctx, source):
        seen = [await source.receive_metadata()]
        async for array, rows in source:
            seen.append((array.sum(), len(rows)))
            array[:] = 0
            rows.close()
        return seen

    async def begin(ctx, sink):
        sink.send_metadata("hello")
        await sink.send((np.ones(100_000), table(0)))
        await sink.send((np.ones(10), table(0)))

    async def leave(ctx, source):
        pass

    (sink, source), (sinks, (a, b, c)) = st.channel(), channels("abc")
    found = run((begin, sink), (st.fan_out, source, sinks), (spoil, a), (spoil, b), (leave, c))
    assert found[2:4] == [["hello", (100_000, MiB // 8), (10, MiB // 8)]] * 2


@pytest.mark.parametrize("count", [10, 100_000])
def test_a_sender_may_reuse_what_it_sent_in_a_named_tuple_or_an_ordered_dict(ctx, count):
    Message = namedtuple("Message", "arrays rows")

    async def reuse(ctx, sink):
        await sink.send(message := Message(OrderedDict(a=np.ones(count)), table(0)))
        message.arrays["a"][:] = 0
        message.rows.close()

    sink, source = st.channel()
    (found,) = run((reuse, sink), (consume, source))[1]
    assert (found.arrays["a"].sum(), len(found.rows)) == (count, MiB // 8)


@pytest.mark.parametrize("step", [1, 7], ids=["dense", "with gaps"])
def test_order_is_restored_after_parallel_producers(ctx, step):
    rng = random.Random(0)

    async def work(ctx, source, sink):
        async for number in source:
            for _ in range(rng.randrange(30)):
                await asyncio.sleep(0)
            await sink.send((number, -number))

    (to_work, jobs), (to_end, results) = st.channel(), st.channel()
    sinks, sources = channels("abcd")
    found = run(
        (produce, to_work, range(0, 200 * step, step)),
        *((work, jobs, sink) for sink in sinks),
        (st.restore_order, sources, to_end),
        (consume, results),
    )
    assert found[-1] == list(range(0, -200 * step, -step))


def test_map_in_order_works_on_several_at_once(ctx):
    together = threading.Barrier(3)

    def square(n):
        together.wait(60)
        return n * n

    (a, b), (c, d), network = st.channel(), st.channel(), st.Network()
    network.add(produce, a, range(12))
    network.add(st.map_in_order, b, c, square, threads=3)
    network.add(consume, d)
    assert network.run()[-1] == [n * n for n in range(12)]


def test_reservations_wait_and_those_that_free_memory_go_first(tight):
    order = []

    async def work(ctx, name, growth):
        async with st.reserve(0.6, growth=growth):
            order.append(name)
            await settle()
            # Together more than lies outside the reservation.
            assert sum(len((table(1)["n"] + 1).values) for _ in range(9)) == 9 * MiB // 8

    run((work, "first", 0), (work, "grows", MiB), (work, "even", 0), (work, "frees", -MiB))
    assert order == ["first", "frees", "even", "grows"]


def test_reservations_that_wait_for_each_other_raise(tight):
    async def sender(ctx, sink):
        async with st.reserve(0.6):
            await produce(ctx, sink, range(3))

    async def receiver(ctx, source):
        async with st.reserve(0.6):
            return await consume(ctx, source)

    sink, source = st.channel()
    with pytest.raises(sm.OutOfMemory, match=r"waiting too reserved 9\.6 MiB"):
        run((sender, sink), (receiver, source))
    tight.memory.reserve(0.9).close()


def test_reservations_in_a_cycle_across_ranks_raise(pair):
    async def meet(ctx, first):
        if not first:
            await settle()
        async with st.reserve(0.6):
            await sm.barrier_async()

    def job(ctx):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_reservations, "PATIENCE_SECONDS", 0.2)
            run((meet, ctx.rank == 0), (meet, ctx.rank == 1))

    with pytest.raises(sm.OutOfMemory):
        pair.run(job)


def test_actors_make_collective_calls_in_any_order(session):
    async def gather(ctx, name, late):
        await asyncio.sleep(0.05 * late)
        with await sm.Shuffler.open_async(ctx.size) as shuffler:
            shuffler.insert_parts({0: name.encode()})
            await shuffler.finish_async()
            parts = list(shuffler.extract(0)) if ctx.rank == 0 else None
        return await sm.all_gather_async(name), await sm.broadcast_async(parts, ctx=ctx)

    def job(ctx):
        return run((gather, "a", ctx.rank % 2), (gather, "b", 1 - ctx.rank % 2))

    wanted = [([name] * session.size, [name.encode()] * session.size) for name in "ab"]
    assert session.run(job) == [wanted] * session.size


def test_one_error_cancels_all_ranks_and_frees_their_memory(session):
    async def hoard(ctx, sink):
        kept = table(0, 20)
        try:
            await produce(ctx, sink, map(table, range(20)))
            await sm.barrier_async()
            sink.send_metadata("full")
            await asyncio.Event().wait()
        finally:
            ctx.state["cancelled"] = len(kept)

    async def fail(ctx, source):
        await source.receive_metadata()
        if ctx.rank == ctx.size - 1:
            raise ArithmeticError("planted")
        ctx.state["ended"] = await consume(ctx, source)

    def job(ctx):
        sink, source = st.channel(None)
        ctx.state.clear()
        try:
            run((hoard, sink), (fail, source))
        except Exception as error:
            runtime = ctx.runtime
            ctx.state["left"] = (
                sum(map(runtime.memory.spillable_bytes, runtime.memory.pools)) // MiB
            )
            ctx.state["error"] = type(error).__name__
            raise

    with pytest.raises(ArithmeticError, match=f"rank {session.size - 1} raised .* planted"):
        session.run(job)
    errors = ["RankFailed"] * (session.size - 1) + ["ArithmeticError"]
    wanted = [{"cancelled": 20 * MiB // 8, "left": 0, "error": error} for error in errors]
    assert session.run(lambda ctx: ctx.state) == wanted


def test_a_dead_rank_ends_the_others_networks(device):
    async def wait(ctx):
        await sm.barrier_async()
        if ctx.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.Event().wait()

    with pytest.raises(sm.RankFailed, match=r"rank 1 (was killed|died)"):
        sm.run(lambda ctx: run((wait,)), ranks=2, device=device, device_memory="64MiB")


def test_ranks_that_disagree_get_an_error(pair):
    async def meet(ctx):
        if ctx.rank:
            await sm.barrier_async()

    with pytest.raises(ValueError, match="actor 0 made a collective call on rank 1"):
        pair.run(lambda ctx: run((meet,)))
    with pytest.raises(ValueError, match=r"called (Network.run|barrier)\(\) where"):
        pair.run(lambda ctx: run((meet,)) if ctx.rank else sm.barrier())


def test_inside_another_event_loop(ctx):
    cancelled = []

    async def stay(ctx, started):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async def notebook():
        sink, source = st.channel()
        assert run((produce, sink, "ab"), (consume, source))[1] == ["a", "b"]
        network, started = st.Network(), threading.Event()
        network.add(stay, started)
        running = asyncio.ensure_future(network.run_async())
        await asyncio.to_thread(started.wait)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(notebook())
    assert cancelled


def test_ctrl_c_cancels_the_actors(ctx, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    async def interrupted(ctx):
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.Event().wait()

    with pytest.raises(KeyboardInterrupt):
        run((interrupted,))


def test_mistakes_are_named(ctx):
    _forgotten, source = st.channel(name="rows")
    with pytest.raises(st.Deadlock, match="consume waits to receive from channel 'rows'"):
        run((consume, source))
    with pytest.raises(ValueError, match="closed"):
        run((consume, source))
    with pytest.raises(TypeError, match="not an async function"):
        run((lambda ctx: 1,))
    with pytest.raises(RuntimeError, match="StopIteration"):
        run((lambda ctx: st.compute(next, iter([])),))
    (numbered, ordered), (source, results) = channels("ab")
    with pytest.raises(ValueError, match="channel 'a' gave message 0 where the least allowed is 1"):
        run(
            (produce, numbered, [(1, "b"), (0, "a")]),
            (st.restore_order, [source], ordered),
            (consume, results),
        )
    with pytest.raises(ValueError, match="capacity"):
        st.channel(0)
    with pytest.raises(RuntimeError, match="only in an actor"):
        asyncio.run(st.compute(print))


@pytest.mark.slow
def test_an_actor_in_the_background_may_send_what_its_caller_waits_for(on_one_cpu_rank):
    """The actor waits for longer than the deadlock detector does."""

    def job(ctx):
        async def actor(_):
            await asyncio.sleep(2.5)
            sm.send("late", to=0, ctx=ctx)

        network = st.Network(ctx)
        network.add(actor)
        outcome = network.start_in_thread()
        message = sm.recv(0)
        outcome.result()
        return message

    assert on_one_cpu_rank(job) == "late"


@pytest.mark.parametrize("library", ["pandas", "torch"])
def test_values_are_sent_while_another_thread_imports_a_library(ctx, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, ModuleType(library))  # It has no classes yet.
    sink, source = st.channel()
    _, received = run((produce, sink, [1, "two"]), (consume, source))
    assert received == [1, "two"]
