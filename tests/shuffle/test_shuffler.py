import contextlib
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from tests import oracle, samples


def shuffle_shares(ctx, shares, on, partitions, ownership="round_robin"):
    with sm.Shuffler(partitions, ownership) as shuffler:
        for table in shares[ctx.rank]:
            shuffler.insert(sm.Table.from_arrow(table), on=on)
        shuffler.finish()
        return oracle.drain(shuffler)


@settings(max_examples=12)
@given(
    types=st.tuples(samples.flat_types(), samples.any_types(), samples.any_types()),
    lengths=st.lists(
        st.lists(st.sampled_from([0, 1, 50, 400]), max_size=3), min_size=4, max_size=4
    ),
    partitions=st.sampled_from([1, 3, 16, 270]),
    ownership=st.sampled_from(["round_robin", "contiguous"]),
)
def test_rows_come_by_source_and_then_in_order(session, types, lengths, partitions, ownership):
    def share(rank):
        sizes = [7, *lengths[rank]] if rank == session.size - 1 else lengths[rank]
        return [samples.table([rank, i], types, n, i % 2 * 0.2) for i, n in enumerate(sizes)]

    shares = [share(rank) for rank in range(session.size)]
    results = session.run(shuffle_shares, shares, ["c0"], partitions, ownership)
    whole = pa.concat_tables(table for tables in shares for table in tables)
    oracle.assert_partitioned(oracle.merged(results), whole, ["c0"], partitions)
    owners = [rank for p in range(partitions) for rank, found in enumerate(results) if p in found]
    if ownership == "round_robin":
        assert owners == [p % session.size for p in range(partitions)]
    else:
        assert owners == sorted(owners)
        assert max(map(len, results)) - min(map(len, results)) <= 1


