"""Holds the chunks that a rank owns, by bucket, and hands out each partition's pieces."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.shuffle.chunk import BUCKET, PLAIN_BYTES, START, ShuffleChunk, partition_into_chunks
from spanmem.shuffle.compression import ChunkCompressor
from spanmem.shuffle.ownership import PartitionBuckets
from spanmem.table.layout import PhysicalLayout
from spanmem.table.ops.pack import concat_pieces
from spanmem.table.pieces import PLAIN, PackedPieces
from spanmem.table.record_batch import RecordBatch

_MAX_PIECES_PER_RUN = 1024  # bounds the table of copies that the concat kernel is given

PieceRun = list[tuple[ShuffleChunk, int]]
"""Consecutive pieces that become one batch, or one opaque value. Each is a chunk and an index."""


def first_chunk(run: PieceRun) -> ShuffleChunk:
    """Return a run's first chunk, which is like the others in all but its rows."""
    chunk, _ = run[0]
    return chunk


class PartitionBuffer:
    """The chunks of a finished shuffle, in the order in which their rows should come out.

    A chunk is freed when the last of its pieces has been taken.
    """

    def __init__(
        self,
        runtime: Runtime,
        layout: PhysicalLayout,
        total_partitions: int,
        buckets: PartitionBuckets,
        chunks: list[ShuffleChunk],
    ) -> None:
        self._runtime = runtime
        self._layout = layout
        self._total_partitions = total_partitions
        self._buckets = buckets
        self._chunks_by_bucket: list[list[ShuffleChunk]] = [[] for _ in range(len(buckets))]
        for chunk in chunks:
            for bucket in chunk.pieces[:, BUCKET].tolist():
                self._chunks_by_bucket[bucket].append(chunk)

        # These are for buckets of several partitions, which are sorted when the first is taken.
        self._lock = threading.Lock()
        self._sorted_buckets: dict[int, PartitionBuffer] = {}
        self._partitions_left = [len(buckets.partitions_in(each)) for each in range(len(buckets))]

    def take(self, partition: int, max_bytes: int) -> deque[PieceRun]:
        """Remove a partition, as runs of at most ``max_bytes`` or of a single piece.

        Call this once for each partition, or again if it raised.
        """
        bucket = self._buckets.bucket_of(partition)
        if self._buckets.per_bucket == 1:
            return deque(self._take_runs(bucket, max_bytes))
        with self._lock:
            if bucket not in self._sorted_buckets:
                self._sorted_buckets[bucket] = self._sort_bucket(bucket)
            runs = self._sorted_buckets[bucket].take(partition, max_bytes)
            self._partitions_left[bucket] -= 1
            if not self._partitions_left[bucket]:
                del self._sorted_buckets[bucket]
        return runs

    def concat(self, run: PieceRun) -> RecordBatch:
        """Join a run's pieces into one batch, reading each from the tier where it lies."""
        chunks = [chunk for chunk, _ in run]
        counts = [chunk.counts_of(self._runtime, piece) for chunk, piece in run]
        pieces = PackedPieces(
            self._layout.with_codes(chunks[0].code_widths),
            buffers=[chunk.buffer for chunk in chunks],
            starts=np.array([chunk.pieces[piece, START] for chunk, piece in run], np.int64),
            counts=np.array(counts, np.int64),
            widths=np.array([chunk.widths for chunk in chunks]),
        )
        if any(chunk.bits is not None for chunk in chunks):
            plain = np.full(pieces.widths.shape[1], PLAIN)
            bits = np.array([plain if chunk.bits is None else chunk.bits for chunk in chunks])
            bases = np.array([plain if chunk.bits is None else chunk.bases for chunk in chunks])
            pieces = replace(pieces, bits=bits, bases=bases)
        return concat_pieces(self._runtime, pieces, chunks[0].dictionaries)

    def _take_runs(self, bucket: int, max_bytes: int) -> Iterator[PieceRun]:
        chunks = self._chunks_by_bucket[bucket]
        self._chunks_by_bucket[bucket] = []
        for _, joinable in groupby(chunks, self._concat_key):
            run = PieceRun()
            run_bytes = 0
            for chunk in joinable:
                piece = int(chunk.pieces[:, BUCKET].searchsorted(bucket))
                nbytes = int(chunk.pieces[piece, PLAIN_BYTES])
                if run and (run_bytes + nbytes > max_bytes or len(run) == _MAX_PIECES_PER_RUN):
                    yield run
                    run = PieceRun()
                    run_bytes = 0
                run.append((chunk, piece))
                run_bytes += nbytes
            yield run

    def _concat_key(self, chunk: ShuffleChunk) -> object:
        """Return a key that is equal for chunks whose pieces may be joined."""
        if chunk.opaque or not self._layout.can_concat:
            return id(chunk)
        will_be_sorted = self._buckets.per_bucket > 1
        return chunk.code_widths, chunk.dictionaries, chunk.routing if will_be_sorted else None

    def _sort_bucket(self, bucket: int) -> "PartitionBuffer":
        """Partition a bucket of several partitions into finer buckets, as spillable chunks."""
        finer = PartitionBuckets.within(self._buckets.partitions_in(bucket))
        route = finer.route(self._total_partitions)
        compressor = ChunkCompressor(self._runtime)
        original_chunks = self._chunks_by_bucket[bucket]
        chunks = []
        try:
            for run in self._take_runs(bucket, self._runtime.batch_bytes):
                if keys := first_chunk(run).routing.keys:
                    plain = partition_into_chunks(self.concat(run), keys, route, (0, len(finer)))
                    chunks += [chunk for _, chunk in compressor.apply(self._layout, plain)]
                else:
                    chunks += [_moved_to_bucket(chunk, finer) for chunk, _ in run]
        except BaseException:
            # The bucket's other partitions must lose no row.
            self._chunks_by_bucket[bucket] = original_chunks
            raise
        return PartitionBuffer(self._runtime, self._layout, self._total_partitions, finer, chunks)


def _moved_to_bucket(chunk: ShuffleChunk, buckets: PartitionBuckets) -> ShuffleChunk:
    """Renumber the bucket of a chunk that is all for one partition. No row moves."""
    pieces = chunk.pieces.copy()
    pieces[:, BUCKET] = buckets.bucket_of(chunk.routing.partition)
    return replace(chunk, pieces=pieces)
