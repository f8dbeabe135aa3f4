"""``python -m benchmarks.dask_side PACKAGE WORK`` prints the seconds and the answer.

Workers import this module too, so it imports nothing heavy at its top.
"""

import functools
import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from benchmarks.measure import median_of, seconds

Outcome = tuple[float, object]
GiB = 1 << 30


@contextmanager
def _client(package: str, **options: Any) -> Iterator[Any]:
    from distributed import Client

    kind = importlib.import_module(package).LocalCUDACluster
    with kind(n_workers=1, dashboard_address=None, **options) as cluster, Client(cluster) as client:
        yield client


def _random_chunk(side: int, seed: int, block_id: tuple[int, int]) -> Any:
    """From a kernel of its own: making one of CuPy's generators would take most of the time."""
    import cupy

    number = (seed << 20 | block_id[0] << 10 | block_id[1]) * side * side
    return _random_kernel()(number, cupy.empty((side, side)))


@functools.cache
def _random_kernel() -> Any:
    import cupy

    code = """
        unsigned long long x = (first + i) * 0x9E3779B97F4A7C15ull;
        x = (x ^ x >> 31) * 0xD6E8FEB86659FD93ull;
        out = ((x ^ x >> 29) >> 11) / 9007199254740992.0;
    """
    return cupy.ElementwiseKernel("int64 first", "float64 out", code, "random_chunk")


def _transposed_sum(package: str, side: int, chunk: int, limit: object, repeats: int) -> Outcome:
    import cupy
    import dask.array as da
    from distributed import wait

    from benchmarks.dask_side import _random_chunk  # by name, so that workers keep its kernel

    answers, chunks = [], ((chunk,) * (side // chunk),) * 2

    def once() -> None:
        x = da.map_blocks(
            _random_chunk, chunk, len(answers), chunks=chunks, meta=cupy.empty((0, 0))
        )
        wait(x := x.persist())
        answers.append(f"{(x + x.T).sum().map_blocks(cupy.asnumpy, meta=0.0).compute():.10g}")

    def from_empty() -> float:
        while any(client.run(lambda dask_worker: len(dask_worker.data)).values()):
            time.sleep(0.02)
        return seconds(once)

    with _client(package, device_memory_limit=limit) as client:
        return median_of(repeats, from_empty), answers


def spill(package: str) -> Outcome:
    return _transposed_sum(package, 32768, 4096, "2GB", 3)


def no_spill(package: str) -> Outcome:
    return _transposed_sum(package, 32768, 4096, "default", 7)


def small_tasks(package: str) -> Outcome:
    return _transposed_sum(package, 2048, 128, "default", 3)


def _first_task() -> int:
    import cupy

    return int(cupy.arange(1000).sum())


def start(package: str) -> Outcome:
    """From before the import to the result of a task that uses the GPU."""
    begun = time.perf_counter()
    with _client(package) as client:
        answer = client.submit(_first_task).result()
        return time.perf_counter() - begun, answer


def _our_store(folder: str) -> tuple[MutableMapping[Any, Any], Callable[[], None]]:
    from spanmem.cluster.worker.store import ResultStore
    from spanmem.config import Settings
    from spanmem.device.discovery import choose_devices
    from spanmem.memory.budgets import Budgets
    from spanmem.memory.buffer import Tier
    from spanmem.memory.cupy_allocator import caching_allocator
    from spanmem.runtime.current import make_runtime

    settings = Settings.resolve(spill_dir=folder)
    runtime = make_runtime(settings, choose_devices("cuda")[0], Budgets(8 * GiB, 16 * GiB))
    runtime.gpu.cupy.cuda.set_allocator(caching_allocator(runtime.memory))
    store = ResultStore(runtime, limit=1)

    def finish() -> None:
        while runtime.memory.pools[Tier.DEVICE].busy_bytes() >= GiB // 4:
            store.spiller.spill_excess()
            runtime.gpu.d2h_stream.synchronize()
            runtime.memory.collect()

    return store, finish


def _their_store(folder: str) -> tuple[MutableMapping[Any, Any], Callable[[], None]]:
    from dask_cuda.device_host_file import DeviceHostFile

    return DeviceHostFile(folder, device_memory_limit=1, memory_limit=16 * GiB), lambda: None


def store(package: str) -> Outcome:
    import cupy

    answers = []

    def evict(arrays: list[Any]) -> None:
        while arrays:
            data[len(arrays)] = arrays.pop()
        finish()

    def once() -> float:
        rng = cupy.random.default_rng(len(answers))
        arrays = [rng.random(GiB // 32) for _ in range(16)]
        cupy.cuda.runtime.deviceSynchronize()
        taken = seconds(lambda: evict(arrays))
        answers.append([float(data[key].sum()) for key in (0, 15)])
        for key in list(data):
            del data[key]
        return taken

    with tempfile.TemporaryDirectory() as folder:
        data, finish = (_our_store if package == "spanmem" else _their_store)(folder)
        return median_of(5, once), answers


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[2]](sys.argv[1])))