@pytest.mark.slow
def test_public_parquet_files_pass_through_unchanged(session, public_data):
    def job(ctx, path):
        data = pq.read_table(path)
        data = data.append_column("_row", [np.arange(len(data))])
        first, end = (len(data) * rank // ctx.size for rank in (ctx.rank, ctx.rank + 1))
        places, rows = oracle.partitions_of_integers(data["_row"], 5), oracle.rows_of(data)
        for p, part in shuffle_shares(ctx, {ctx.rank: [data[first:end]]}, "_row", 5).items():
            assert part.schema.equals(data.schema, check_metadata=True), path
            assert oracle.rows_of(part) == [rows[i] for i in np.flatnonzero(places == p)], path

    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert len(paths) == 57
    for path in paths:
        session.run(job, path)


@pytest.mark.parametrize("ownership", ["round_robin", "contiguous"])
def test_the_owner_is_the_rank_that_extracts(session, ownership):
    def job(ctx):
        with sm.Shuffler(11, ownership) as s:
            s.finish()
            return s.local_partitions == [p for p in range(11) if s.owner(p) == ctx.rank]

    assert all(session.run(job))


def test_empty_inputs_keep_their_schema(session):
    empty = samples.table(0, [pa.int8(), pa.list_(pa.string())], 0)
    shares = [[empty] if rank == session.size - 1 else [] for rank in range(session.size)]
    found = oracle.merged(session.run(shuffle_shares, shares, "c0", 6))
    oracle.assert_partitioned(found, empty, ["c0"], 6)


def test_schemas_that_differ_are_an_error_on_all_ranks(pair):
    def job(ctx):
        with sm.Shuffler(4) as s:
            s.insert({"k": [1, 2], "price": [1.5, 2.5] if ctx.rank else [1, 2]}, "k")
            with pytest.raises(ValueError, match="'extra' is in this one but not in the earlier"):
                s.insert({"k": [1], "price": [1], "extra": [1]}, "k")
            with pytest.raises(ValueError) as raised:
                s.finish()
        return str(raised.value)

    for message in pair.run(job):
        assert "column 'price' is int64 in rank 0's tables but double in rank 1's" in message


def test_a_column_is_nullable_if_it_is_on_any_rank(pair):
    strict = pa.table({"k": [1]}, pa.schema([pa.field("k", pa.int64(), nullable=False)]))
    shares = [[strict], [pa.table({"k": pa.array([None], pa.int64())})]]
    (found,) = oracle.merged(pair.run(shuffle_shares, shares, "k", 1)).values()
    assert found.equals(pa.table({"k": [1, None]}))


@pytest.mark.parametrize("partitions", [4, 5000])
def test_buffers_and_tables_for_named_partitions_keep_their_order(session, partitions):
    def job(ctx):
        with sm.Shuffler(partitions) as s:
            scratch = np.full((2, 3), ctx.rank, np.float32)
            s.insert_parts({3: b"from %d" % ctx.rank, 0: scratch, 1: b""})
            scratch[:] = -1
            s.insert_parts({3: sm.Table.from_arrow({"k": [ctx.rank]})})
            s.insert({"k": [key]}, "k")
            s.insert_parts({3: bytearray(b"last")})
            s.finish()
            return {p: plain(s.extract(p)) for p in (0, 1, 3) if s.owner(p) == ctx.rank}

    def plain(pieces):
        lists = (p.to_arrow()["k"].to_pylist() if isinstance(p, sm.Table) else [p] for p in pieces)
        return [item for items in lists for item in items]

    key = int(np.flatnonzero(oracle.partitions_of_integers(range(10**5), partitions) == 3)[0])
    found, ranks = oracle.merged(session.run(job)), range(session.size)
    assert found[3] == [x for r in ranks for x in (b"from %d" % r, r, key, b"last")]
    assert found[1] == [b""] * session.size
    assert [(a.dtype, a.tolist()) for a in found[0]] == [(np.float32, [[r] * 3] * 2) for r in ranks]


def test_device_arrays_and_tensors_return_as_their_kind(pair):
    pytest.importorskip("torch")

    def job(ctx):
        import torch

        xp = np if ctx.device == "cpu" else __import__("cupy")
        tensor = torch.arange(6, device=ctx.device).to(torch.bfloat16).reshape(2, 3).T
        with sm.Shuffler(2) as s:
            for part in (tensor + ctx.rank, xp.arange(5)[1:] * ctx.rank, tensor[:0]):
                s.insert_parts({1 - ctx.rank: part})
            s.finish()
            back, array, empty = s.extract(ctx.rank)
        assert back.dtype == torch.bfloat16 and back.equal(tensor + (1 - ctx.rank))
        assert isinstance(array, xp.ndarray) and empty.shape == (0, 2)
        return array.tolist()

    assert pair.run(job) == [[1, 2, 3, 4], [0, 0, 0, 0]]


def test_several_live_at_once_and_finish_in_any_order(session):
    def job(ctx):
        with sm.Shuffler(3) as a, sm.Shuffler(5, "contiguous") as b:
            for i in range(3):
                a.insert(samples.numbers([ctx.rank, i], 50_000, 1), "k")
                b.insert(samples.numbers([ctx.rank, i], 50_000, 2), "k")
            for shuffler in (a, b) if ctx.rank % 2 else (b, a):
                shuffler.finish()
            return oracle.drain(a), oracle.drain(b)

    results = session.run(job)
    for columns, partitions in ((1, 3), (2, 5)):
        seeds = [[rank, i] for rank in range(session.size) for i in range(3)]
        whole = pa.concat_tables(samples.numbers(seed, 50_000, columns) for seed in seeds)
        places = oracle.partitions_of_integers(whole["k"], partitions)
        found = oracle.merged(result[columns - 1] for result in results)
        assert all(found[p].equals(whole.filter(places == p)) for p in range(partitions))


def test_a_shuffle_lasts_between_calls(pair):
    def insert(ctx):
        ctx.state["s"] = sm.Shuffler(2)
        ctx.state["s"].insert({"k": range(100)}, "k")

    def extract(ctx):
        with ctx.state.pop("s") as s:
            s.finish()
            return sum(len(piece) for piece in s.extract(ctx.rank))

    pair.run(insert)
    assert sum(pair.run(extract)) == 200


@pytest.mark.slow
def test_threads_insert_and_extract_under_pressure(tight):
    tables = [samples.numbers(seed, 200_000) for seed in range(12)]
    with sm.Shuffler(16) as s, ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda table: s.insert(table, "k"), tables))
        s.finish()
        parts = threads.map(
            lambda p: [t.to_arrow() for t in s.extract(p, "2MiB")], s.local_partitions
        )
        found = pa.concat_tables(table for part in parts for table in part)
    assert found.sort_by("k").equals(pa.concat_tables(tables).sort_by("k"))


