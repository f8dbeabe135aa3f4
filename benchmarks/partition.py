"""The hash partition as a direct call, beside a device copy of as many bytes."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import Result, agree, device_copy_seconds, device_seconds, median_of
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.ops.partition import partition_batch

_CHECKED_ROWS = 1_000_000


def _measure(table: sm.Table, key: str, partitions: int) -> float:
    keys, route = [table.column_names.index(key)], PartitionRoute(partitions, partitions)

    def run() -> list[Any]:
        return [partition_batch(batch, keys, route) for batch in table.record_batches()]

    agree(sum(int(parted.counts[:, 0].sum()) for parted in run()), table.num_rows)
    return median_of(11, lambda: device_seconds(run))


def _partitions(data: pa.Table, key: str, partitions: int, device: str) -> list[pa.Table]:
    with sm.init(device=device), sm.Shuffler(partitions) as shuffler:
        shuffler.insert(data, key)
        shuffler.finish()
        return [
            pa.concat_tables(t.to_arrow() for t in shuffler.extract(p)) for p in range(partitions)
        ]


def _compare(data: Any, key: str, partitions: int) -> Result:
    with sm.init(device="cuda"), sm.Table.from_arrow(data) as table:
        ours, nbytes = _measure(table, key, partitions), table.nbytes
        sample = pa.table(next(table.arrow_batches())[:_CHECKED_ROWS])
    on_gpu, on_cpu = (_partitions(sample, key, partitions, device) for device in ("cuda", "cpu"))
    agree(np.all([a.equals(b) for a, b in zip(on_gpu, on_cpu, strict=True)]), True)
    return Result(ours, f"device copy of {nbytes / 1e9:.2f} GB", device_copy_seconds(nbytes))


def integers(partitions: int) -> Result:
    return _compare(inputs.random_columns(4 << 30), "key", partitions)


def lineitem() -> Result:
    return _compare(pq.read_table(inputs.lineitem(5)).combine_chunks(), "l_orderkey", 32)


CASES = {
    "partition-32": partial(integers, 32),
    "partition-256": partial(integers, 256),
    "partition-lineitem": lineitem,
}
