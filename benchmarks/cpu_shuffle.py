"""Shuffles in memory on two CPU ranks, beside the faster of Dask's two methods on two workers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import Result, agree, installed, median_of, seconds

RANKS, PARTITIONS, ROWS = 2, 32, 40_000_000
Loader = Callable[[int], pa.Table]
"""Gives one of the 32 input partitions."""


def _random_part(number: int) -> pa.Table:
    rng, rows = np.random.default_rng(number), ROWS // PARTITIONS
    return pa.table({name: rng.integers(-(2**63), 2**63, rows) for name in inputs.COLUMNS})


def _file_part(path: Path, number: int) -> pa.Table:
    file = pq.ParquetFile(path)
    groups = np.array_split(np.arange(file.num_row_groups), PARTITIONS)[number]
    return file.read_row_groups(groups.tolist())


def _job(ctx: sm.Context, load: Loader, key: str) -> tuple[float, int, int]:
    parts = [load(number) for number in range(ctx.rank, PARTITIONS, ctx.size)]
    results: list[pa.Table] = []

    def shuffle() -> None:
        with sm.Shuffler(PARTITIONS) as shuffler:
            for part in parts:
                shuffler.insert(sm.Table.from_arrow(part), on=key)
            shuffler.finish()
            for partition in shuffler.local_partitions:
                results.extend(piece.to_arrow() for piece in shuffler.extract(partition))

    def timed() -> float:
        results.clear()
        sm.barrier()
        return max(sm.all_gather(seconds(shuffle)))

    taken = median_of(5, timed)
    return taken, sum(map(len, results)), sum(int(t[key].to_numpy().sum()) for t in results)


def _as_frame(load: Loader, number: int) -> object:
    """Arrow-backed columns, which suit Dask far better than objects do for strings and decimals."""
    import pandas as pd

    table = load(number)
    plain = [
        f.with_type(pa.large_string()) if f.type == pa.string_view() else f for f in table.schema
    ]
    return table.cast(pa.schema(plain)).to_pandas(
        types_mapper=lambda type: None if pa.types.is_integer(type) else pd.ArrowDtype(type)
    )


def _dask(load: Loader, key: str, answer: tuple[int, int]) -> dict[str, float]:
    import dask
    import dask.dataframe as dd
    from distributed import Client, wait

    # By default workers hand freed memory back at once, and pay for it again in page faults.
    keep = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], 1 << 30)
    dask.config.set({"distributed.nanny.pre-spawn-environ": keep})
    options = {"threads_per_worker": 1, "memory_limit": 0, "host": "127.0.0.1"}
    with Client(n_workers=RANKS, dashboard_address="127.0.0.1:0", silence_logs=40, **options):
        frame = dd.from_map(partial(_as_frame, load), range(PARTITIONS)).persist()
        wait(frame)

        def timed(method: str) -> float:
            plan, kept = frame.shuffle(key, npartitions=PARTITIONS, shuffle_method=method), []
            taken = seconds(lambda: (kept.append(plan.persist()), wait(kept[0])))
            agree((len(kept[0]), inputs.wrapped(int(kept[0][key].sum().compute()))), answer)
            return taken

        return {method: median_of(3, partial(timed, method)) for method in ("tasks", "p2p")}


def _compare(load: Loader, key: str) -> Result:
    taken, rows, sums = zip(*sm.run(_job, load, key, ranks=RANKS, device="cpu"), strict=True)
    if not installed("distributed"):
        return Result(taken[0], "Dask is not installed", None)
    theirs = _dask(load, key, (sum(rows), inputs.wrapped(sum(sums))))
    method = min(theirs, key=theirs.__getitem__)
    return Result(taken[0], f"Dask, {method}", theirs[method])


def lineitem() -> Result:
    return _compare(partial(_file_part, inputs.lineitem(1)), "l_orderkey")


CASES = {"cpu-shuffle": partial(_compare, _random_part, "key"), "cpu-shuffle-lineitem": lineitem}
