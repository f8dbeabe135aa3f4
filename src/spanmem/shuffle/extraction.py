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
from spanmem.shuffle.partition_buffer import PartitionBuffer, PieceRun
from spanmem.table.batch_data import BatchData
from spanmem.table.layout import PhysicalLayout
from spanmem.table.table import Table


class _PieceIterator(Iterator[Any]):
    """Not a generator, which after an error would end as if all the rows had come."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()


class PartitionExtractor:
    """On a GPU the next piece, even the next partition's first, is on its way over the bus while
    the reader works on this one.
    """

    def __init__(
        self,
        ctx: Context,
        schema: pa.Schema | None,
        total: int,
        buckets: PartitionBuckets,
        parcels: list[ShuffleChunk],
    ) -> None:
        self._comm, self._runtime, self._schema = ctx.communicator, ctx.runtime, schema
        self._form = PhysicalLayout([] if schema is None else schema.types)
        self._partitions = buckets.partitions
        self._shelf: PartitionBuffer | None = PartitionBuffer(
            self._runtime, self._form, total, buckets, parcels
        )
        self._opened = np.zeros(len(buckets.partitions), bool)
        self._queues: dict[int, deque[PieceRun]] = {}
        self._ahead: dict[int, BatchData] = {}
        self._ahead_lock = threading.Lock()
        self._in_flight: deque[Any] = deque()

    def open(self, partition: int, piece_bytes: int) -> Iterator[Any]:
        self._comm.check()
        index = self._partitions.index(partition)
        with self._ahead_lock:
            if self._opened[index]:
                raise ValueError(f"partition {partition} has been extracted already")
            runs = self._queue(partition, piece_bytes)
            self._opened[index] = True
        if not runs and self._schema is not None:
            del self._queues[partition]
            return iter([Table._of(self._runtime, self._schema, self._form, [])])
        return _PieceIterator(partial(self._next, partition, index, piece_bytes))

    def close(self) -> None:
        self._shelf = None
        self._ahead.clear()
        for runs in list(self._queues.values()):
            runs.clear()

    def _open_shelf(self) -> PartitionBuffer:
        if self._shelf is None:
            raise ValueError("this Shuffler is closed")
        return self._shelf

    def _queue(self, partition: int, piece_bytes: int) -> deque[PieceRun]:
        if partition not in self._queues:
            self._queues[partition] = self._open_shelf().take(partition, piece_bytes)
        return self._queues[partition]

    def _next(self, partition: int, index: int, piece_bytes: int) -> Any:
        """If this raises, the same piece is next."""
        self._open_shelf()
        if not (runs := self._queues.get(partition)):
            self._queues.pop(partition, None)
            raise StopIteration
        self._comm.check()
        with self._runtime.recorder.phase("extract"):
            first = runs[0][0][0]
            if first.kind:
                piece = self._value(first.buffer, first.kind)
            else:
                batch = self._ahead.pop(partition, None) or self._open_shelf().gather(runs[0])
                piece = Table._of(self._runtime, self._schema, self._form, [batch])
            runs.popleft()
            if self._runtime.gpu:
                with contextlib.suppress(SpanmemError):  # it recurs when that piece is wanted
                    self._fetch_ahead(partition, index, piece_bytes)
        return piece

    def _fetch_ahead(self, partition: int, index: int, piece_bytes: int) -> None:
        gpu = self._runtime.gpu
        assert gpu is not None
        with self._ahead_lock:
            # One piece is enough to keep the bus busy, however many threads are reading.
            if self._ahead:
                return
            if not self._queues[partition]:
                if index + 1 == len(self._partitions) or self._opened[index + 1]:
                    return
                partition = self._partitions[index + 1]
            runs = self._queue(partition, piece_bytes)
            if runs and not runs[0][0][0].kind:
                # Running further ahead of the GPU would only take more memory.
                while len(self._in_flight) > 1:
                    self._in_flight.popleft().synchronize()
                self._ahead[partition] = self._open_shelf().gather(runs[0])
                self._in_flight.append(gpu.record(gpu.h2d_stream))

    def _value(self, buffer: Buffer, kind: ArrayDescription) -> Any:
        """Nothing else refers to the buffer, so the caller may write to what it gets."""
        on_device = kind.on_device and self._runtime.gpu
        return kind.rebuild(
            (buffer_access.borrow_view if on_device else buffer_access.to_host_array)(
                self._runtime, buffer
            )
        )
