"""What a process holds between operations, and whether that grows."""

import contextlib
import ctypes
import gc
import os
from collections import defaultdict
from statistics import median

import psutil
import pyarrow as pa
import pynvml

import spanmem as sm
from benchmarks.soak import require

MiB = 1 << 20
_PROBE_BYTES = 74 * MiB
_M_ARENA_MAX = -8
_LEAST_READINGS = 18  # with fewer, loading code and filling caches look like a leak
_SLACK = {
    "resident bytes": 24 * MiB,
    "descriptors": 1,
    "threads": 3,  # pools start theirs as they are needed
    "bytes by NVML": 8 * MiB,
}
"""What each may grow by, in each of two thirds of a run."""


def keep_no_freed_memory() -> None:
    """For the caller, before it checks anything. The ranks keep the allocators that users have.

    Threads' own arenas, and Arrow's mimalloc, keep hundreds of MiB of the checks' freed tables
    however they are trimmed, which looks like a leak and could hide one.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    pa.set_memory_pool(pa.system_memory_pool())


def of_process() -> dict[str, int]:
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    me = psutil.Process()
    return {
        "resident bytes": me.memory_info().rss,
        "descriptors": me.num_fds(),
        "threads": me.num_threads(),
    }


def of_rank(ctx: sm.Context) -> dict[str, int]:
    """Also what its pools and its spill file hold."""
    runtime = ctx.runtime
    gc.collect()
    sm.barrier()  # the others have let go of what they were reading here
    runtime.memory.trim()
    found = {
        f"bytes in the {tier.value} pool": pool.used_bytes
        for tier, pool in runtime.memory.pools.items()
    }
    found["bytes in the spill file"] = runtime.memory.disk.used_bytes
    if (entry := ctx.state.get("nvml")) is not None:
        found["bytes by NVML"] = _on_the_card(ctx)[entry]
    return found | of_process()


def find_in_nvml(ctx: sm.Context, alone: bool) -> bool:
    """Find the entry that shows this rank's device memory, by watching which one grows.

    In a container NVML knows processes by other ids, or not at all. If nothing else uses the
    card, which ``alone`` promises, then its total will do.
    """
    cuda = ctx.runtime.gpu.cupy.cuda
    for turn in range(ctx.size):
        sm.barrier()
        if turn == ctx.rank:
            before, address = _on_the_card(ctx), cuda.runtime.malloc(_PROBE_BYTES)
            after = _on_the_card(ctx)
            cuda.runtime.free(address)
            grown = [p for p in before if after.get(p, 0) - before[p] == _PROBE_BYTES]
            ctx.state["nvml"] = next((p for p in grown if p != "card"), "card" if alone else None)
    # One entry for several ranks might stand for other programs too.
    if sm.all_gather(ctx.state["nvml"]).count(ctx.state["nvml"]) > 1 and not alone:
        ctx.state["nvml"] = None
    return ctx.state["nvml"] is not None


def _on_the_card(ctx: sm.Context) -> dict[int | str, int]:
    pynvml.nvmlInit()
    try:
        card = pynvml.nvmlDeviceGetHandleByUUID(ctx.runtime.gpu.info.uuid)
        used: dict[int | str, int] = defaultdict(
            int, card=pynvml.nvmlDeviceGetMemoryInfo(card).used
        )
        with contextlib.suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                used[process.pid] += process.usedGpuMemory or 0
        return used
    finally:
        pynvml.nvmlShutdown()


def shared_memory_of(process: psutil.Process) -> set[str]:
    """The named shared memory that it has open or mapped."""
    with contextlib.suppress(psutil.Error, OSError), open(f"/proc/{process.pid}/maps") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps]
        paths += [file.path for file in process.open_files()]
        return {path for path in paths if path.startswith("/dev/shm/") and os.path.exists(path)}
    return set()


class Readings:
    """One process's, taken whenever it is idle. Its pools may keep ``spare`` bytes."""

    def __init__(self, whose: str, spare: int = 0) -> None:
        self._whose, self._spare = whose, spare
        self._series: dict[str, list[int]] = defaultdict(list)

    def add(self, reading: dict[str, int]) -> None:
        for name, value in reading.items():
            (series := self._series[name]).append(value)
            if name not in _SLACK:
                require(
                    value <= series[0] + self._spare * ("pool" in name),
                    f"{self._whose} has {value:,} {name}, not {series[0]:,}",
                )

    def judge(self) -> None:
        """Caches and pools of threads fill up and then stay. A leak goes on growing."""
        for name in _SLACK.keys() & self._series.keys():
            if (count := len(series := self._series[name])) >= _LEAST_READINGS:
                a, b, c = (median(series[n * count // 3 : (n + 1) * count // 3]) for n in range(3))
                require(
                    min(b - a, c - b) <= _SLACK[name],
                    f"the {name} of {self._whose} keep growing: {a:,.0f}, {b:,.0f}, {c:,.0f}",
                )

    def __str__(self) -> str:
        parts = []
        for name in filter(self._series.__contains__, _SLACK):
            series, unit = self._series[name], MiB if "bytes" in name else 1
            first, middle, last = (series[n] // unit for n in (0, len(series) // 2, -1))
            parts.append(f"{name.replace('bytes', 'MiB')} {first}, {middle}, {last}")
        few = len(self._series["threads"]) < _LEAST_READINGS
        return f"{self._whose}: {'; '.join(parts)}" + " (too few readings to judge)" * few
