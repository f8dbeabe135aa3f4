import gc
import os
import resource
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spanmem as sm
from spanmem.memory.buffer import Tier
from spanmem.runtime import buffer_access
from spanmem.runtime.work import Work

MiB = 1 << 20


def payload(seed, nbytes=MiB + 13):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def store(runtime, seed):
    """A buffer whose only copy is in the compute tier."""
    return buffer_access.copy_in(
        runtime, runtime.gpu.cupy.asarray(payload(seed)) if runtime.gpu else payload(seed)
    )


def holds(runtime, buffer, seed):
    found = buffer_access.borrow_view(runtime, buffer)
    return np.array_equal(found.get() if runtime.gpu else found, payload(seed))


def test_buffers_return_from_every_tier_and_evicting_again_is_free(tight):
    runtime = tight.runtime
    buffers = [store(runtime, seed) for seed in range(80)]
    for _ in range(2):
        assert all(holds(runtime, buffer, seed) for seed, buffer in enumerate(buffers))
    stats = tight.stats()
    assert 40 * MiB < stats.spilled_to_disk_bytes <= sum(buffer.nbytes for buffer in buffers)
    assert (stats.spilled_to_host_bytes > 0) == (tight.device == "cuda")
    assert max(stats.peak_device_bytes, stats.peak_host_bytes) <= 16 * MiB


def test_any_range_can_be_read_from_the_disk(tight):
    extent = tight.runtime.memory.disk.allocate(payload(0).nbytes)
    for part in np.split(payload(0), [1 << 17]):
        extent.append(part.data)
    for start, length in [(0, 0), (5, 9), (65535, 2), (65536, 65536), (70_000, 900_000), (MiB, 13)]:
        found = bytearray(length)
        extent.read(start, memoryview(found))
        assert found == payload(0)[start : start + length].tobytes()


def test_a_held_buffer_never_moves(tight):
    runtime = tight.runtime
    buffer = store(runtime, 0)
    view = buffer_access.borrow_view(runtime, buffer)
    others = [store(runtime, seed) for seed in range(1, 50)]
    assert (
        runtime.memory.compute_tier in buffer.blocks
        and runtime.memory.compute_tier not in others[0].blocks
    )
    assert view.tobytes() == payload(0).tobytes()


def test_a_reservation_spills_others_and_gives_the_memory_back(tight):
    runtime = tight.runtime
    pool = runtime.memory.pools[runtime.memory.compute_tier]
    buffers = [store(runtime, seed) for seed in range(10)]
    with tight.memory.reserve("12MiB") as reservation:
        assert reservation.nbytes == 12 * MiB
        assert pool.used_bytes - pool.charged_bytes <= 4 * MiB
        tier = runtime.memory.compute_tier.value
        wanted = f"8 MiB of {tier} memory from a budget of 16 MiB: reservations .* hold 12 MiB"
        with pytest.raises(sm.OutOfMemory, match=wanted):
            tight.memory.reserve("8MiB")
    with tight.memory.reserve(1.0):
        assert pool.used_bytes == pool.charged_bytes
    assert all(holds(runtime, buffer, seed) for seed, buffer in enumerate(buffers))
    with pytest.raises(MemoryError, match="17 MiB"):
        tight.memory.reserve("17MiB")


def test_inputs_count_while_we_hold_them(tight):
    pool = tight.runtime.memory.pools[tight.runtime.memory.compute_tier]
    xp = np if tight.device == "cpu" else pytest.importorskip("cupy")
    with sm.Table.from_arrow({"x": xp.arange(100_000)}):
        assert pool.charged_bytes == 800_000
    assert pool.charged_bytes == 0


def test_threads_wait_for_each_others_memory_rather_than_fail(tight):
    def work(seed):
        for _ in range(20):
            with Work(tight.runtime) as work:
                work.allocate(10 * MiB)
                payload(seed)
        return seed

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [0, 1, 2, 3]


def test_threads_that_would_wait_for_ever_raise(tight):
    both = threading.Barrier(2)

    def work(_):
        try:
            with Work(tight.runtime) as work:
                work.allocate(6 * MiB)
                both.wait()
                work.allocate(6 * MiB)
        except sm.OutOfMemory:
            return "raised"

    with ThreadPoolExecutor(2) as threads:
        assert "raised" in list(threads.map(work, range(2)))


def test_the_spill_file_is_private_and_has_no_name_and_damage_is_found(tight, tmp_path):
    runtime = tight.runtime
    buffers = [store(runtime, seed) for seed in range(60)]
    descriptor = runtime.memory.disk._file.fileno()
    assert os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path))
    assert stat.S_IMODE(os.fstat(descriptor).st_mode) == 0o600
    assert not os.listdir(tmp_path)
    os.pwrite(descriptor, b"rot", 70_000)
    with pytest.raises(sm.DamagedData, match=f"spilled to {tmp_path} came back changed"):
        for buffer in buffers:
            runtime.memory.pin(buffer, Tier.HOST)
    del buffers, buffer
    gc.collect()
    runtime.memory.collect()
    assert runtime.memory.disk._file is None


def test_a_full_disk_names_the_folder_and_loses_nothing(tight, tmp_path):
    runtime, buffers = tight.runtime, []
    holds(runtime, store(runtime, 0), 0)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MiB, limits[1]))
    try:
        with pytest.raises(sm.DiskFull, match=f"{tmp_path} is full"):
            for seed in range(80):
                buffers.append(store(runtime, seed))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert all(holds(runtime, buffer, seed) for seed, buffer in enumerate(buffers))


def test_budgets_too_small_to_work_in(device):
    with pytest.raises(
        ValueError, match=r"host memory budget of 1 MiB is too small.* at least 4 MiB"
    ):
        sm.Session(device=device, host_memory="1MiB")


@pytest.mark.gpu
def test_cupy_draws_on_the_budget_of_a_rank_that_we_start():
    def job(ctx):
        import cupy

        tables = [sm.Table.from_arrow({"x": cupy.full(MiB // 2, i)}) for i in range(12)]
        with ctx.memory.reserve("48MiB"):
            big = cupy.ones(48 * MiB, "uint8")
            with pytest.raises(sm.OutOfMemory, match="arrays and working space"):
                cupy.empty(32 * MiB, "uint8")
        del big
        return [int(table["x"].values[-1]) for table in tables], ctx.stats()

    ((found, stats),) = sm.run(job, ranks=1, device="cuda", device_memory="64MiB")
    assert found == list(range(12))
    assert stats.spilled_to_host_bytes >= 32 * MiB and stats.peak_device_bytes <= 64 * MiB


def test_a_first_try_gives_way_to_a_locks_holder_that_waits_for_memory(tight):
    """Each would otherwise wait for the other, as two of a Dask worker's threads can."""
    runtime, lock, tried = tight.runtime, threading.Lock(), threading.Event()
    working, budget = runtime.memory.operations, tight.memory.host_budget

    def first_try():
        with working.first_try(), working:
            taken = [runtime.memory.allocate(Tier.HOST, budget * 3 // 4)]
            tried.set()
            with pytest.raises(sm.OutOfMemory), working.locking(lock):
                pass
            taken.clear()

    with ThreadPoolExecutor(1) as pool:
        with lock:
            gave_way = pool.submit(first_try)
            assert tried.wait(60)
            assert runtime.memory.allocate(Tier.HOST, budget // 2).nbytes >= budget // 2
        gave_way.result()
