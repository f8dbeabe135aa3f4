"""Turns a finished shuffle's partitions into tables, fetching ahead of the reader."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.context import Context
from spanmem.device.arrays import ArrayDescription
from spanmem.errors import SpanmemError
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.shuffle.chunk import ShuffleChunk
from spanmem.shuffle.ownership import PartitionBuckets
from spanmem.shuffle.partition_buffer import PartitionBuffer, PieceRun, first_chunk
from spanmem.table.layout import PhysicalLayout
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


class _PieceIterator(Iterator[Any]):
    """An iterator that can go on after an error, where a generator would seem to have ended."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()


class PartitionExtractor:
    """Reads a rank's partitions out, each once. Threads may read different ones at the same time.

    On a GPU the next table, even the next partition's first, is on its way over the bus while the
    reader works on this one.
    """

    def __init__(
        self,
        ctx: Context,
        schema: pa.Schema | None,
        total_partitions: int,
        buckets: PartitionBuckets,
        chunks: list[ShuffleChunk],
    ) -> None:
        self._comm = ctx.communicator
        self._runtime = ctx.runtime
        self._schema = schema
        self._layout = PhysicalLayout([] if schema is None else schema.types)
        self._partitions = buckets.partitions
        self._buffer: PartitionBuffer | None = PartitionBuffer(
            self._runtime, self._layout, total_partitions, buckets, chunks
        )

        self._lock = threading.Lock()
        self._is_opened = np.zeros(len(buckets.partitions), bool)
        self._unread_runs: dict[int, deque[PieceRun]] = {}
        """What is left of each partition that has been taken from the buffer."""
        self._prefetched: dict[int, RecordBatch] = {}
        """The batch for the first unread run of at most one partition."""
        self._prefetch_events: deque[Any] = deque()

    def open(self, partition: int, piece_bytes: int) -> Iterator[Any]:
        """Return an iterator over a partition's tables and opaque values."""
        self._comm.check()
        index = self._partitions.index(partition)
        with self._lock:
            if self._is_opened[index]:
                raise ValueError(f"partition {partition} has been extracted already")
            runs = self._runs_of(partition, piece_bytes)
            self._is_opened[index] = True
        if not runs and self._schema is not None:
            del self._unread_runs[partition]
            return iter([self._table_of([])])
        return _PieceIterator(partial(self._next, partition, index, piece_bytes))

    def close(self) -> None:
        self._buffer = None
        self._prefetched.clear()
        for runs in list(self._unread_runs.values()):
            runs.clear()

    def _live_buffer(self) -> PartitionBuffer:
        if self._buffer is None:
            raise ValueError("this Shuffler is closed")
        return self._buffer

    def _runs_of(self, partition: int, piece_bytes: int) -> deque[PieceRun]:
        if partition not in self._unread_runs:
            self._unread_runs[partition] = self._live_buffer().take(partition, piece_bytes)
        return self._unread_runs[partition]

    def _next(self, partition: int, index: int, piece_bytes: int) -> Any:
        """Return a partition's next table or value. If this raises, the same one is next."""
        self._live_buffer()
        runs = self._unread_runs.get(partition)
        if not runs:
            self._unread_runs.pop(partition, None)
            raise StopIteration
        self._comm.check()
        with self._runtime.recorder.phase("extract"):
            chunk = first_chunk(runs[0])
            if chunk.opaque:
                piece = self._opaque_value(chunk.buffer, chunk.opaque)
            else:
                batch = self._prefetched.pop(partition, None)
                if batch is None:
                    batch = self._live_buffer().concat(runs[0])
                piece = self._table_of([batch])
            runs.popleft()
            if self._runtime.gpu:
                with contextlib.suppress(SpanmemError):  # it recurs when that piece is wanted
                    self._prefetch(partition, index, piece_bytes)
        return piece

    def _prefetch(self, partition: int, index: int, piece_bytes: int) -> None:
        """Start the copy of this partition's next batch, or of the next partition's first."""
        gpu = self._runtime.gpu
        assert gpu is not None
        with self._lock:
            # One batch is enough to keep the bus busy, however many threads are reading.
            if self._prefetched:
                return
            if not self._unread_runs[partition]:
                if index + 1 == len(self._partitions) or self._is_opened[index + 1]:
                    return
                partition = self._partitions[index + 1]
            runs = self._runs_of(partition, piece_bytes)
            if runs and not first_chunk(runs[0]).opaque:
                # Running further ahead of the GPU would only take more memory.
                while len(self._prefetch_events) > 1:
                    self._prefetch_events.popleft().synchronize()
                self._prefetched[partition] = self._live_buffer().concat(runs[0])
                self._prefetch_events.append(gpu.record(gpu.h2d_stream))

    def _table_of(self, batches: list[RecordBatch]) -> Table:
        return Table.from_record_batches(self._runtime, self._schema, batches, layout=self._layout)

    def _opaque_value(self, buffer: Buffer, description: ArrayDescription) -> Any:
        """Rebuild a value. Nothing else refers to its buffer, so the caller may write to it."""
        if description.on_device and self._runtime.gpu:
            return description.rebuild(buffer_access.borrow_view(self._runtime, buffer))
        return description.rebuild(buffer_access.to_host_array(self._runtime, buffer))
