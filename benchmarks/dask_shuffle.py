"""`spanmem.dask.shuffle` beside Dask's own, on the same two single-threaded workers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import inputs
from benchmarks.cpu_shuffle import PARTITIONS, RANKS, ROWS
from benchmarks.measure import Absent, Result, agree, installed, median_of, seconds


def _part(number: int) -> Any:
    import pandas as pd

    rng, rows = np.random.default_rng(number), ROWS // PARTITIONS
    return pd.DataFrame({name: rng.integers(-(2**63), 2**63, rows) for name in inputs.COLUMNS})


def _fingerprint(frame: Any) -> tuple[int, int]:
    """The rows, and a sum that changes if any loses a value or its index."""
    import pandas as pd

    hashes = frame.map_partitions(pd.util.hash_pandas_object, meta=(None, "uint64"))
    return len(frame), int(hashes.sum().compute()) % 2**64


def compare() -> Result:
    if not installed("pandas"):
        raise Absent("pandas")
    import dask
    import dask.dataframe as dd
    from distributed import Client, wait

    import spanmem.dask

    # By default workers hand freed memory back at once, and pay for it again in page faults.
    keep = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], 1 << 30)
    options = {"threads_per_worker": 1, "memory_limit": 0, "host": "127.0.0.1"}
    options["dashboard_address"] = "127.0.0.1:0"
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": keep}),
        Client(n_workers=RANKS, silence_logs=40, **options) as client,
    ):
        frame = dd.from_map(_part, range(PARTITIONS)).persist()
        answer = _fingerprint(frame)

        def timed(shuffle: Callable[[], Any]) -> float:
            kept = []
            taken = seconds(lambda: (kept.append(shuffle().persist()), wait(kept[0])))
            agree(_fingerprint(kept[0]), answer)
            # The next run has the same keys, and must not find these results.
            client.cancel(kept.pop())
            while len(client.who_has()) > PARTITIONS:
                time.sleep(0.05)
            return taken

        ours = partial(spanmem.dask.shuffle, frame, "key", PARTITIONS)
        theirs = partial(frame.shuffle, "key", npartitions=PARTITIONS, shuffle_method="tasks")
        ours_s, theirs_s = (median_of(5, partial(timed, shuffle)) for shuffle in (ours, theirs))
    return Result(ours_s, "Dask, tasks", theirs_s)


CASES = {"cpu-dask-shuffle": compare}
