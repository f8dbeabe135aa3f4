"""``python -m benchmarks.ranks [COUNT ...]``: a rank's memory, and a round's cost, by their number.

Each rank shuffles the same amount through the same budget, over TCP and then over shared memory.
"""

import resource
import sys
import time

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table

import spanmem as sm
from benchmarks.measure import agree

_CHUNKS, _ROWS, _ROUNDS = 32, 250_000, 200


def _job(ctx: sm.Context) -> tuple[float, ...]:
    rng, rows = np.random.default_rng(ctx.rank), 0
    with sm.Shuffler(64) as s:
        for _ in range(_CHUNKS):
            s.insert({name: rng.integers(1 << 62, size=_ROWS) for name in "abcd"}, "a")
        s.finish()
        rows = sum(len(piece) for p in s.local_partitions for piece in s.extract(p))
    agree(sm.all_reduce(rows), ctx.size * _CHUNKS * _ROWS)
    start = time.process_time()
    for _ in range(_ROUNDS):
        sm.barrier()
    round_seconds = (time.process_time() - start) / _ROUNDS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        peak,
        ctx.stats().peak_host_bytes / 2**20,
        psutil.Process().num_fds(),
        round_seconds * 1e6,
    )


def main() -> None:
    table = Table("lane", "ranks", "resident MiB", "counted MiB", "descriptors", "a round's CPU µs")
    for lane, settings in [("tcp", {"transport": "tcp", "lanes": "none"}), ("ring", {})]:
        for count in map(int, sys.argv[1:] or [2, 4, 8, 16]):
            found = sm.run(_job, ranks=count, device="cpu", host_memory="128MiB", **settings)
            table.add_row(lane, str(count), *(f"{most:.0f}" for most in np.max(found, axis=0)))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
