"""TPC-H lineitem as chunks that are made on the device, from a copy kept outside the budget."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import spanmem as sm
from spanmem.runtime import buffer_access
from spanmem.table.ops.pack import pack_batches

SCALE = 11  # 9 GB in memory


class Chunks:
    """Each has at least ``nbytes``, and none has the rows of another."""

    def __init__(self, ctx: sm.Context, path: Path, count: int, nbytes: int) -> None:
        import cupy

        self._runtime, self._kept = ctx.runtime, []
        whole = pq.read_table(path)
        with sm.Table.from_arrow(whole[:1_000_000]) as sample:
            rows = int(1.001 * nbytes * len(sample) / sample.nbytes)
        for start in islice(range(0, len(whole) - rows, rows), count):
            with sm.Table.from_arrow(whole[start : start + rows]) as table:
                batch = pack_batches(table.record_batches())
                self._schema = table.schema
            data = buffer_access.borrow_view(self._runtime, batch.buffers[0])
            with cupy.cuda.using_allocator(None):
                self._kept.append((replace(batch, buffers=()), data.copy()))
        assert len(self._kept) == count
        assert sum(data.nbytes for _, data in self._kept) >= count * nbytes

    def __iter__(self) -> Iterator[sm.Table]:
        return (self._table(*kept) for kept in self._kept)

    def _table(self, batch: Any, data: Any) -> sm.Table:
        batches = [replace(batch, buffers=(buffer_access.copy_in(self._runtime, data),))]
        return sm.Table.from_record_batches(self._runtime, self._schema, batches)
