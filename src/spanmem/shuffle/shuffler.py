"""The `Shuffler`, which is the public face of the out-of-core shuffle."""

import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import pyarrow as pa

from spanmem.comm import pickling
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.config import parse_size, size_in_bytes, whole_number
from spanmem.context import Context, resolve
from spanmem.device import arrays
from spanmem.device.arrays import Array, ArrayDescription
from spanmem.memory.reservation import refuse_pickling
from spanmem.runtime import buffer_access
from spanmem.shuffle.chunk import ShuffleChunk, partition_into_chunks
from spanmem.shuffle.compression import ChunkCompressor
from spanmem.shuffle.exchange import ChunkExchange
from spanmem.shuffle.extraction import PartitionExtractor
from spanmem.shuffle.ownership import MAX_PARTITIONS, OWNERSHIPS, PartitionOwnership
from spanmem.table import schemas
from spanmem.table.coded_text import DictionaryUnifier
from spanmem.table.flat_column import FlatColumn
from spanmem.table.interop.importing import ImportedTable, is_tabular
from spanmem.table.interop.index_column import RangeIndexBounds, check_range_indexes
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.ops.pack import pack_batches
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import import_any


@dataclass(frozen=True)
class _InsertSummary:
    """What each rank tells the others, at `Shuffler.finish`, of the tables that it inserted."""

    pickled_schema: bytes
    range_indexes: RangeIndexBounds


