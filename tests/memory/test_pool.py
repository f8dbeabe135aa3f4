import gc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.device import arrays

MiB = 1 << 20
steps = st.tuples(
    st.sampled_from(["take", "take", "free", "split", "charge"]), st.integers(1, 5 * MiB)
)


def contents(runtime, block):
    return arrays.view(block.address, block.nbytes, None, runtime.gpu)


@settings(max_examples=40)
@given(st.lists(steps, min_size=10, max_size=60))
def test_blocks_never_overlap_or_change_and_the_budget_holds(tight, steps):
    runtime = tight.runtime
    pool, live, charges = runtime.memory.pools[runtime.memory.compute_tier], [], []
    for mark, (step, size) in enumerate(steps):
        if step == "take" and (block := pool.try_allocate(size)):
            contents(runtime, block)[:] = mark
            live.append((block, mark))
        elif step == "free" and live:
            live.pop(size % len(live))
        elif step == "split" and live:
            block, mark = live.pop()
            cuts = sorted([0, size % block.nbytes & -256, block.nbytes & -256])
            live += [(part, mark) for part in pool.split(block, cuts) if part]
        elif step == "charge" and (block := pool.try_charge(size)):
            charges.append(block)
        block = None
        charged = sum(charge.nbytes for charge in charges)
        spans = sorted((b.address, b.address + b.nbytes) for b, _ in live)
        assert all(first[1] <= second[0] for first, second in pairwise(spans))
        assert sum(b.nbytes for b, _ in live) + charged <= pool.used_bytes <= pool.budget
    assert all(bool((contents(runtime, b) == mark).all()) for b, mark in live)
    live.clear()
    charges.clear()
    pool.trim()
    assert pool.used_bytes == 0


def test_scattered_free_memory_serves_one_large_request(tight):
    runtime = tight.runtime
    pool = runtime.memory.pools[runtime.memory.compute_tier]
    blocks = [pool.try_allocate(2 * MiB) for _ in range(8)]
    assert pool.try_allocate(1) is None
    for mark in range(8):
        contents(runtime, blocks[mark])[:] = mark
    del blocks[::2]
    contents(runtime, pool.try_allocate(8 * MiB))[:] = 255
    assert [int(np.max(contents(runtime, block))) for block in blocks] == [1, 3, 5, 7]
    assert pool.peak == 16 * MiB


def collect_in_a_cycle(make):
    cycle = [make()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def test_a_block_that_dies_in_a_cycle_keeps_its_fences_and_owner(tight):
    pool, ended = tight.runtime.memory.pools[tight.runtime.memory.compute_tier], []

    class Thing:
        done = False

        def __del__(self):
            ended.append(Thing.done)

    def make():
        block = pool.borrowed_block(0, 0, Thing(), 0)
        block.record.fences[0] = Thing()
        return block

    collect_in_a_cycle(make)
    pool.collect()
    Thing.done = True
    pool.collect()
    assert ended == [True, True]


@pytest.mark.gpu
def test_arrays_that_die_in_a_cycle_with_their_stream_give_their_memory_back():
    import cupy

    def make():
        with cupy.cuda.Stream(non_blocking=True):
            table = sm.Table.from_arrow({"k": np.arange(MiB)})
            return table["k"].values, table

    with sm.init(device="cuda", device_memory="64MiB") as ctx:
        for _ in range(20):
            collect_in_a_cycle(make)
        ctx.memory.reserve("60MiB").close()
        assert ctx.runtime.memory.pools[ctx.runtime.memory.compute_tier].busy_bytes() == 0
