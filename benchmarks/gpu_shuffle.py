"""Whole shuffles on a GPU: through a small budget beside RapidsMPF, and between ranks."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import spanmem as sm
from benchmarks import inputs, lineitem_chunks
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
_AS_MANY_BYTES = "RapidsMPF, warm pinned pool, as many bytes"


def _shuffle(chunks: Iterable[sm.Table], check: bool = False) -> int:
    """On the first column. Every piece comes out on the device. With ``check``, gives their sum."""
    total = 0
    with sm.Shuffler(PARTITIONS) as shuffler:
        for chunk in chunks:
            shuffler.insert(chunk, on=chunk.column_names[0])
            del chunk
        shuffler.finish()
        for partition in shuffler.local_partitions:
            for piece in shuffler.extract(partition):
                if check:
                    total += _sum_of([piece])
    return total


def _made_on_the_way() -> Iterable[sm.Table]:
    return (sm.Table.from_arrow(inputs.random_columns(CHUNK_BYTES, i)) for i in range(CHUNKS))


def _sum_of(chunks: Iterable[sm.Table]) -> int:
    """Of each value's hash times its key's, so that a value in the wrong row shows."""
    total = 0
    for chunk in chunks:
        keys = chunk[chunk.column_names[0]].hash().values | 1
        total += sum(int((chunk[name].hash().values * keys).sum()) for name in chunk.column_names)
    return total


def _spill_job(ctx: sm.Context) -> dict[str, float]:
    def warm() -> float:
        return device_seconds(lambda: _shuffle(_made_on_the_way()))

    def cold() -> float:
        ctx.runtime.memory.trim()  # both pools start empty again
        return warm()

    total = inputs.wrapped(_shuffle(_made_on_the_way(), check=True))
    agree(total, inputs.wrapped(_sum_of(_made_on_the_way())))
    agree(ctx.stats().peak_device_bytes <= BUDGET, True)
    return {"cold": median_of(3, cold), "warm": median_of(7, warm)}


def _lineitem_job(ctx: sm.Context, path: Path) -> dict[str, float]:
    chunks = lineitem_chunks.Chunks(ctx, path, CHUNKS, CHUNK_BYTES)
    agree(inputs.wrapped(_shuffle(chunks, check=True) - _sum_of(chunks)), 0)
    taken, stats = median_of(7, lambda: device_seconds(lambda: _shuffle(chunks))), ctx.stats()
    agree(stats.peak_device_bytes <= BUDGET, True)
    ratio = stats.compressed_from_bytes / max(stats.compressed_to_bytes, 1)
    print(f"lineitem compresses {ratio:.2f} times", file=sys.stderr)
    return {"warm": taken}


@functools.cache
def _ours(data: str) -> dict[str, float]:
    with sm.Session(ranks=1, device="cuda", device_memory=BUDGET, host_memory="16GiB") as session:
        if data == "random":
            return session.run(_spill_job)[0]
        return session.run(_lineitem_job, inputs.lineitem(lineitem_chunks.SCALE))[0]


@functools.cache
def _peer(pool: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.rapidsmpf_peer", pool]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def spill(pool: str, run: str, baseline: str, data: str = "random") -> Result:
    ours = _ours(data)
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
    "shuffle-spill-lineitem": lambda: spill("pinned", "warm", _AS_MANY_BYTES, "lineitem"),
    "shuffle-ranks": ranks,
}
