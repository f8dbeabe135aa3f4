"""The parcels that a rank owns, by bucket, and how a partition is taken off them."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.shuffle.chunk import ShuffleChunk, partition_into_chunks
from spanmem.shuffle.compression import ChunkCompressor
from spanmem.shuffle.ownership import PartitionBuckets
from spanmem.table.batch_data import BatchData
from spanmem.table.layout import PhysicalLayout
from spanmem.table.ops.pack import concat_pieces
from spanmem.table.pieces import PLAIN, PackedPieces

_MOST_PIECES = 1024  # in one run, which bounds the table of copies

PieceRun = list[tuple[ShuffleChunk, int]]
"""Neighbouring pieces that become one batch, as parcels and rows in them; or one opaque value."""


class PartitionBuffer:
    """``parcels`` are in the order in which their rows should come out.

    A parcel is freed when the last of its pieces has been taken.
    """

    def __init__(
        self,
        runtime: Runtime,
        form: PhysicalLayout,
        total: int,
        buckets: PartitionBuckets,
        parcels: list[ShuffleChunk],
    ) -> None:
        self._runtime, self._form, self._total, self._buckets = runtime, form, total, buckets
        self._parcels: list[list[ShuffleChunk]] = [[] for _ in range(len(buckets))]
        for parcel in parcels:
            for bucket in parcel.pieces[:, 0].tolist():
                self._parcels[bucket].append(parcel)
        self._finer: dict[int, PartitionBuffer] = {}
        self._untaken = [len(buckets.members(bucket)) for bucket in range(len(buckets))]
        self._lock = threading.Lock()

    def take(self, partition: int, most_bytes: int) -> deque[PieceRun]:
        """A partition's runs, each within ``most_bytes`` unless it is a single piece.

        Call it once, or again if it raised.
        """
        bucket = self._buckets.of(partition)
        if self._buckets.span == 1:
            return deque(self._runs(bucket, most_bytes))
        with self._lock:
            if bucket not in self._finer:
                self._finer[bucket] = self._refine(bucket)
            runs = self._finer[bucket].take(partition, most_bytes)
            self._untaken[bucket] -= 1
            if not self._untaken[bucket]:
                del self._finer[bucket]
        return runs

    def gather(self, run: PieceRun) -> BatchData:
        starts = np.array([parcel.pieces[row, 1] for parcel, row in run], np.int64)
        counts = np.array([parcel.counts_of(self._runtime, row) for parcel, row in run], np.int64)
        widths = np.array([parcel.widths for parcel, _ in run])
        buffers = [parcel.buffer for parcel, _ in run]
        pieces = PackedPieces(self._form, buffers, starts, counts, widths)
        if any(parcel.bits is not None for parcel, _ in run):
            plain = np.full(widths.shape[1], PLAIN)
            frames = [(plain, plain) if p.bits is None else (p.bits, p.bases) for p, _ in run]
            bits, bases = np.array(frames).swapaxes(0, 1)
            pieces = replace(pieces, bits=bits, bases=bases)
        return concat_pieces(self._runtime, pieces, run[0][0].dictionaries)

    def _runs(self, bucket: int, most_bytes: int) -> Iterator[PieceRun]:
        parcels, self._parcels[bucket] = self._parcels[bucket], []

        def alike(parcel: ShuffleChunk) -> object:
            if parcel.kind or not self._form.can_concat:
                return id(parcel)
            return parcel.dictionaries, self._buckets.span > 1 and parcel.address

        for _, neighbours in groupby(parcels, alike):
            run, size = PieceRun(), 0
            for parcel in neighbours:
                row = int(parcel.pieces[:, 0].searchsorted(bucket))
                nbytes = int(parcel.pieces[row, 2])
                if run and (size + nbytes > most_bytes or len(run) == _MOST_PIECES):
                    yield run
                    run, size = PieceRun(), 0
                run.append((parcel, row))
                size += nbytes
            yield run

    def _refine(self, bucket: int) -> "PartitionBuffer":
        """Sort a bucket of several partitions into finer buckets, through spillable parcels."""
        finer = PartitionBuckets.within(self._buckets.members(bucket))
        route, kept, parcels = finer.route(self._total), self._parcels[bucket], []
        compressor = ChunkCompressor(self._runtime)
        try:
            for run in self._runs(bucket, self._runtime.batch_bytes):
                if keys := run[0][0].address.keys:
                    parts = partition_into_chunks(
                        self._runtime, self._form, self.gather(run), keys, route, (0, len(finer))
                    )
                    parcels += [parcel for _, parcel in compressor.apply(self._form, parts)]
                    continue
                for parcel, _ in run:
                    pieces = parcel.pieces.copy()
                    pieces[:, 0] = finer.of(parcel.address.partition)
                    parcels.append(replace(parcel, pieces=pieces))
        except BaseException:
            self._parcels[bucket] = kept  # so that the bucket's other partitions lose no row
            raise
        return PartitionBuffer(self._runtime, self._form, self._total, finer, parcels)