def test_pieces_fit_the_budget_even_if_one_key_does_not_and_all_are_kept(tight):
    data = pa.table({"k": np.zeros(4_000_000, np.int64), "row": np.arange(4_000_000)})
    with sm.Shuffler(4) as s:
        s.insert(data, "k")
        s.finish()
        pieces = [piece for p in s.local_partitions for piece in s.extract(p)]
    assert max(piece.nbytes for piece in pieces) <= 2 << 20
    assert pa.concat_tables([piece.to_arrow() for piece in pieces]).equals(data)


@pytest.mark.slow
def test_a_million_rows_into_100_000_partitions(pair):
    def job(ctx):
        with sm.Shuffler(100_000) as s:
            tracemalloc.start()
            for chunk in np.split(np.arange(500_000) + 500_000 * ctx.rank, 50):
                s.insert({"k": chunk}, "k")
            s.finish()
            bookkeeping = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            some = s.local_partitions[:3000] + s.local_partitions[-1::-997][:40]
            keys = {p: [t.to_arrow()["k"].to_numpy() for t in s.extract(p)] for p in some}
        return {p: np.concatenate(found).tolist() for p, found in keys.items()}, bookkeeping

    results = pair.run(job)
    places = oracle.partitions_of_integers(np.arange(1_000_000), 100_000)
    order = np.argsort(places, kind="stable")
    bounds = np.searchsorted(places[order], np.arange(100_001))
    for found, bookkeeping in results:
        assert bookkeeping < 64 << 20  # a word for each chunk and partition would be 80 MB
        assert all(keys == order[bounds[p] : bounds[p + 1]].tolist() for p, keys in found.items())


def test_the_most_partitions(ctx):
    keys = np.arange(300)
    places = oracle.partitions_of_integers(keys, 1_000_000)
    with sm.Shuffler(1_000_000) as s:
        s.insert({"k": keys}, "k")
        s.finish()
        for p in np.unique(places)[::10].tolist():
            (piece,) = s.extract(p)
            assert piece.to_arrow()["k"].to_pylist() == keys[places == p].tolist()


def test_misuse_is_named(pair):
    def job(ctx):
        for bad, error in ((0, ValueError), (1_000_001, ValueError), (2.0, TypeError)):
            with pytest.raises(error, match="partitions must be"):
                sm.Shuffler(bad)
        with pytest.raises(ValueError, match="'round_robin' or 'contiguous'"):
            sm.Shuffler(2, "random")
        with pytest.raises(ValueError, match=r"Shuffler\(2, .*Shuffler\(3, |\(3, .*\(2, "):
            sm.Shuffler(2 + ctx.rank)
        with sm.Shuffler(2) as s:
            with pytest.raises(IndexError, match="no partition 2"):
                s.insert_parts({0: b"not inserted", 2: b""})
            with pytest.raises(TypeError, match="a table, an array or bytes-like"):
                s.insert_parts({0: "text"})
            with pytest.raises(TypeError, match="name or a list of them, not None"):
                s.insert({"k": [1]}, None)
            with pytest.raises(ValueError, match=r"finish\(\) before"):
                s.extract(ctx.rank)
            s.finish()
            with pytest.raises(ValueError, match="finished"):
                s.insert({"k": [1]}, "k")
            with pytest.raises(KeyError, match=f"belongs to rank {1 - ctx.rank}"):
                s.extract(1 - ctx.rank)
            found = list(s.extract(ctx.rank))
            with pytest.raises(ValueError, match="extracted already"):
                s.extract(ctx.rank)
        with pytest.raises(ValueError, match="closed"):
            s.extract(ctx.rank)
        return found

    assert pair.run(job) == [[], []]


