import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.store.kernels.dtypes import TYPE_CODES
from tests.store.arrays import (
    BFLOAT16,
    LAYOUTS,
    LOCATIONS,
    fill,
    gathered,
    host,
    noise,
    on,
    same_bits,
    table,
)


def tour(ctx, x):
    """``x`` has 1,000 rows of 6 float32."""
    rng, values = np.random.default_rng(ctx.rank), table(1000, 6)
    same_bits(x.gather([0, 999]), np.zeros((2, 6), np.float32))
    sm.barrier()
    fill(ctx, x, values)
    ids = rng.integers(-20, 1000, 700 * ctx.rank or 300)
    same_bits(x.gather(on(ctx, ids)), gathered(values, ids))
    same_bits(x.gather(ids.astype(np.int32), dtype="float64"), gathered(values, ids).astype("f8"))
    same_bits(x.gather(on(ctx, ids + 50), check=False), gathered(values, ids + 50))
    same_bits(x.gather(ids[: 5 * ctx.rank]), gathered(values, ids[: 5 * ctx.rank]))
    sm.barrier()  # a writable view drops the rows that other ranks have cached
    same_bits(x.local(), values[x.local_range])
    sm.barrier()

    x.scatter_add(on(ctx, ids), on(ctx, np.ones((len(ids), 6), np.float32)))
    for theirs in sm.all_gather(ids):
        np.add.at(values, theirs[theirs >= 0], 1)
    same_bits(x.gather(np.arange(1000)), values)
    sm.barrier()

    part, ids = x[100:900, 1:4], rng.integers(-5, 800, 200)
    assert part.shape == (800, 3)
    same_bits(part.gather(on(ctx, ids)), gathered(values[100:900, 1:4], ids))
    same_bits(part.local(), values[100:900, 1:4][part.local_range])
    sm.barrier()
    own = np.arange(ctx.rank, 800, 7)
    part.scatter(own, -values[100:900, 1:4][own])
    part[10:, 2:].scatter_add([5], [[0.5]])
    sm.barrier()
    for rank in range(ctx.size):
        values[100:900, 1:4][rank::7] *= -1
    found = host(x.gather(np.arange(1000)))
    assert abs(found[115, 3] - values[115, 3]) <= ctx.size
    found[115, 3] = values[115, 3]
    same_bits(found, values)
    sm.barrier()


@pytest.mark.parametrize("layout", [*LAYOUTS, "auto"])
def test_every_layout_and_location_agrees_with_numpy(session, layout):
    def job(ctx):
        uneven = [[1000], [0, 1000], [3, 997, 0]][ctx.size - 1]
        for location, partition in zip([*LOCATIONS, "auto"], [None, uneven] * 2, strict=True):
            for shares in (partition, uneven if partition is None else None):
                with sm.DistTensor((1000, 6), "float32", layout, location, partition=shares) as x:
                    tour(ctx, x)

    session.run(job)


@pytest.mark.parametrize("scope", ["device", "host", "all"])
def test_a_cache_changes_no_result(session, scope):
    def job(ctx):
        places = [("continuous", "cpu"), ("chunked", "disk"), ("distributed", "cuda")]
        for (layout, location), write_back in itertools.product(places, [False, True]):
            cache = sm.Cache(0.2, scope=scope, write_back=write_back)
            with sm.DistTensor((1000, 6), "float32", layout, location, cache) as x:
                tour(ctx, x)
                assert 0 < x.cache_hit_rate < 1

    session.run(job)


@pytest.mark.kernels
def test_a_tensor_on_one_rank(ctx):
    for location, cache in [("cuda", None), ("cpu", sm.Cache(0.3, write_back=True))]:
        with sm.DistTensor((1000, 6), np.float32, location=location, cache=cache) as x:
            tour(ctx, x)


@pytest.mark.kernels
def test_rows_of_every_type_return_bit_for_bit(ctx):
    ids = np.random.default_rng(0).integers(-1, 50, (4, 40))
    for dtype, shape in itertools.product(TYPE_CODES, [(), (3,), (2, 8), (0,), (1031,)]):
        values = noise((50, *shape), dtype)
        with sm.DistTensor(values.shape, dtype.name) as x:
            x.scatter(np.arange(50), values)
            same_bits(x.gather(ids), gathered(values, ids))
            same_bits(x[on(ctx, ids)], gathered(values, ids))


