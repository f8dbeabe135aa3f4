"""Whole shuffles on a GPU: through a small budget beside RapidsMPF, and between ranks."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import (
    Result,
    agree,
    device_copy_seconds,
    device_seconds,
    installed,
    median_of,
)

CHUNK_BYTES, CHUNKS, BUDGET, PARTITIONS = 256 << 20, 32, 2 << 30, 32
_RANKS = 4


def _shuffle(chunks: Iterable[Any], check: bool = False) -> int:
    """Every piece comes out on the device. With ``check``, gives the sum of all values."""
    total = 0
    with sm.Shuffler(PARTITIONS) as shuffler:
        for chunk in chunks:
            shuffler.insert(chunk, on="key")
            del chunk
        shuffler.finish()
        for partition in shuffler.local_partitions:
            for piece in shuffler.extract(partition):
                if check:
                    total += sum(int(piece[name].values.sum()) for name in inputs.COLUMNS)
    return total


def _made_on_the_way() -> Iterable[sm.Table]:
    return (sm.Table.from_arrow(inputs.random_columns(CHUNK_BYTES, i)) for i in range(CHUNKS))


def _sum_of(chunks: Iterable[sm.Table]) -> int:
    return sum(int(chunk[name].values.sum()) for chunk in chunks for name in inputs.COLUMNS)


def _spill_job(ctx: sm.Context) -> dict[str, float]:
    def warm() -> float:
        return device_seconds(lambda: _shuffle(_made_on_the_way()))

    def cold() -> float:
        ctx._manager.trim()  # both pools start empty again
        return warm()

    total = inputs.wrapped(_shuffle(_made_on_the_way(), check=True))
    agree(total, inputs.wrapped(_sum_of(_made_on_the_way())))
    agree(ctx.stats().peak_device_bytes <= BUDGET, True)
    return {"cold": median_of(3, cold), "warm": median_of(7, warm)}


@functools.cache
def _ours() -> dict[str, float]:
    return sm.run(_spill_job, ranks=1, device="cuda", device_memory=BUDGET, host_memory="16GiB")[0]


@functools.cache
def _peer(pool: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.rapidsmpf_peer", pool]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def spill(pool: str, run: str, baseline: str) -> Result:
    ours = _ours()
    if not installed("rapidsmpf"):
        return Result(ours[run], "RapidsMPF is not installed", None)
    return Result(ours[run], baseline, _peer(pool)[run])


def _ranks_job(ctx: sm.Context) -> tuple[float, int]:
    share = CHUNKS // ctx.size * CHUNK_BYTES
    table = sm.Table.from_arrow(inputs.random_columns(share, ctx.rank))

    def timed() -> float:
        sm.barrier()
        return max(sm.all_gather(device_seconds(lambda: _shuffle([table]))))

    excess = _shuffle([table], check=True) - _sum_of([table])
    taken = median_of(11, timed)
    agree(ctx.stats().spilled_to_host_bytes, 0)
    return taken, excess


def ranks() -> Result:
    results = sm.run(_ranks_job, ranks=_RANKS, device="cuda")
    agree(inputs.wrapped(sum(excess for _, excess in results)), 0)
    return Result(results[0][0], "device copy of 8 GiB", device_copy_seconds(CHUNKS * CHUNK_BYTES))


CASES = {
    "shuffle-spill": lambda: spill("pageable", "warm", "RapidsMPF, defaults"),
    "shuffle-spill-pinned": lambda: spill("pinned", "warm", "RapidsMPF, warm pinned pool"),
    "shuffle-spill-cold": lambda: spill("pinned", "cold", "RapidsMPF, pool set-up and first run"),
    "shuffle-ranks": ranks,
}