class Shuffler:
    """Brings the rows of each of ``partitions`` partitions to the rank that owns it.

    All ranks make it together, with the same arguments, and all call `finish`. Several may be live
    at once. ``ownership`` is "round_robin" (partition p belongs to rank ``p % size``) or
    "contiguous" (each rank owns a run). A partition's rows come out by source rank, and then in the
    order in which they were inserted.
    """

    ctx: Context
    """Internal: the context whose ranks take part."""

    def __init__(
        self, partitions: int, ownership: str = "round_robin", ctx: Context | None = None
    ) -> None:
        self._set_up(partitions, ownership, ctx)
        self.ctx.comm_runtime.progress.run(self._exchange.wait_until_open())

    @classmethod
    def open_async(
        cls, partitions: int, ownership: str = "round_robin", ctx: Context | None = None
    ) -> Pending[Self]:
        """Start making a `Shuffler`, which waits for the other ranks."""
        self = cls.__new__(cls)
        self._set_up(partitions, ownership, ctx)

        def steps() -> CallSteps[Self]:
            yield from self._exchange.wait_until_open()
            return self

        return self.ctx.comm_runtime.progress.start(steps())

    def _set_up(self, partitions: int, ownership: str, ctx: Context | None) -> None:
        self._partitions = whole_number("partitions", partitions, 1, MAX_PARTITIONS)
        if ownership not in OWNERSHIPS:
            raise ValueError(f"ownership must be 'round_robin' or 'contiguous', not {ownership!r}")
        self.ctx = resolve(ctx)
        self._runtime = self.ctx.runtime
        self._ownership = PartitionOwnership(self._partitions, self.ctx.size, ownership)
        self._own_buckets = self._ownership.buckets[self.ctx.rank]

        self._lock = threading.Lock()
        self._schema: pa.Schema | None = None
        self._range_indexes = RangeIndexBounds()
        self._unifier = DictionaryUnifier()
        self._finished = False
        self._closed = False
        self._completion_error: Exception | None = None
        self._extractor: PartitionExtractor | None = None

        members = self.ctx.process_group.members
        on_other_hosts = self.ctx.comm_runtime.remote_ranks
        remote_owners = {rank for rank, member in enumerate(members) if member in on_other_hosts}
        self._compressor = ChunkCompressor(self._runtime, remote_owners)
        self._exchange = ChunkExchange(self.ctx, f"Shuffler({self._partitions}, {ownership!r})")

    @property
    def partitions(self) -> int:
        """The number of partitions, on all ranks together."""
        return self._partitions

    @property
    def local_partitions(self) -> list[int]:
        """The partitions that this rank owns, in the order that is fastest to extract."""
        return list(self._own_buckets.partitions)

    @property
    def schema(self) -> pa.Schema | None:
        """The schema of the tables inserted here, or after `finish` on any rank.

        It is None if there were none.
        """
        return self._schema

    def owner(self, partition: int) -> int:
        """Return the rank that owns a partition."""
        return self._ownership.owner(self._check_partition(partition))

    def insert(self, table: Any, on: str | Sequence[str]) -> None:
        """Partition a table by the hash of its ``on`` columns, and start sending it.

        ``table`` is a `Table` or anything that `Table.from_arrow` takes, of any size. The shuffle
        keeps its own copy. This blocks only to let memory or the receivers catch up. If it fails
        part-way, the rows before that point stay inserted.
        """
        self._check_open()
        with self._runtime.recorder.phase("insert"):
            imported = self._import_table(table)
            keys = schemas.find_keys(imported.schema, imported.layout, on)
            self.note_schema(imported.schema)
            for batch in imported.batches:
                self._partition_and_send(batch, keys, self._ownership.route)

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
            # All the parts are checked before any is sent.
            checked = [
                (self._check_partition(partition), self._import_part(part))
                for partition, part in parts.items()
            ]
            for partition, part in checked:
                self._send_part(partition, part)

    def finish(self) -> None:
        """End this rank's inserts, and wait until all of its partitions have arrived.

        If another rank is first waiting for this one in a different call, this returns early, and
        `extract` or `close` does the waiting. So ranks may finish shuffles in different orders.
        """
        self._end_inserts()
        self._complete(may_return_early=True)

    def finish_async(self) -> Pending[None]:
        """Start a `finish`. Once it is done, `extract` waits for no other rank."""
        self._end_inserts()

        def steps() -> CallSteps[None]:
            yield from self._exchange.wait_until_complete()
            self._complete()

        return self.ctx.comm_runtime.progress.start(steps())

    def extract(self, partition: int, piece_size: int | str | None = None) -> Iterator[Any]:
        """Take a local partition out, once, as `Table` pieces and the buffers that were inserted.

        Pieces are joined up to ``piece_size``; none is larger than an eighth of the budget unless
        a single row is. A partition that got nothing gives one empty table, if the schema is known.
        Threads may extract different partitions at once.
        """
        partition = self._check_partition(partition)
        if partition not in self._own_buckets.partitions:
            raise KeyError(
                f"partition {partition} belongs to rank {self.owner(partition)}, not to rank "
                f"{self.ctx.rank}; extract those in local_partitions"
            )
        batch_bytes = self._runtime.batch_bytes
        if piece_size is None:
            piece_bytes = batch_bytes // 2
        else:
            piece_bytes = min(size_in_bytes(parse_size(piece_size), 8 * batch_bytes), batch_bytes)
        extractor = self._complete()
        assert extractor is not None
        return extractor.open(partition, piece_bytes)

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
        self, batch: RecordBatch, keys: tuple[int, ...] | FlatColumn, seed: int = 0
    ) -> None:
        """Internal: insert a batch for a query operator, which calls `note_schema` itself.

        ``keys`` are the numbers of the columns to hash, or a column with each row's partition. Such
        a column, or a ``seed`` for the hash, works only while each bucket is a single partition.
        """
        self._check_open()
        route = replace(self._ownership.route, seed=seed)
        if isinstance(keys, FlatColumn):
            # With 0 partitions the kernel hashes nothing, and reads each row's slot from ``keys``.
            route = replace(route, partitions=0)
        with self._runtime.recorder.phase("insert"):
            self._partition_and_send(batch, keys, route)

    def note_schema(self, schema: pa.Schema) -> None:
        """Internal: merge a table's schema into `schema`, or raise if they disagree."""
        with self._lock:
            known = schema if self._schema is None else self._schema
            self._schema = schemas.merge(known, schema, "the earlier tables", "this one")

    # Inserting

    def _check_open(self) -> None:
        if self._closed or self._finished:
            state = "closed" if self._closed else "finished"
            raise ValueError(f"this Shuffler is {state}, and takes no more data")
        self._exchange.check()

    def _check_partition(self, partition: int) -> int:
        number = whole_number("a partition", partition, -(1 << 63))
        if not 0 <= number < self._partitions:
            raise IndexError(
                f"there is no partition {number}; they are 0 to {self._partitions - 1}"
            )
        return number

    def _import_table(self, table: Any) -> ImportedTable:
        return self._range_indexes.examine(self._runtime, import_any(self._runtime, table), table)

    def _import_part(self, part: Any) -> ImportedTable | tuple[Array, ArrayDescription]:
        if is_tabular(part):
            imported = self._import_table(part)
            self.note_schema(imported.schema)
            return imported
        try:
            return arrays.flatten(part)
        except TypeError as error:
            raise TypeError(f"a part must be a table, an array or bytes-like: {error}") from None

    def _partition_and_send(
        self, batch: RecordBatch, keys: tuple[int, ...] | FlatColumn, route: PartitionRoute
    ) -> None:
        batch = self._unifier.apply(batch)
        chunks = partition_into_chunks(batch, keys, route, self._ownership.cuts)
        # Rebinding the name frees the plain chunks before the send, which may block.
        chunks = self._compressor.apply(batch.layout, chunks)
        self._exchange.send(chunks)

    def _send_part(
        self, partition: int, part: ImportedTable | tuple[Array, ArrayDescription]
    ) -> None:
        owner = self._ownership.owner(partition)
        bucket = self._ownership.buckets[owner].bucket_of(partition)
        if isinstance(part, ImportedTable):
            for batch in part.batches:
                packed = pack_batches([self._unifier.apply(batch)])
                chunk = ShuffleChunk.of_batch(packed, partition, bucket)
                self._exchange.send(self._compressor.apply(part.layout, [(owner, chunk)]))
        else:
            data, description = part
            buffer = buffer_access.copy_in(self._runtime, data)
            chunk = ShuffleChunk.of_opaque_value(buffer, description, partition, bucket)
            self._exchange.send([(owner, chunk)])

    # Finishing

    def _end_inserts(self) -> None:
        if not self._finished:
            self._check_open()
            summary = _InsertSummary(pickling.dumps(self._schema), self._range_indexes)
            self._exchange.end(pickle.dumps(summary))
            self._finished = True

    def _complete(self, *, may_return_early: bool = False) -> PartitionExtractor | None:
        """Wait until all chunks have arrived, and return the extractor.

        With ``may_return_early``, return None if another rank is waiting for this one in a
        different call.
        """
        if self._closed:
            raise ValueError("this Shuffler is closed")
        if not self._finished:
            raise ValueError("call finish() before extract()")
        with self._lock:
            if self._completion_error:
                raise self._completion_error
            if self._extractor is None:
                try:
                    with self._runtime.recorder.phase("finish"):
                        if arrived := self._exchange.complete(may_return_early=may_return_early):
                            self._extractor = self._make_extractor(*arrived)
                except Exception as error:
                    self._completion_error = error
                    raise
            return self._extractor

    def _make_extractor(
        self, chunks: list[ShuffleChunk], pickled_summaries: list[bytes]
    ) -> PartitionExtractor:
        summaries: list[_InsertSummary] = [pickle.loads(each) for each in pickled_summaries]
        check_range_indexes([summary.range_indexes for summary in summaries])
        self._schema = self._merge_schemas([summary.pickled_schema for summary in summaries])
        return PartitionExtractor(
            self.ctx, self._schema, self._partitions, self._own_buckets, chunks
        )

    def _merge_schemas(self, pickled_schemas: list[bytes]) -> pa.Schema | None:
        """Return the schema of all ranks' tables, or raise if they disagree."""
        own_pickle = pickled_schemas[self.ctx.rank]
        merged, first_rank = None, 0
        for rank, pickled in enumerate(pickled_schemas):
            # Use our own where it is the same: no serialised form keeps the names in a map type.
            schema = self._schema if pickled == own_pickle else pickle.loads(pickled)
            if schema is None:
                continue
            if merged is None:
                merged, first_rank = schema, rank
            else:
                names = f"rank {first_rank}'s tables", f"rank {rank}'s"
                merged = schemas.merge(merged, schema, *names)
        return merged

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        try:
            if self._finished and not (error or self._completion_error or self._extractor):
                self._complete()  # the others may still need what is queued here
        finally:
            self._closed = True
            self._exchange.abandon(error)
            self._unifier.clear()
            if self._extractor:
                self._extractor.close()
            self._runtime.memory.collect()