def test_bool_and_bfloat16_rows_cross_ranks_bit_for_bit(trio):
    def job(ctx):
        for dtype, layout in itertools.product([bool, BFLOAT16], LAYOUTS):
            values = noise((50, 3), dtype)
            with fill(ctx, sm.DistTensor((50, 3), dtype, layout), values) as x:
                same_bits(x.gather(np.arange(50)), values)

    trio.run(job)


@pytest.mark.kernels
def test_casts_are_numpys(ctx):
    rng, real = np.random.default_rng(0), [dtype for dtype in TYPE_CODES if dtype.kind != "c"]
    ids = on(ctx, np.arange(-1, 30))
    pairs = [*itertools.product(real, real), ("c8", "c16"), ("c16", "c8")]
    for (was, to), width in zip(pairs * 2, [3] * len(pairs) + [8] * len(pairs), strict=True):
        values = (rng.random((30, width)) * 100 * rng.integers(0, 2, (30, width))).astype(was)
        with fill(ctx, sm.DistTensor(values.shape, was), values) as x:
            same_bits(x.gather(ids, dtype=to), gathered(values, host(ids)).astype(to))


@pytest.mark.kernels
def test_sums_of_every_type_with_a_frequent_id(ctx):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(3000) < 0.5, 7, rng.integers(-1, 60, 3000))
    for dtype, width in itertools.product(TYPE_CODES, [1, 4, 133]):
        given = rng.integers(0, 3, (3000, width)) * (1 + 2j if dtype.kind == "c" else 1)
        sums = np.zeros((61, width), given.dtype)
        np.add.at(sums, ids, given)
        with sm.DistTensor((60, width), dtype) as x:
            x.scatter_add(ids, given.astype(dtype))
            same_bits(x.gather(np.arange(60)), sums[:60].astype(dtype))


def test_halves_are_rounded_as_numpy_rounds_them(ctx):
    for dtype in (np.dtype(np.float16), BFLOAT16):
        first = np.arange(1 << 16).astype(np.uint16).view(dtype).reshape(-1, 16)
        second, ids = noise(first.shape, dtype), np.arange(len(first))
        with fill(ctx, sm.DistTensor(first.shape, dtype), first) as x, np.errstate(all="ignore"):
            x.scatter_add(ids, second)
            sums = (first.astype("f4") + second.astype("f4")).astype(dtype)
            np.testing.assert_array_equal(x.gather(ids).astype("f4"), sums.astype("f4"))


def test_ids_of_every_integer_type(ctx):
    with fill(ctx, sm.DistTensor((100, 2), "float32"), values := table(100, 2)) as x:
        for dtype in (dtype for dtype in TYPE_CODES if dtype.kind in "iu"):
            ids = np.array([99, 0, 5, 7], dtype)
            same_bits(x.gather(on(ctx, ids)[::2]), values[ids[::2]])
            same_bits(x.gather(on(ctx, ids)), values[ids])
            for beyond in (ids + 1, np.full(2, np.iinfo(dtype).max, dtype)):
                with pytest.raises(IndexError, match=f"id {beyond[0]:,} is past the end"):
                    x.gather(on(ctx, beyond))
                assert not host(x.gather(on(ctx, beyond), check=False))[0].any()
        same_bits(x[3], values[3])
        same_bits(x.gather([]), values[:0])


@pytest.mark.parametrize("layout", ["continuous", "distributed", "auto"])
def test_of_equal_ids_one_whole_row_wins(trio, layout):
    def job(ctx):
        ids = np.random.default_rng(ctx.rank).integers(0, 8, 4000)
        marks = np.arange(4000) * 3 + ctx.rank
        with sm.DistTensor((8, 300), "int64", layout) as x:
            x.scatter(ids, np.repeat(marks[:, None], 300, 1))
            sm.barrier()
            rows = x.gather(np.arange(8))
        lasts = sm.all_gather([marks[ids == i][-1] for i in range(8)])
        assert (rows == rows[:, :1]).all()
        assert all(rows[i, 0] in [last[i] for last in lasts] for i in range(8))

    trio.run(job)


