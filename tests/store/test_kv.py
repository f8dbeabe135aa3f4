import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from tests.store.arrays import BFLOAT16, LOCATIONS, host, noise, on, same_bits

EDGES = [0, -1, 1, -(1 << 63), (1 << 63) - 1]


def rows_of(keys, version=0):
    return np.stack([keys, ~keys, np.full(len(keys), version)], 1)


def tour(ctx, kv, count):
    keys = np.concatenate([EDGES, noise((count,), np.int64)])
    for batch in np.array_split(keys[ctx.rank :: ctx.size], 5):
        kv.put(on(ctx, batch), on(ctx, rows_of(batch)))
    assert kv.count() == len(keys)
    asked = np.random.default_rng(ctx.rank).permutation(
        np.concatenate([keys, keys[:99], keys[9:] + 1])
    )
    rows, found = kv.get(on(ctx, asked))
    same_bits(found, np.isin(asked, keys))
    same_bits(rows, rows_of(asked) * host(found)[:, None])

    kv.delete(np.tile(keys[::2], 2) if ctx.rank == 0 else [])
    kv.delete(keys[::2])
    assert kv.count() == len(keys[1::2])
    same_bits(kv.get(keys)[1], np.arange(len(keys)) % 2 == 1)
    kv.put(np.tile(keys[:300], 2), np.concatenate([rows_of(keys[:300], v) for v in (1, 2)]))
    own_keys, own_rows = kv.items()
    assert len(own_keys) == kv.local_count == sum(len(part) for part, _ in kv.iter_items())
    same_bits(own_rows, rows_of(own_keys, 2 * np.isin(own_keys, keys[:300])))
    everyones = np.concatenate(sm.all_gather(own_keys))
    same_bits(np.sort(everyones), np.union1d(keys[1::2], keys[:300]))
    assert len(own_keys) > len(everyones) / ctx.size * 0.8


@pytest.mark.parametrize("location", [*LOCATIONS, "auto"])
def test_keys_are_put_found_and_deleted(session, location):
    def job(ctx):
        with sm.KVStore(3, "int64", location) as kv:
            tour(ctx, kv, 30_000)

    session.run(job)


@pytest.mark.kernels
def test_a_store_on_one_rank(ctx):
    with sm.KVStore(3, "int64") as kv:
        tour(ctx, kv, 5000)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 1 << 30)), max_size=15),
    st.sampled_from(LOCATIONS),
)
def test_any_calls_agree_with_a_dict(ctx, calls, location):
    known, every = {}, np.arange(-1000, 1000) << 40
    with sm.KVStore(3, "int64", location) as kv:
        for puts, seed in calls:
            rng = np.random.default_rng(seed)
            keys = rng.choice(every, rng.integers(900))
            if puts:
                kv.put(keys, rows := rng.integers(1, 99, (len(keys), 3)))
                known.update(zip(keys.tolist(), rows.tolist(), strict=True))
            else:
                kv.delete(keys)
                known = {key: row for key, row in known.items() if key not in keys}
        rows, found = kv.get(every)
        assert rows.tolist() == [known.get(key, [0] * 3) for key in every.tolist()]
        assert every[found].tolist() == sorted(known) == sorted(kv.items()[0].tolist())


def test_a_key_is_its_64_bits(ctx):
    with sm.KVStore(2, BFLOAT16, capacity=10) as kv:
        rows = noise((3, 2), BFLOAT16)
        kv.put([5, 1 << 63, (1 << 64) - 1], rows)
        same_bits(kv.get(np.array([-1, 5], np.int8))[0], rows[[2, 0]])
        assert sorted(kv.items()[0].tolist()) == [5, 1 << 63, (1 << 64) - 1]
        assert kv.get(np.zeros((2, 3), int))[0].shape == (2, 3, 2)


def test_keys_that_come_and_go_take_no_more_room(tight):
    with sm.KVStore(64, "float32", "cuda") as kv:
        for step in range(60):
            keys = np.arange(5000) + step * 5000
            kv.put(keys, np.ones((5000, 64), np.float32))
            kv.delete(keys)
        assert kv.count() == 0


def test_auto_moves_a_store_down_as_it_grows(tight):
    keys, seen = noise((200_000,), np.int64), []
    with sm.KVStore(16, "int64") as kv:
        for batch in np.array_split(keys, 20):
            kv.put(batch, batch[:, None] + np.arange(16))
            seen.append(kv.location)
        same_bits(kv.get(keys)[0], keys[:, None] + np.arange(16))
    assert (seen[0], seen[-1]) == (tight.device, "disk")


@pytest.mark.slow
def test_a_store_that_cannot_grow_says_so_on_all_ranks_and_keeps_its_rows(session):
    def job(ctx):
        with sm.KVStore(1 << 13, "int64", "cuda") as kv:
            with pytest.raises(sm.OutOfMemory):
                for first in range(0, 4000, 20):
                    keys = np.arange(first + ctx.rank, first + 20, ctx.size)
                    kv.put(keys, np.repeat(keys[:, None], 1 << 13, 1))
            assert kv.count() >= first > 500
            assert kv.get([0, first - 1])[0][:, 0].tolist() == [0, first - 1]

    session.run(job)


def test_bad_input_raises_on_all_ranks_and_changes_no_row(pair):
    def job(ctx):
        with pytest.raises(ValueError, match="all ranks must give the same"):
            sm.KVStore(2 + ctx.rank, "int8")
        with pytest.raises(ValueError, match="width must be at least 1"):
            sm.KVStore(ctx.rank, "int8")
        with sm.KVStore(2, "int8") as kv:
            faults = [
                (TypeError, "keys must be integers", [1.5], [[1, 1]]),
                (TypeError, "do not fit", [1], [[1, 300]]),
                (ValueError, r"must be \(1, 2\)", [1], [[1, 1, 1]]),
            ]
            for kind, message, *bad in faults:
                with pytest.raises(kind, match=message):
                    kv.put(*(bad if ctx.rank else ([2], [[1, 1]])))
            assert kv.count() == 0
        for call in (kv.count, kv.items, lambda: kv.get([1]), lambda: kv.delete([1])):
            with pytest.raises(ValueError, match="KVStore is closed"):
                call()

    pair.run(job)
