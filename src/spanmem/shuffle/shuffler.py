"""The out-of-core shuffle."""

import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import cloudpickle
import pyarrow as pa

from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.config import parse_size, size_in_bytes, whole_number
from spanmem.context import Context, resolve
from spanmem.device import arrays
from spanmem.memory.reservation import refuse_pickling
from spanmem.runtime import buffer_access
from spanmem.shuffle.chunk import ShuffleChunk, partition_into_chunks
from spanmem.shuffle.compression import ChunkCompressor
from spanmem.shuffle.exchange import ChunkExchange
from spanmem.shuffle.extraction import PartitionExtractor
from spanmem.shuffle.ownership import MAX_PARTITIONS, OWNERSHIPS, PartitionOwnership
from spanmem.table import schemas
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import FlatColumn
from spanmem.table.interop.importing import ImportedTable, is_tabular
from spanmem.table.interop.index_column import RangeIndexBounds, check_range_indexes
from spanmem.table.kernels.hash import find_keys
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.layout import PhysicalLayout
from spanmem.table.ops.pack import concat_batches
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import import_any


class Shuffler:
    """Brings the rows of each of ``partitions`` partitions to the rank that owns it.

    All ranks make it together, with the same arguments, and all call `finish`. Several may be live
    at once. ``ownership`` is "round_robin" (partition p belongs to rank ``p % size``) or
    "contiguous" (each rank owns a run). A partition's rows come out by source rank, and then in the
    order in which they were inserted.
    """

    def __init__(
        self, partitions: int, ownership: str = "round_robin", ctx: Context | None = None
    ) -> None:
        self._set_up(partitions, ownership, ctx)
        self.ctx.comm_runtime.progress.run(self._exchange.opening())

    @classmethod
    def open_async(
        cls, partitions: int, ownership: str = "round_robin", ctx: Context | None = None
    ) -> Pending[Self]:
        """Start making one, which waits for the other ranks."""
        shuffler = cls.__new__(cls)
        shuffler._set_up(partitions, ownership, ctx)

        def steps() -> CallSteps[Self]:
            yield from shuffler._exchange.opening()
            return shuffler

        return shuffler.ctx.comm_runtime.progress.start(steps())

    def _set_up(self, partitions: int, ownership: str, ctx: Context | None) -> None:
        self._partitions = whole_number("partitions", partitions, 1, MAX_PARTITIONS)
        if ownership not in OWNERSHIPS:
            raise ValueError(f"ownership must be 'round_robin' or 'contiguous', not {ownership!r}")
        self.ctx = resolve(ctx)
        """Internal: the context whose ranks take part."""
        self._runtime = self.ctx.runtime
        self._ownership = PartitionOwnership(self._partitions, self.ctx.size, ownership)
        self._buckets = self._ownership.buckets[self.ctx.rank]
        self._schema: pa.Schema | None = None
        self._row_numbers = RangeIndexBounds()
        self._finished = self._closed = False
        self._broken: Exception | None = None
        self._extraction: PartitionExtractor | None = None
        self._lock = threading.Lock()
        members, far = self.ctx.process_group.members, self.ctx.comm_runtime.remote_ranks
        self._compressor = ChunkCompressor(
            self._runtime, {r for r, m in enumerate(members) if m in far}
        )
        self._exchange = ChunkExchange(self.ctx, f"Shuffler({self._partitions}, {ownership!r})")

    @property
    def partitions(self) -> int:
        return self._partitions

    @property
    def local_partitions(self) -> list[int]:
        """The partitions that this rank owns, in the order that is fastest to extract."""
        return list(self._buckets.partitions)

    @property
    def schema(self) -> pa.Schema | None:
        """Of the tables inserted here, or after `finish` on any rank. None if there were none."""
        return self._schema

    def owner(self, partition: int) -> int:
        return self._ownership.owner(self._checked(partition))

    def insert(self, table: Any, on: str | Sequence[str]) -> None:
        """Partition a table by the hash of its ``on`` columns, and start sending it.

        ``table`` is a `Table` or anything that `Table.from_arrow` takes, of any size. The shuffle
        keeps its own copy. This blocks only to let memory or the receivers catch up. If it fails
        part-way, the rows before that point stay inserted.
        """
        self._check_open()
        with self._runtime.recorder.phase("insert"):
            intake = self._take_in(table)
            keys = find_keys(intake.schema, intake.layout, on)
            self.note_schema(intake.schema)
            for batch in intake.batches:
                self._scatter(intake.layout, batch, keys, self._ownership.route)

    def insert_parts(self, parts: Mapping[int, Any]) -> None:
        """Insert a table or an opaque buffer into each of the named partitions.

        A buffer is bytes-like or a NumPy, CuPy or torch array. It is copied, is never split or
        joined with another, and comes out as ``bytes`` or as an array of its kind, dtype and shape.
        """
        self._check_open()
        if not isinstance(parts, Mapping):
            raise TypeError(f"parts must map partitions to data, not be a {type(parts).__name__}")
        with self._runtime.recorder.phase("insert"):
            self._runtime.activate()
            checked = [(self._checked(pid), self._examine(part)) for pid, part in parts.items()]
            for pid, part in checked:
                owner = self._ownership.owner(pid)
                bucket = self._ownership.buckets[owner].of(pid)
                if isinstance(part, ImportedTable):
                    for batch in part.batches:
                        packed = concat_batches(self._runtime, part.layout, [batch])
                        parcels = [(owner, ShuffleChunk.of_batch(packed, pid, bucket))]
                        self._exchange.send(self._compressor.apply(part.layout, parcels))
                else:
                    buffer = buffer_access.copy_in(self._runtime, part[0])
                    self._exchange.send(
                        [(owner, ShuffleChunk.of_value(buffer, part[1], pid, bucket))]
                    )

    def finish(self) -> None:
        """End this rank's inserts, and wait until all of its partitions have arrived.

        If another rank is first waiting for this one in a different call, this returns early, and
        `extract` or `close` does the waiting. So ranks may finish shuffles in different orders.
        """
        self._end()
        self._complete(patient=False)

    def finish_async(self) -> Pending[None]:
        """Start a `finish`. Once it is done, `extract` waits for no other rank."""
        self._end()

        def steps() -> CallSteps[None]:
            yield from self._exchange.arrival()
            self._complete(patient=True)

        return self.ctx.comm_runtime.progress.start(steps())

    def extract(self, partition: int, piece_size: int | str | None = None) -> Iterator[Any]:
        """Take a local partition out, once, as `Table` pieces and the buffers that were inserted.

        Pieces are joined up to ``piece_size``; none is larger than an eighth of the budget unless
        a single row is. A partition that got nothing gives one empty table, if the schema is known.
        Threads may extract different partitions at once.
        """
        partition = self._checked(partition)
        if partition not in self._buckets.partitions:
            raise KeyError(
                f"partition {partition} belongs to rank {self.owner(partition)}, not to rank "
                f"{self.ctx.rank}; extract those in local_partitions"
            )
        most = self._runtime.batch_bytes
        size = most // 2 if piece_size is None else size_in_bytes(parse_size(piece_size), 8 * most)
        extraction = self._complete(patient=True)
        assert extraction is not None
        return extraction.open(partition, min(size, most))

    def close(self) -> None:
        """Free what was not extracted. Before `finish`, this fails the shuffle on all ranks."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def insert_routed(
        self, frame: RecordBatch, keys: tuple[int, ...] | FlatColumn, seed: int = 0
    ) -> None:
        """Internal: insert a batch for an operator, which calls `note_schema` itself.

        A column names each row's partition. That or a ``seed`` needs a partition a bucket.
        """
        self._check_open()
        route = replace(self._ownership.route, seed=seed)
        if isinstance(keys, FlatColumn):
            route = replace(route, partitions=0)
        with self._runtime.recorder.phase("insert"):
            self._scatter(frame.layout, frame.batch, keys, route)

    def _scatter(
        self,
        form: PhysicalLayout,
        batch: BatchData,
        keys: tuple[int, ...] | FlatColumn,
        route: PartitionRoute,
    ) -> None:
        parcels = partition_into_chunks(
            self._runtime, form, batch, keys, route, self._ownership.cuts
        )
        parcels = self._compressor.apply(form, parcels)  # so that the plain ones are freed now
        self._exchange.send(parcels)

    def _end(self) -> None:
        if not self._finished:
            self._check_open()
            self._exchange.end(pickle.dumps((cloudpickle.dumps(self._schema), self._row_numbers)))
            self._finished = True

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        try:
            if self._finished and not (error or self._broken or self._extraction):
                self._complete(patient=True)  # the others may still need what is queued here
        finally:
            self._closed = True
            self._exchange.abandon(error)
            if self._extraction:
                self._extraction.close()
            self._runtime.memory.collect()

    def _complete(self, *, patient: bool) -> PartitionExtractor | None:
        if self._closed:
            raise ValueError("this Shuffler is closed")
        if not self._finished:
            raise ValueError("call finish() before extract()")
        with self._lock:
            if self._broken:
                raise self._broken
            if self._extraction is None:
                try:
                    with self._runtime.recorder.phase("finish"):
                        if result := self._exchange.complete(patient=patient):
                            self._extraction = self._shelve(*result)
                except Exception as error:
                    self._broken = error
                    raise
            return self._extraction

    def _shelve(self, parcels: list[ShuffleChunk], notes: list[bytes]) -> PartitionExtractor:
        pickled_schemas, row_numbers = zip(*map(pickle.loads, notes), strict=True)
        check_range_indexes(row_numbers)
        # Our own schema where it will do: no serialised form keeps the names inside a map type.
        own = pickled_schemas[self.ctx.rank]
        found = [self._schema if each == own else pickle.loads(each) for each in pickled_schemas]
        known = [(rank, schema) for rank, schema in enumerate(found) if schema is not None]
        self._schema = known[0][1] if known else None
        for rank, schema in known[1:]:
            names = f"rank {known[0][0]}'s tables", f"rank {rank}'s"
            self._schema = schemas.merge(self._schema, schema, *names)
        return PartitionExtractor(self.ctx, self._schema, self._partitions, self._buckets, parcels)

    def _check_open(self) -> None:
        if self._closed or self._finished:
            state = "closed" if self._closed else "finished"
            raise ValueError(f"this Shuffler is {state}, and takes no more data")
        self._exchange.check()

    def _checked(self, partition: int) -> int:
        number = whole_number("a partition", partition, -(1 << 63))
        if not 0 <= number < self._partitions:
            raise IndexError(
                f"there is no partition {number}; they are 0 to {self._partitions - 1}"
            )
        return number

    def _take_in(self, table: Any) -> ImportedTable:
        return self._row_numbers.examine(self._runtime, import_any(self._runtime, table), table)

    def note_schema(self, schema: pa.Schema) -> None:
        """Internal: merge a table's schema into `schema`, or raise if they disagree."""
        with self._lock:
            known = schema if self._schema is None else self._schema
            self._schema = schemas.merge(known, schema, "the earlier tables", "this one")

    def _examine(self, part: Any) -> ImportedTable | tuple[arrays.Array, arrays.ArrayDescription]:
        if is_tabular(part):
            intake = self._take_in(part)
            self.note_schema(intake.schema)
            return intake
        try:
            return arrays.flatten(part)
        except TypeError as error:
            raise TypeError(f"a part must be a table, an array or bytes-like: {error}") from None
