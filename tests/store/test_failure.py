import os
import signal

import numpy as np
import pytest

import spanmem as sm


@pytest.mark.slow
def test_a_rank_that_dies_with_a_shards_lock_is_named_in_every_kind_of_call(device):
    def job(ctx):
        mapped, traded = (
            sm.DistTensor((9, 2), "int8", layout) for layout in ("chunked", "distributed")
        )
        kv, rows = sm.KVStore(2, "int8"), np.ones((9, 2), np.int8)
        if ctx.rank == 1:
            with mapped.backend._shard_locks.holding(0):
                sm.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sm.RankFailed):
            sm.barrier()
            while True:
                mapped.scatter(np.arange(9), rows)
        for call in (mapped.gather, traded.gather, kv.get):
            with pytest.raises(sm.RankFailed, match="rank 1"):
                call([1])
        for store in (mapped, traded, kv):
            store.close()

    with pytest.raises(sm.RankFailed, match="rank 1 was killed"):
        sm.run(job, ranks=2, device=device, device_memory="32MiB", host_memory="32MiB")


def test_a_rank_that_skips_a_call_is_named_and_the_tensor_outlasts_the_job(trio):
    def skip(ctx):
        x = ctx.state["x"] = sm.DistTensor((9, 2), "int8", "distributed")
        x.scatter([8], [[1, 2]])
        if ctx.rank != 2:
            x.gather([8])

    with pytest.raises(sm.RankFailed, match=r"rank 2 ended its job without calling gather"):
        trio.run(skip)
    assert trio.run(lambda ctx: ctx.state.pop("x").gather([8]).tolist()) == [[[1, 2]]] * 3


def test_a_split_context_has_stores_of_its_own(trio):
    def job(ctx):
        part = ctx.split(ctx.rank > 0)
        with (
            sm.DistTensor(4, "int8", "continuous", ctx=part) as x,
            sm.KVStore(1, "int8", ctx=part) as kv,
        ):
            x.scatter_add([3], [1])
            kv.put([ctx.rank], [[1]])
            sm.barrier(part)
            return x.gather(3).item(), kv.count()

    assert trio.run(job) == [(1, 1), (2, 2), (2, 2)]