@pytest.mark.parametrize("location", LOCATIONS)
def test_views_share_memory_with_the_tensor(session, location):
    def job(ctx):
        values = table(300_000, 3)
        for layout in ("continuous", "chunked", "auto"):
            x = sm.DistTensor(values.shape, "float32", layout, location)
            view, own = x.local(), values[x.local_range]
            view[:] = own if isinstance(view, np.ndarray) else on(ctx, own)
            sm.barrier()
            same_bits(x.gather(np.arange(0, 300_000, 7), check=False), values[::7])
            same_bits(np.concatenate([host(chunk) for chunk in x.chunks()]), values)
            if layout == "continuous":
                same_bits(x[5:-5, 1:].whole(), values[5:-5, 1:])
            sm.barrier()
            x.scatter(np.array(x.local_range[:1]), -own[:1])
            x.close()
            same_bits(view[:1], -own[:1])

    session.run(job)


def test_one_rank_reads_and_writes_a_named_mapping_alone(pair):
    def job(ctx):
        for cache in (None, 0.5):
            with sm.DistTensor((10, 2), "int32", "chunked", "cpu", cache) as x:
                for value in (1, 2):
                    if ctx.rank == 0:
                        x.scatter([9, 0], np.full((2, 2), value, np.int32))
                    sm.barrier()
                    if ctx.rank == 1:
                        assert (x.gather([0, 9, 9]) == value).all()
                    sm.barrier()

    pair.run(job)