@pytest.mark.gpu
def test_work_is_ordered_on_the_callers_stream():
    def job(ctx):
        import cupy

        total = 0
        with cupy.cuda.Stream(non_blocking=True), sm.Shuffler(8) as s:
            for _ in range(40):
                keys = cupy.arange(500_000)
                for _ in range(20):
                    keys = keys + 1
                s.insert({"k": keys}, "k")
            s.finish()
            for p in s.local_partitions:
                for piece in s.extract(p):
                    total = total + piece["k"].values.sum()
            return int(total)

    results = sm.run(job, ranks=2, device="cuda", device_memory="64MiB", host_memory="64MiB")
    assert sum(results) == 80 * sum(range(20, 500_020))


@pytest.mark.gpu
def test_tensors_are_ordered_on_torchs_stream():
    torch = pytest.importorskip("torch")
    with sm.init(device="cuda"), torch.cuda.stream(torch.cuda.Stream()), sm.Shuffler(1) as s:
        keys = torch.zeros(20_000_000, dtype=torch.int64, device="cuda")
        for step in range(6):
            keys += 1
            s.insert({"k": keys}, "k") if step % 2 else s.insert_parts({0: keys})
        keys.zero_()
        s.finish()
        pieces = (p["k"].values if isinstance(p, sm.Table) else p for p in s.extract(0))
        assert [(int(p.min()), int(p.max())) for p in pieces] == [(i, i) for i in range(1, 7)]


@pytest.mark.slow
@pytest.mark.parametrize("partitions", [2, 1_000_000])
def test_extracting_again_after_running_out_of_memory_loses_no_row(tight, partitions):
    def patiently(action):
        with tight.memory.reserve(1.0), contextlib.suppress(sm.OutOfMemory):
            return action()
        return action()

    keys = np.arange(600_000)
    places = oracle.partitions_of_integers(keys, partitions)
    with sm.Shuffler(partitions) as s:
        s.insert({"k": keys}, "k")
        s.finish()
        for partition in range(min(partitions, 70)):
            pieces, found = patiently(partial(s.extract, partition)), 0
            while (piece := patiently(partial(next, pieces, None))) is not None:
                found += len(piece)
            assert found == np.count_nonzero(places == partition)


def test_a_receiver_with_no_room_takes_rows_on_a_lower_tier(pair):
    def job(ctx):
        with sm.Shuffler(2) as s:
            with contextlib.ExitStack() as full:
                if ctx.rank == 1:
                    full.enter_context(ctx.memory.reserve("60MiB", "host"))
                    if ctx.device == "cuda":
                        full.enter_context(ctx.memory.reserve(1.0))
                sm.barrier()
                if ctx.rank == 0:
                    s.insert(samples.numbers(0, 700_000), "k")
                s.finish()
            return oracle.drain(s)

    whole = samples.numbers(0, 700_000)
    places = oracle.partitions_of_integers(whole["k"], 2)
    assert oracle.merged(pair.run(job)) == {p: whole.filter(places == p) for p in range(2)}


def test_the_index_of_a_wide_table_is_within_the_budget(tight):
    data = pa.table({f"c{i}": np.arange(3000).astype(str) for i in range(60)})
    with sm.Shuffler(256) as s:
        s.insert(data, "c0")
        tracemalloc.start()
        for _ in range(20):
            s.insert(data, "c0")
        outside = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        s.finish()
        assert sum(len(piece) for p in range(256) for piece in s.extract(p)) == 21 * 3000
    assert outside < 20 * data.nbytes / 40


def test_waiting_in_extract_for_a_rank_in_a_barrier_is_an_error(pair):
    def job(ctx):
        with sm.Shuffler(2) as s:
            if ctx.rank:
                sm.barrier()
            s.finish()
            s.extract(ctx.rank)

    with pytest.raises(ValueError, match=r"called Shuffler.finish\(\) where rank 1 called barrier"):
        pair.run(job)


def test_a_rank_that_wakes_late_raises_its_own_error_and_not_the_echo(pair):
    def job(ctx):
        def fail_and_oversleep(wait):
            ctx.communicator.fail(KeyError("mine"))
            with ctx.communicator.changed:
                ctx.communicator.changed.wait_for(wait.done)

        with sm.Shuffler(2) as s:
            if ctx.rank:
                sm.recv(0)
            with mock.patch.object(ctx.communicator, "wait", fail_and_oversleep):
                s.finish()

    with pytest.raises(KeyError, match="rank 0 raised KeyError: 'mine'"):
        pair.run(job)
