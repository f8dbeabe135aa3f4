"""Stores under the one memory manager."""

import gc
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.runtime import regions
from tests import watch, workers
from tests.store.arrays import LAYOUTS, LOCATIONS, fill, noise, on, same_bits, table
from tests.workers import MiB, needs


def room(ctx):
    return regions.unstored_bytes(ctx.runtime, ctx.runtime.memory.compute_tier)


def test_making_a_store_spills_a_shuffle(pair):
    def job(ctx):
        rows = pa.table({"k": np.arange(MiB // 8)})
        with sm.Shuffler(4) as shuffler:
            for _ in range(32):
                shuffler.insert(sm.Table.from_arrow(rows), "k")
            shuffler.finish()
            before = ctx.stats()
            with sm.DistTensor((80, MiB), "int8", location="cuda") as x:
                after = ctx.stats()
                tier = "host" if ctx.device == "cuda" else "disk"
                spilled = [getattr(stats, f"spilled_to_{tier}_bytes") for stats in (before, after)]
                assert spilled[1] - spilled[0] >= 8 * MiB
                assert max(after.peak_device_bytes, after.peak_host_bytes) <= 64 * MiB
                assert x.gather([79]).sum() == 0
                return sum(len(t) for p in shuffler.local_partitions for t in shuffler.extract(p))

    assert sum(pair.run(job)) == 2 * 32 * MiB // 8


@pytest.mark.parametrize("location", ["cuda", "cpu"])
def test_plans_work_in_what_stores_leave(tight, tmp_path, location):
    rows = pa.table({"k": np.arange(20_000), "v": list(np.ones((20_000, 64)))})
    pq.write_table(rows, tmp_path / "in.parquet", row_group_size=1000)
    before = tight.runtime.batch_bytes
    with sm.DistTensor((12, MiB), "int8", location=location):
        ds = sm.read_parquet(tmp_path / "in.parquet")
        ds.join(ds.select("k"), on="k").write_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").sort_by("k").equals(rows)
    assert tight.runtime.batch_bytes == before


@pytest.mark.slow
def test_making_a_store_spills_a_dask_workers_results(device):
    def job(ctx):
        ctx.state["x"] = fill(
            ctx, sm.DistTensor((10 * MiB, 1), "int32", location="cuda"), table(9, 1, "i4")
        )
        return ctx.state["x"].gather([8]).item(), ctx.state["x"].location

    pytest.importorskip("distributed")
    with workers.client_of(device, **workers.budget(device, 64 * MiB)) as client:
        results = workers.fill(client, device, 8)
        with sm.Session(client=client) as session:
            assert session.run(job) == [(9, device)]
            spilled = "device-to-host" if device == "cuda" else "disk-write"
            assert workers.moved(client, spilled) >= 8 * MiB
            assert workers.are_whole(client, results)


def test_auto_takes_the_highest_location_with_room(tight):
    tensors = [sm.DistTensor((7, MiB), "int8") for _ in range(4)]
    wanted = ["cuda", "cpu", "disk", "disk"] if tight.device == "cuda" else ["cpu", *["disk"] * 3]
    assert [x.location for x in tensors] == wanted
    tensors[0].close()
    assert sm.DistTensor((7, MiB), "int8").location == tight.device


def test_a_rank_with_no_room_fails_all_and_leaves_nothing(pair):
    def job(ctx):
        before = room(ctx)
        for layout in LAYOUTS[1:3]:
            with pytest.raises(sm.OutOfMemory, match="budget of 64 MiB"):
                sm.DistTensor((80, MiB), "int8", layout, "cuda", partition=[10, 70])
            assert room(ctx) == before
        with ctx.memory.reserve(1 + ctx.rank * 50 * MiB), sm.DistTensor((40, MiB), "int8") as x:
            assert x.location != ctx.device

    pair.run(job)


@pytest.mark.slow
@pytest.mark.parametrize("location", LOCATIONS)
def test_calls_far_larger_than_what_is_left_of_the_budget(trio, location):
    def job(ctx):
        values = np.arange(120_000)[:, None] + np.arange(128)
        ids = np.random.default_rng(ctx.rank).integers(0, 40_000, 40_000 * ctx.rank)
        with fill(ctx, sm.DistTensor(values.shape, "int64", "distributed", location), values) as x:
            assert np.array_equal(x.gather(ids), values[ids])

    trio.run(job)


@pytest.mark.slow
def test_a_host_table_of_1_gb_under_a_device_budget_of_128_mb(device, tmp_path):
    values = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (2_000_000, 125))
    values[::1000] = wanted = table(2000, 125)
    with sm.init(device=device, device_memory="128MB", host_memory="1.2GB") as ctx:
        with sm.DistTensor.from_npy(tmp_path / "a.npy", location="cpu") as x:
            same_bits(x.gather(on(ctx, np.arange(0, 2_000_000, 1000))), wanted)
            ids = np.random.default_rng(0).integers(-50_000, 2_000_000, 20_000)
            x.scatter(
                on(ctx, ids), on(ctx, np.repeat(ids[:, None], 125, 1).astype("f4")), check=False
            )
            same_bits(x.local()[ids[ids >= 0], 7], ids[ids >= 0].astype("f4"))
            same_bits(x.gather(ids)[:, 7], np.maximum(ids, 0).astype("f4"))
        assert ctx.stats().peak_device_bytes <= 128e6


@pytest.mark.kernels
@pytest.mark.parametrize("cache", [None, sm.Cache(0.05, write_back=True)])
def test_many_ids_in_host_memory_are_read_in_any_order(ctx, cache):
    values, ids = (
        noise((1 << 16, 1024), "u1"),
        np.random.default_rng(0).integers(-99, 1 << 16, 9000),
    )
    with sm.DistTensor(values.shape, "uint8", location="cpu", cache=cache) as x:
        view = x.local()
        x.gather(ids)
        x.scatter(on(ctx, ids), on(ctx, values[ids]))
        if cache:
            x.gather(np.tile(np.arange(3000), 4))
            x.flush()
        same_bits(view[ids[ids >= 0]], values[ids[ids >= 0]])
        same_bits(x.gather(on(ctx, ids)), values[ids] * (ids >= 0)[:, None])


def test_a_disk_tensors_pages_do_not_stay_resident(tight, tmp_path):
    with sm.DistTensor((100_000, 4096), "uint8", location="disk") as x:
        x.scatter([0], np.ones((1, 4096), "u1"))
        before = watch.resident()
        for first in range(0, 100_000, 2000):
            x.scatter(np.arange(first, first + 2000), np.ones((2000, 4096), "u1"))
            assert watch.resident() - before < 250 * MiB
        assert x.gather([0, 99_999]).all()
        assert not os.listdir(tmp_path)


def test_a_full_disk_is_named(tight, tmp_path):
    with pytest.raises(sm.DiskFull, match=str(tmp_path)):
        sm.DistTensor((1 << 40, 1 << 20), "int8", location="disk")


@pytest.mark.slow
def test_ten_thousand_gathers_leave_memory_flat(ctx):
    ids = on(ctx, np.arange(0, 5000, 7))
    with sm.DistTensor((5000, 64), "float32", location="cpu", cache=0.1) as x:
        for turn in range(10_000):
            x.gather(ids)
            if turn == 500:
                before, resident = ctx.stats(), watch.resident()
        after = ctx.stats()
    assert (
        after.peak_device_bytes + after.peak_host_bytes
        == before.peak_device_bytes + before.peak_host_bytes
    )
    assert watch.resident() - resident < 8 * MiB


def test_closing_or_dropping_a_store_frees_its_memory_and_descriptors(pair):
    def job(ctx):
        gc.disable()
        try:
            for turn, (layout, location) in enumerate(
                [(a, b) for a in LAYOUTS for b in LOCATIONS] * 2
            ):
                if turn == 12:
                    before = room(ctx), len(os.listdir("/proc/self/fd"))
                x = sm.DistTensor(
                    (20, MiB), "int8", layout, location, cache=0.1 if turn % 3 else None
                )
                kv = sm.KVStore(MiB, "int8", location)
                kv.put([0, 19], x.gather([0, 19]))
                if turn % 2:
                    x.close(), kv.close()
                else:
                    del x, kv
            assert (room(ctx), len(os.listdir("/proc/self/fd"))) == before
        finally:
            gc.enable()

    pair.run(job)


@pytest.mark.gpu
@pytest.mark.alone
def test_the_card_agrees_with_the_budget():
    def job(ctx):
        for layout in LAYOUTS * 2:
            with sm.DistTensor((360, MiB), "int8", layout, "cuda") as x:
                x.gather(np.arange(360))

    with sm.Session(ranks=2, device="cuda", device_memory="256MiB") as session:
        session.run(lambda ctx: sm.DistTensor((2, 1), "int8", "distributed").gather([0, 1]))
        with watch.card_growth() as growth:
            session.run(job)
    assert 360 * MiB <= growth.peak <= 2 * 256 * MiB + 16 * MiB


@pytest.mark.gpu
@needs("rmm")
def test_rmm_gives_what_need_not_be_mapped_while_it_is_on():
    def job(ctx):
        import rmm

        meter = rmm.mr.StatisticsResourceAdaptor(
            rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=64 * MiB)
        )
        rmm.mr.set_current_device_resource(meter)

        def from_rmm(layout, location="cuda"):
            before = room(ctx)
            with fill(
                ctx, sm.DistTensor((1 << 20, 4), "float32", layout, location), table(99, 4)
            ) as x:
                same_bits(x.gather(np.arange(200)), np.pad(table(99, 4), [(0, 101), (0, 0)]))
                assert location == "cpu" or before - room(ctx) >= 8 * MiB
                return meter.allocation_counts.current_bytes

        assert ctx.memory.rmm
        assert [from_rmm(layout) for layout in ("distributed", "hierarchy", "auto")] == [
            8 * MiB
        ] * 3
        assert from_rmm("distributed", "cpu") == 0
        for layout in ("continuous", "chunked"):
            with pytest.warns(UserWarning, match="does not come from RMM"):
                assert from_rmm(layout) == 0
        with pytest.raises(sm.OutOfMemory, match="budget of 64 MiB"):
            sm.DistTensor((200, MiB), "int8", "distributed", "cuda")
        with sm.KVStore(4, "float32") as kv:
            kv.put(np.arange(99), table(99, 4))
            ctx.memory.rmm = False
            assert meter.allocation_counts.current_bytes
            same_bits(kv.get(np.arange(99))[0], table(99, 4))
        assert from_rmm("distributed") == 0

    sm.run(job, ranks=2, device="cuda", device_memory="64MiB", rmm=True)


@pytest.mark.gpu
@needs("rmm")
@pytest.mark.parametrize("options", [{}, {"rmm_pool_size": "64MiB"}])
def test_a_dask_workers_rmm_counts_once(options):
    def job(ctx):
        with sm.DistTensor((160, MiB), "int8", "distributed", "cuda") as x:
            return int(x.gather([159]).sum())

    with workers.client_of("cuda", device_memory="256MiB", **options) as client:
        assert sm.run(job, client=client, rmm=True) == [0]
