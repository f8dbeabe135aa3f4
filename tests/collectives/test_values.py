"""Collectives and messages, on each kind of value and through each lane."""

import asyncio
import enum
import functools
import operator
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import spanmem as sm
from tests import samples, watch
from tests.workers import MiB, needs, xp


@pytest.fixture(scope="module", params=["near", "ring", "tcp"])
def trio(request, sessions, device):
    """Three ranks with budgets of 64 MiB, that use all of this host's lanes, or only one."""
    if request.param == "near":
        yield sessions(device, 3)
        return
    budgets = {"device_memory": "64MiB", "host_memory": "64MiB"}
    lanes = {"lanes": "ring"} if request.param == "ring" else {"transport": "tcp", "lanes": "none"}
    with sm.Session(ranks=3, device=device, **lanes, **budgets) as session:
        yield session


def noise(seed, count):
    return np.random.default_rng(seed).standard_normal(count)


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def cargo(ctx, seed):
    """Small and large, nested, strided and empty."""
    here = xp(ctx.device).asarray
    return {
        "plain": [seed, "text", None, Decimal("1.5"), lambda: seed],
        "bytes": bytes([seed]) * 300_000,
        "arrays": [here(noise(seed, count)) for count in (0, 3, 200_000)],
        "strided": here(noise(seed, 120_000)).reshape(300, 400).T[::2],
        "numpy": np.asfortranarray(noise(seed, 60_000).reshape(200, 300)),
        "arrow": samples.numbers(seed, 20_000),
        "table": sm.Table.from_arrow(TABLE.slice(seed)),
        "column": sm.Table.from_arrow(TABLE.slice(seed))["d"],
    }


TABLE = pa.table(
    {
        "s": [None if i % 7 == 0 else "x" * (i % 30) for i in range(5000)],
        "d": pa.array(["a", "b", None, "c", "a"] * 1000).dictionary_encode(),
        "l": [[i] * (i % 3) for i in range(5000)],
    },
    metadata={"made": "here"},
)


def check_cargo(ctx, found, seed):
    made = cargo(ctx, seed)
    assert found["plain"][:4] == made["plain"][:4] and found["plain"][4]() == seed
    assert found["bytes"] == made["bytes"] and found["arrow"] == made["arrow"]
    for pick in (lambda c: c["strided"], lambda c: c["numpy"], *(
        lambda c, i=i: c["arrays"][i] for i in range(3)
    )):  # fmt: skip
        assert type(pick(found)) is type(pick(made))
        np.testing.assert_array_equal(on_host(pick(found)), on_host(pick(made)), strict=True)
        pick(found)[...] = 0
    assert found["table"].to_arrow().equals(TABLE.slice(seed), check_metadata=True)
    assert found["column"].to_arrow().to_pylist() == TABLE["d"][seed:].to_pylist()
    return True


@pytest.mark.slow
def test_every_call_carries_every_kind_of_value(trio):
    def job(ctx):
        own, right, left = cargo(ctx, ctx.rank), (ctx.rank + 1) % 3, (ctx.rank - 1) % 3
        checks = [check_cargo(ctx, each, rank) for rank, each in enumerate(sm.all_gather(own))]
        checks.append(check_cargo(ctx, sm.broadcast(cargo(ctx, ctx.rank), root=1), 1))
        ((source, found),) = sm.all_to_all({right: own}).items()
        checks.append(source == left and check_cargo(ctx, found, left))
        for rank in (right, ctx.rank):
            sm.send(own, to=rank)
        checks += [check_cargo(ctx, sm.recv(source=rank), rank) for rank in (left, ctx.rank)]
        return all([*checks, check_cargo(ctx, own, ctx.rank)])  # which nothing has written to

    assert trio.run(job) == [True] * 3


@pytest.mark.slow
@needs("torch")
def test_tensors_stay_tensors(pair):
    def job(ctx):
        import torch

        def make(rank):
            values = torch.arange(400_000, device=ctx.device) % 101 + rank
            kinds = [values.bfloat16(), values[::3], values[:5] > 2, values[7], values[::2][:1]]
            return [*kinds, values[:0], values.cpu(), values.float().requires_grad_()]

        for rank, found in enumerate(sm.all_gather(make(ctx.rank))):
            for ours, theirs in zip(found, make(rank), strict=True):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
                assert ours.requires_grad == theirs.requires_grad
        for ours, a, b in zip(make(ctx.rank), make(0), make(1), strict=True):
            for op, function in [("sum", torch.add), ("max", torch.maximum)]:
                torch.testing.assert_close(sm.all_reduce(ours, op), function(a, b), rtol=0, atol=0)
        return True

    assert pair.run(job) == [True] * 2