def test_bad_input_on_one_rank_raises_on_all_and_changes_no_row(trio):
    good = np.array([1, 2]), np.ones((2, 4), np.float32)
    faults = [
        (IndexError, "id 30 is past the end of a tensor of 30", np.array([1, 30]), good[1]),
        (TypeError, "float64, but the store holds float32", good[0], np.ones((2, 4))),
        (ValueError, r"must be \(2, 4\), not \(2, 3\)", good[0], good[1][:, :3]),
        (TypeError, "ids must be integers", np.array([1.0, 2.0]), good[1]),
        (TypeError, "ids must be integers", np.array([True, False]), good[1]),
        (TypeError, "list of 64-bit integers", None, good[1]),
        (TypeError, "do not fit", good[0], [["a"] * 4] * 2),
    ]

    def job(ctx):
        for layout in ("auto", "hierarchy"):
            with fill(ctx, sm.DistTensor((30, 4), "float32", layout), table(30, 4)) as x:
                for (kind, message, *bad), call in itertools.product(
                    faults, (x.scatter, x.scatter_add)
                ):
                    with pytest.raises(kind, match=message):
                        call(*(bad if ctx.rank == 1 else good))
                with pytest.raises(IndexError, match="id 31"):
                    x.gather(on(ctx, np.array([29 + ctx.rank // 2 * 2])))
                with pytest.raises(TypeError, match="cannot cast"):
                    x.gather([1], dtype="complex64")
                with pytest.raises(ValueError, match="same collective calls"):
                    x.gather([1]) if ctx.rank else x.scatter(*good)
                with pytest.raises(ValueError, match="same collective calls"):
                    x[:, : 1 + ctx.rank].gather([1])
                same_bits(x.gather(np.arange(30)), table(30, 4))
                if ctx.rank == 2:
                    x.close()
                with pytest.raises(ValueError, match="DistTensor is closed"):
                    x.gather([1])

    trio.run(job)


def test_ranks_that_ask_for_different_tensors_all_raise(pair):
    def job(ctx):
        choices = {
            "shape": (10 + ctx.rank, 2),
            "dtype": ["int8", "uint8"][ctx.rank],
            "layout": LAYOUTS[ctx.rank],
            "location": LOCATIONS[1 + ctx.rank],
            "cache": 0.1 + ctx.rank / 2,
            "partition": [ctx.rank, 10 - ctx.rank],
        }
        for name, value in choices.items():
            with pytest.raises(ValueError, match="all ranks must give the same"):
                sm.DistTensor(**{"shape": (10, 2), "dtype": "int8", name: value})
        with sm.DistTensor((10, 2), "int8", "distributed") as x:
            for view in (x.whole, x.chunks):
                with pytest.raises(ValueError, match="this one is distributed"):
                    view()

    pair.run(job)


@pytest.mark.parametrize(
    ("kind", "message", "arguments"),
    [
        (TypeError, "a shape is", {"shape": ()}),
        (ValueError, "a size in the shape", {"shape": (-1, 2)}),
        (TypeError, "cannot hold 'U3'", {"dtype": "U3"}),
        (TypeError, "cannot hold None", {"dtype": None}),
        (ValueError, "more than can be addressed", {"shape": (1 << 56, 1024)}),
        (ValueError, "not a layout", {"layout": "flat"}),
        (ValueError, "not a location", {"location": "gpu"}),
        (ValueError, "add up to 10", {"partition": [9]}),
        (ValueError, "not a size", {"cache": "lots"}),
        (sm.OutOfMemory, "budget of 1 GiB", {"shape": 1 << 31, "location": "cuda"}),
    ],
)
def test_bad_arguments(ctx, kind, message, arguments):
    with pytest.raises(kind, match=message):
        sm.DistTensor(**{"shape": (10, 2), "dtype": "int8"} | arguments)


def test_nothing_works_after_close(ctx):
    x = sm.DistTensor((10, 2), "int8")
    part, ids = x[2:], on(ctx, np.arange(2))
    with pytest.raises(TypeError, match=r"ctx\.state"):
        pickle.dumps(x)
    with pytest.raises(IndexError, match="no step"):
        x[::2]
    x[:5].close()
    x.gather(ids)
    x.close()
    x.close()
    calls = [
        lambda t: t.gather(ids),
        lambda t: t.scatter([], []),
        sm.DistTensor.local,
        lambda t: t[1:],
    ]
    for call, tensor in itertools.product(calls, (x, part)):
        with pytest.raises(ValueError, match="is closed"):
            call(tensor)


def test_an_empty_tensor(session):
    def job(ctx):
        for layout, shape in itertools.product(LAYOUTS[:3], [(0, 3), (1, 3), (5, 0)]):
            with sm.DistTensor(shape, "int16", layout, cache=0.5, location="cpu") as x:
                x.scatter([-1], np.ones((1, shape[1]), np.int16))
                same_bits(x.gather([-1]), np.zeros((1, shape[1]), np.int16))
                assert x.local().shape == (len(x.local_range), shape[1])

    session.run(job)


_calls = st.lists(
    st.tuples(st.sampled_from(["gather", "scatter", "add", "flush"]), st.integers(0, 1 << 30)),
    max_size=25,
)


@settings(max_examples=25)
@given(_calls, st.booleans(), st.sampled_from(LOCATIONS), st.sampled_from([0.01, 0.3, 1.0]))
def test_any_calls_through_a_cache_agree_with_numpy(ctx, calls, write_back, location, size):
    values, cache = np.zeros((200, 3), np.int32), sm.Cache(size, write_back=write_back)
    with sm.DistTensor(values.shape, "int32", location=location, cache=cache) as x:
        for call, seed in calls:
            rng = np.random.default_rng(seed)
            ids = (rng.zipf(1.2, rng.integers(300)) + seed % 3 * 50) % 200
            rows = rng.integers(-99, 99, (len(ids), 3), np.int32)
            if call == "gather":
                same_bits(x.gather(ids), values[ids])
            elif call == "scatter":
                x[ids] = values[ids] = rows
            elif call == "add":
                x.scatter_add(ids, rows)
                np.add.at(values, ids, rows)
            else:
                x.flush()
        same_bits(x.local(), values)


def test_a_cache_keeps_frequent_rows_through_a_scan_and_follows_a_change(ctx):
    def rate(ids):
        before = ctx.stats()
        x.gather(ids)
        after = ctx.stats()
        assert (
            after.cache_hits + after.cache_misses
            == before.cache_hits + before.cache_misses + len(ids)
        )
        return (after.cache_hits - before.cache_hits) / len(ids)

    with sm.DistTensor((10_000, 4), "float32", location="disk", cache=0.1) as x:
        hot, later = np.arange(0, 10_000, 20), np.arange(1, 10_000, 20)
        assert rate(np.tile(hot, 10)) == 0
        rate(np.arange(10_000))
        assert rate(hot) > 0.95
        for _ in range(20):
            rate(np.tile(later, 10))
        assert rate(later) > 0.95
    assert ctx.stats().cache_hit_rate == x.cache_hit_rate > 0.5


def test_rows_can_be_reordered_from_a_view_of_themselves(session):
    def job(ctx):
        values, ids = table(30_000, 4), np.arange(30_000)[::-1].copy()
        for location in ("cuda", "cpu"):
            with fill(ctx, sm.DistTensor(values.shape, "float32", location=location), values) as x:
                x.scatter(ids[x.local_range], x.local())
                same_bits(x.gather(ids), values)

    session.run(job)


def test_lists_of_the_largest_integers(ctx):
    with sm.DistTensor((1, 2), "uint64") as x:
        x[[0]] = [[(1 << 63) + 1, 1]]
        assert x[0].tolist() == [(1 << 63) + 1, 1]
