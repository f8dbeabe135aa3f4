"""Compresses the chunks that may spill, or that leave the host, where that pays."""

import contextlib
from collections.abc import Container
from dataclasses import replace

import numpy as np

from spanmem.errors import OutOfMemory
from spanmem.runtime.runtime import Runtime
from spanmem.shuffle.chunk import START, ShuffleChunk
from spanmem.table.kernels import codec
from spanmem.table.kernels.codec.segments import Flags
from spanmem.table.layout import PhysicalLayout
from spanmem.table.pieces import PackedPieces

MIN_BATCH_BYTES = 256 << 10
"""The size below which a batch's chunks are not worth compressing."""
MIN_COLUMN_BUFFER_BYTES = 256
"""The same for a column buffer within one piece, on average."""
_BATCHES_PER_SAMPLE = 16


class ChunkCompressor:
    """Compresses the chunks of one shuffle. ``remote_owners`` are the owners on other hosts.

    A sample shows which column buffers compress well. That holds for the next few batches, so that
    random data costs next to nothing. Threads may share one: a stale choice is only less apt.
    """

    def __init__(self, runtime: Runtime, remote_owners: Container[int] = ()) -> None:
        self._runtime = runtime
        self._remote_owners = remote_owners
        self._compressible: dict[tuple[int, ...], Flags] = {}
        """The column buffers that the last sample chose, if any, by its chunks' ``code_widths``."""
        self._batches_until_sample = 0

    def apply(
        self, layout: PhysicalLayout, chunks: list[tuple[int, ShuffleChunk]]
    ) -> list[tuple[int, ShuffleChunk]]:
        """Return the chunks of one batch, each with its owner, with some of them compressed."""
        if not self._runtime.compress:
            return chunks
        may_spill = self._is_under_memory_pressure()
        chosen = {
            owner: chunk for owner, chunk in chunks if may_spill or owner in self._remote_owners
        }
        compressed = self._compress_if_worthwhile(layout, list(chosen.values()))
        by_owner = dict(zip(chosen, compressed, strict=True))
        return [(owner, by_owner.get(owner, chunk)) for owner, chunk in chunks]

    def _is_under_memory_pressure(self) -> bool:
        """Return whether so much memory is in use that chunks made now are likely to spill."""
        memory = self._runtime.memory
        pool = memory.pools[memory.compute_tier]
        pool.collect()
        return pool.busy_bytes() + pool.charged_bytes > pool.budget // 2

    def _compress_if_worthwhile(
        self, layout: PhysicalLayout, chunks: list[ShuffleChunk]
    ) -> list[ShuffleChunk]:
        """Return the chunks compressed, or as they are if that does not pay or there is no room."""
        nbytes = sum(chunk.buffer.nbytes for chunk in chunks)
        column_buffers = sum(len(chunk.pieces) * np.count_nonzero(chunk.widths) for chunk in chunks)
        if nbytes < max(MIN_BATCH_BYTES, column_buffers * MIN_COLUMN_BUFFER_BYTES):
            return chunks
        self._batches_until_sample -= 1
        if not self._compressible and self._batches_until_sample >= 0:
            return chunks
        with contextlib.suppress(OutOfMemory):
            return self._compress(layout, chunks, nbytes)
        return chunks

    def _compress(
        self, layout: PhysicalLayout, chunks: list[ShuffleChunk], nbytes: int
    ) -> list[ShuffleChunk]:
        runtime = self._runtime
        code_widths = chunks[0].code_widths
        plain = _pieces_of(runtime, layout.with_codes(code_widths), chunks)
        compressible = self._compressible.get(code_widths)
        if compressible is None or self._batches_until_sample < 0:
            compressible = codec.compressible_buffers(runtime, plain)
            self._compressible = {} if compressible is None else {code_widths: compressible}
            self._batches_until_sample = _BATCHES_PER_SAMPLE - 1
        if compressible is None:
            return chunks

        cuts = np.cumsum([0, *(len(chunk.pieces) for chunk in chunks)]).tolist()
        coded = codec.compress(runtime, plain, compressible, cuts)
        if not coded:
            self._batches_until_sample = 0  # the next batch is sampled afresh
            return chunks
        compressed = [
            _with_coded_pieces(chunk, coded, first_piece)
            for chunk, first_piece in zip(chunks, cuts[:-1], strict=True)
        ]
        runtime.recorder.add("compressed_from_bytes", nbytes)
        runtime.recorder.add("compressed_to_bytes", sum(each.buffer.nbytes for each in compressed))
        return compressed


def _pieces_of(
    runtime: Runtime, layout: PhysicalLayout, chunks: list[ShuffleChunk]
) -> PackedPieces:
    """Describe all the pieces of one batch's chunks, in order."""
    return PackedPieces(
        layout,
        buffers=[chunk.buffer for chunk in chunks for _ in range(len(chunk.pieces))],
        starts=np.concatenate([chunk.pieces[:, START] for chunk in chunks]).astype(np.int64),
        counts=np.concatenate([chunk.all_counts(runtime) for chunk in chunks]),
        widths=chunks[0].widths,
    )


def _with_coded_pieces(chunk: ShuffleChunk, coded: PackedPieces, first_piece: int) -> ShuffleChunk:
    """Return the compressed form of a chunk, whose pieces start at ``first_piece`` of ``coded``."""
    buffer = coded.buffers[first_piece]
    dtype = np.promote_types(chunk.pieces.dtype, np.min_scalar_type(buffer.nbytes))
    pieces = chunk.pieces.astype(dtype)
    pieces[:, START] = coded.starts[first_piece : first_piece + len(pieces)]
    return replace(chunk, buffer=buffer, pieces=pieces, bits=coded.bits, bases=coded.bases)