@pytest.mark.slow
def test_values_larger_than_the_budgets_arrive(trio):
    def job(ctx):
        ours = np.arange(10 * MiB) + ctx.rank
        found = sm.broadcast(ours, root=2)[:: MiB // 4].tolist()
        table = sm.Table.from_arrow({"k": ours})
        sm.send(table, to=(ctx.rank + 1) % 3)
        total = sm.recv(source=(ctx.rank - 1) % 3).to_arrow()["k"].to_numpy().sum()
        return found, total - np.arange(10 * MiB).sum(), ctx.stats().peak_host_bytes <= 64 * MiB

    wanted = list(range(2, 10 * MiB, MiB // 4))
    assert trio.run(job) == [(wanted, (rank - 1) % 3 * 10 * MiB, True) for rank in range(3)]


def test_results_that_are_kept_never_fill_the_budget(pair):
    def job(ctx):
        kept = [sm.all_gather(np.full(MiB, turn))[1 - ctx.rank] for turn in range(6)]
        ctx.memory.reserve("56MiB", "host").close()  # those take none of it
        kept += [sm.broadcast(np.full(MiB, turn)) for turn in range(6, 16)]
        ctx.memory.reserve("20MiB", "host").close()
        return [int(array.mean()) for array in kept]

    assert pair.run(job) == [list(range(16))] * 2


def test_small_messages_that_pile_up_come_under_the_budget(sessions):
    def job(ctx):
        sent = []
        for _ in range(2):
            before = ctx.stats().sent_bytes
            for turn in range(1000) if ctx.rank == 0 else ():
                sm.send(np.full(480, turn), to=1)
            sm.barrier()
            assert all((sm.recv(0) == turn).all() for turn in range(1000 * ctx.rank))
            sm.barrier()
            sent.append(ctx.stats().sent_bytes - before)
        return sent

    assert all(
        MiB < through_the_budget < 3 * MiB for through_the_budget in sessions("cpu", 2).run(job)[0]
    )


OPS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    op=st.sampled_from(list(OPS)),
    dtype=st.sampled_from(["?", "i1", "u2", "i8", "f2", "f4", "f8"]),
    shape=arrays.array_shapes(min_dims=0, min_side=0) | st.sampled_from([(70_001,), (301, 307)]),
)
def test_all_reduce_gives_the_bits_of_a_fold_in_rank_order(trio, op, dtype, shape):
    parts = [
        (noise(rank, shape) * 9).astype("i8" if "f" not in dtype else "f8") for rank in range(3)
    ]
    parts = [np.asarray(part).astype(dtype) for part in parts]
    if "f" in dtype and parts[1].size:
        parts[1].flat[0] = np.nan

    def job(ctx):
        ours = xp(ctx.device).asarray(parts[ctx.rank])
        found = sm.all_reduce(ours, op)
        assert type(found) is type(ours) and on_host(ours).tobytes() == parts[ctx.rank].tobytes()
        return on_host(found)

    results = trio.run(job)
    np.testing.assert_array_equal(results[0], functools.reduce(OPS[op], parts), strict=True)
    assert len({result.tobytes() for result in results}) == 1


def test_all_reduce_of_numbers_and_by_a_function(session):
    def job(ctx):
        def stack(a, b):
            return sm.Table.from_arrow(pa.concat_tables([a.to_arrow(), b.to_arrow()]))

        numbers = [sm.all_reduce(ctx.rank + 2, op) for op in OPS]
        table = sm.all_reduce(sm.Table.from_arrow({"r": [ctx.rank]}), stack)
        random = sm.all_reduce(0.0, lambda a, b: np.random.default_rng().random())
        nan = sm.all_reduce(float("nan") if ctx.rank == ctx.size - 1 else 1.0, "min")
        ordered = sm.all_reduce(ctx.rank, operator.sub), table.to_arrow()["r"].to_pylist()
        return numbers, ordered, nan != nan, len(set(sm.all_gather(random)))

    values = np.arange(session.size) + 2
    numbers = [int(function.reduce(values)) for function in OPS.values()]
    ordered = -sum(range(session.size)), list(range(session.size))
    assert session.run(job) == [(numbers, ordered, True, 1)] * session.size


def test_an_error_in_the_function_reaches_all_ranks(pair):
    def job(ctx):
        with pytest.raises(sm.RankFailed if ctx.rank else ZeroDivisionError, match="by zero"):
            sm.all_reduce(0, operator.truediv)

    with pytest.raises(ZeroDivisionError):
        pair.run(job)


def test_broadcast_from_each_root(session):
    def job(ctx):
        return [sm.broadcast(np.full(50_000, ctx.rank), root).sum() for root in range(ctx.size)]

    assert session.run(job) == [[50_000 * root for root in range(session.size)]] * session.size


def test_all_to_all_is_sparse_and_in_order_of_source(trio):
    plan = [{2: None, 0: "own"}, {}, {2: "late", 0: 0}]
    found = trio.run(lambda ctx: list(sm.all_to_all(plan[ctx.rank]).items()))
    assert found == [[(0, "own"), (2, 0)], [], [(0, None), (2, "late")]]


@pytest.mark.slow
def test_messages_keep_their_order_within_a_tag_and_wait_spilled(trio):
    def job(ctx):
        array = xp(ctx.device).zeros(MiB)
        for turn in range(20) if ctx.rank == 0 else ():
            array[:] = turn
            sm.send(array if turn % 4 else array[:1], to=1, tag="ab"[turn % 2])
            sm.send(array, to=1, tag=7)
        before = ctx.stats().spilled_to_disk_bytes
        sm.barrier()
        if ctx.rank == 1:
            counts = {7: 20, "b": 10, "a": 10}
            found = [[int(sm.recv(0, tag).max()) for _ in range(n)] for tag, n in counts.items()]
            return found, before, ctx.stats().spilled_to_disk_bytes > 0
        return None

    found, _, spilled = trio.run(job)[1]
    assert found == [list(range(20)), list(range(1, 20, 2)), list(range(0, 20, 2))] and spilled


def test_many_calls_are_in_flight_and_end_in_any_order(trio):
    def job(ctx):
        array = xp(ctx.device).ones(20_000)
        calls = [sm.all_reduce_async(array * turn) for turn in range(40)]
        order = np.random.default_rng(ctx.rank).permutation(40).tolist()
        sums = {turn: float(calls[turn].result().mean()) for turn in order}
        return [sums[turn] for turn in range(40)], all(call.done() for call in calls)

    assert trio.run(job) == [([3.0 * turn for turn in range(40)], True)] * 3


def test_each_call_can_be_awaited(trio):
    async def calls(ctx):
        coming = sm.recv_async(source=(ctx.rank + 1) % 3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(coming, 0)
        await sm.barrier_async()
        return await asyncio.gather(
            coming,
            sm.all_gather_async(ctx.rank),
            sm.all_reduce_async(ctx.rank, max),
            sm.broadcast_async(ctx.rank, root=1),
            sm.all_to_all_async({0: ctx.rank}),
            sm.send_async(ctx.rank, to=(ctx.rank - 1) % 3),
        )

    assert trio.run(lambda ctx: asyncio.run(calls(ctx))) == [
        [(rank + 1) % 3, [0, 1, 2], 2, 1, {} if rank else {0: 0, 1: 1, 2: 2}, None]
        for rank in range(3)
    ]


def test_a_call_that_nothing_waits_for_still_ends(trio):
    def job(ctx):
        unanswered = sm.recv_async(source=0, tag="never")
        call = sm.all_reduce_async(np.ones(100_000))
        ctx.state["calls"] = unanswered, call
        return call.result().sum() if ctx.rank == 2 else None

    def afterwards(ctx):
        unanswered, call = ctx.state.pop("calls")
        with pytest.raises((ValueError, sm.RankFailed), match="ended"):
            unanswered.result()
        sm.barrier()
        for rank in range(3) if ctx.rank == 0 else ():
            sm.send("late", rank, tag="never")
        return call.result().sum(), sm.recv(0, tag="never")

    assert trio.run(job) == [None, None, 300_000]
    assert trio.run(afterwards) == [(300_000, "late")] * 3


def test_with_other_threads_about_a_cycle_of_waits_is_only_warned_of(sessions):
    def job(ctx):
        import logging

        from spanmem.comm.control import deadlock

        warnings, handler = queue.SimpleQueue(), logging.Handler()
        handler.emit = lambda record: warnings.put(record.getMessage())
        logging.getLogger("spanmem").addHandler(handler)
        usual, deadlock._WARNING_SECONDS = deadlock._WARNING_SECONDS, 0
        with ThreadPoolExecutor(1) as threads:
            if ctx.rank == 0:
                threads.submit(lambda: sm.send(warnings.get(), to=1))
            else:
                sm.send(sm.recv(0), to=0)
            found = ctx.rank or sm.recv(1)
        deadlock._WARNING_SECONDS = usual
        logging.getLogger("spanmem").removeHandler(handler)
        return found

    assert "rank 0 called recv(source=1, tag=0) where rank 1" in sessions("cpu", 2).run(job)[0]


def test_the_jobs_own_thread_may_make_the_missing_call(pair):
    def job(ctx):
        with ThreadPoolExecutor(1) as threads:
            heard = threads.submit(sm.recv, 1 - ctx.rank)
            time.sleep(1.5)  # for the search for cycles to begin
            sm.send(ctx.rank, to=1 - ctx.rank)
            return heard.result()

    assert pair.run(job) == [1, 0]


def test_a_split_context_takes_any_color_and_an_error_that_is_handled_is_no_failure(pair):
    class Role(enum.Enum):
        BOTH = 1

    def job(ctx):
        with pytest.raises(KeyError), ctx.split(Role.BOTH) as part:
            raise KeyError
        return part.size, sm.all_reduce(np.array([ctx.rank], "M8[D]"), "max").astype(int).item()

    assert pair.run(job) == [(2, 1)] * 2


def test_split(sessions, device):
    def job(ctx):
        with ctx.split("odd" if ctx.rank % 2 else "even", key=-ctx.rank) as part:
            members = sm.all_gather(ctx.rank, part)
            sm.send("world", to=members[1 - part.rank])
            sm.send(np.full(9000, ctx.rank), to=1 - part.rank, ctx=part)
            heard = sm.recv(1 - part.rank, ctx=part)[0], sm.recv(members[1 - part.rank])
            with sm.Shuffler(2, ctx=part) as s:
                s.insert_parts({0: bytes([ctx.rank])})
                s.finish()
                shuffled = b"".join(s.extract(part.rank))
            alone = part.split(None if part.rank else 0)
            facts = members, heard, list(shuffled), alone and alone.size, list(part.stats().lanes)
        with pytest.raises(ValueError, match="closed"):
            sm.barrier(part)
        return facts, sm.all_reduce(1)

    assert sessions(device, 4).run(job) == [
        (([2, 0], (2, "world"), [], None, [0]), 4),
        (([3, 1], (3, "world"), [], None, [0]), 4),
        (([2, 0], (0, "world"), [2, 0], 1, [1]), 4),
        (([3, 1], (1, "world"), [3, 1], 1, [1]), 4),
    ]


def test_statistics_name_the_lanes(trio, request, device):
    def job(ctx):
        before = ctx.stats().sent_bytes_by_lane
        sm.all_gather(xp(ctx.device).ones(MiB, "u1"))
        stats = ctx.stats()
        more = {name: n - before.get(name, 0) for name, n in stats.sent_bytes_by_lane.items()}
        return stats.transport, stats.lanes, {name: n for name, n in more.items() if n}

    lane = request.node.callspec.params["trio"]
    transport = "tcp" if lane == "tcp" else "unix"
    if lane == "near":
        lane = "mapped" if device == "cuda" else watch.lane_on_one_host()
    assert trio.run(job)[1] == (transport, {0: lane, 2: lane}, {lane: 2 * MiB})


BIG = np.ones(100_000)


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        (lambda c: sm.all_gather(BIG), lambda c: sm.broadcast(BIG, 1), ["all_gather()", "root=1"]),
        (lambda c: sm.broadcast(root=0), lambda c: sm.broadcast(root=1), ["root=0", "root=1"]),
        (lambda c: sm.all_reduce(BIG), lambda c: sm.all_reduce(BIG[1:]), ["100000,", "99999,"]),
        (lambda c: sm.all_reduce(1), lambda c: sm.all_reduce(1, "max"), ["'sum'", "'max'"]),
        (lambda c: c.split(0), lambda c: sm.Shuffler(2), ["split()", "Shuffler(2"]),
        (lambda c: next(sm.AllGather()), lambda c: sm.all_to_all({}), ["AllGather", "all_to_all"]),
        (lambda c: sm.recv(1), lambda c: sm.barrier_async().result(), ["source=1", "barrier()"]),
        (lambda c: sm.recv(1, 5), lambda c: (sm.send(1, 0), sm.recv(0)), ["tag=5", "source=0"]),
        (lambda c: sm.barrier(c.split(0)), lambda c: (c.split(0), sm.barrier()), ["split context"]),
    ],
)
def test_different_calls_are_an_error_that_names_both(sessions, first, second, names):
    session = sessions("cpu", 2)
    with pytest.raises(ValueError, match=r"called .* where rank \d called") as raised:
        session.run(lambda ctx: (second if ctx.rank else first)(ctx))
    assert all(name in raised.value.reason for name in names)
    assert session.run(lambda ctx: sm.all_reduce(BIG).sum()) == [200_000] * 2


def test_a_ring_of_waits_and_a_sender_that_has_ended_are_errors(sessions):
    session = sessions("cpu", 3)
    with pytest.raises(ValueError, match=r"recv\(source=1.* recv\(source=2.* recv\(source=0"):
        session.run(lambda ctx: sm.recv((ctx.rank + 1) % 3))
    with pytest.raises(sm.RankFailed, match=r"rank 0 ended its job without calling send\(to=2"):
        session.run(lambda ctx: ctx.rank == 2 and sm.recv(0))
    with pytest.raises(ValueError, match="waits for itself"):
        session.run(lambda ctx: ctx.rank or sm.recv(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: sm.send(1, to=1), ValueError, "to is 1, but the ranks are 0 to 0"),
        (lambda c: sm.recv_async(source=-1), ValueError, "source is -1"),
        (lambda c: sm.send(1, to=0, tag=1.5), TypeError, "a tag"),
        (lambda c: sm.broadcast(1, root="0"), TypeError, "root must be a whole number"),
        (lambda c: sm.all_to_all([1]), TypeError, "must map ranks"),
        (lambda c: sm.all_to_all({3: 1}), ValueError, "a key is 3"),
        (lambda c: sm.all_reduce(1, "mean"), ValueError, "not 'mean'"),
        (lambda c: sm.all_reduce([1, 2]), TypeError, "not a list; make it an array"),
        (lambda c: sm.all_reduce(np.array(["a"])), TypeError, "an array of numbers"),
        (lambda c: sm.all_gather(c), TypeError, "ctx.state"),
        (lambda c: c.split([1]), TypeError, "a color"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(call, error, message):
    with sm.init(device="cpu") as ctx:
        with pytest.raises(error, match=message):
            call(ctx)
        assert sm.all_gather(1) == [1]


@pytest.mark.gpu
def test_results_are_ordered_on_the_callers_stream(sessions):
    def job(ctx):
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.zeros(MiB)
            for _ in range(300):
                array += 1
            call = sm.all_reduce_async(array)
            return float(call.result().min()), float(sm.all_gather(array + 1)[1 - ctx.rank].min())

    assert sessions("cuda", 2).run(job) == [(600, 301)] * 2


@pytest.mark.gpu
def test_slabs_that_have_moved_since_another_rank_mapped_them_are_read_aright(sessions):
    def job(ctx):
        import cupy

        from spanmem.memory.buffer import Tier

        slabs, rng, kept, moves = (
            ctx.runtime.memory.pools[Tier.DEVICE].slabs,
            np.random.default_rng(0),
            [],
            [],
        )
        move = slabs.move
        slabs.move = lambda *places: (moves.append(places), move(*places))[1]
        for turn in range(150):
            count = int(rng.integers(1, 8)) * MiB // 4
            if ctx.rank:
                assert (sm.recv(0) == turn).all()
            else:
                while sum(array.nbytes for array in kept) > 40 * MiB:
                    kept.pop(turn * 7 % len(kept))
                kept.append(cupy.full(count, turn))
                sm.send(kept[-1], to=1)
        del slabs.move
        return len(moves)

    assert sessions("cuda", 2).run(job)[0] > 0


def test_a_sum_of_numpys_bools_counts_them(pair):
    assert pair.run(lambda ctx: sm.all_reduce(np.arange(3).any())) == [2, 2]


def test_a_launched_process_that_has_not_joined_the_others_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    for call in sm.barrier, sm.AllGather, lambda: sm.all_reduce(1), lambda: sm.all_gather(1):
        with pytest.raises(RuntimeError, match=r"one of 4 \(WORLD_SIZE\).*sm.init"):
            call()
    assert sm.from_arrow({"x": [1, 2]}).sort("x").count() == 2  # which needs no other rank
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert sm.all_reduce(3) == 3
