"""Decides which parcels to compress: those that may spill, or that leave the host."""

import contextlib
from collections.abc import Container
from dataclasses import replace

import numpy as np

from spanmem.errors import OutOfMemory
from spanmem.runtime.runtime import Runtime
from spanmem.shuffle.chunk import ShuffleChunk
from spanmem.table.kernels import codec
from spanmem.table.kernels.codec.segments import Flags
from spanmem.table.layout import PhysicalLayout
from spanmem.table.pieces import PackedPieces

LEAST_BYTES = 256 << 10
LEAST_STRIP_BYTES = 256  # on average, in a piece
_BATCHES_A_SAMPLE = 16


class ChunkCompressor:
    """For one shuffle. What a sample says holds for the next few batches, so that random data
    costs next to nothing. Threads may share it: a stale choice is only less apt.
    """

    def __init__(self, runtime: Runtime, far: Container[int] = ()) -> None:
        """``far`` are the owners on other hosts."""
        self._runtime, self._far = runtime, far
        self._strips: Flags | None = None
        self._batches_left = 0

    def apply(
        self, form: PhysicalLayout, parcels: list[tuple[int, ShuffleChunk]]
    ) -> list[tuple[int, ShuffleChunk]]:
        """Takes and gives the parcels of one batch, with their owners."""
        if not self._runtime.compress:
            return parcels
        pressed = self._is_pressed()
        chosen = {owner: parcel for owner, parcel in parcels if pressed or owner in self._far}
        chosen = dict(zip(chosen, self._attempt(form, list(chosen.values())), strict=True))
        return [(owner, chosen.get(owner, parcel)) for owner, parcel in parcels]

    def _is_pressed(self) -> bool:
        """Whether so much is in use that parcels made now are likely to spill."""
        pool = self._runtime.memory.pools[self._runtime.memory.compute_tier]
        pool.collect()
        return pool.busy_bytes() + pool.charged_bytes > pool.budget // 2

    def _attempt(self, form: PhysicalLayout, parcels: list[ShuffleChunk]) -> list[ShuffleChunk]:
        """They stay as they are where it does not pay, or there is no room."""
        nbytes = sum(parcel.buffer.nbytes for parcel in parcels)
        count = sum(len(p.pieces) * np.count_nonzero(p.widths) for p in parcels)
        if nbytes < max(LEAST_BYTES, count * LEAST_STRIP_BYTES):
            return parcels
        self._batches_left -= 1
        if self._strips is None and self._batches_left >= 0:
            return parcels
        with contextlib.suppress(OutOfMemory):
            return self._compressed(form, parcels, nbytes)
        return parcels

    def _compressed(
        self, form: PhysicalLayout, parcels: list[ShuffleChunk], nbytes: int
    ) -> list[ShuffleChunk]:
        runtime, cuts = self._runtime, np.cumsum([0, *(len(p.pieces) for p in parcels)]).tolist()
        pieces = PackedPieces(
            form,
            [parcel.buffer for parcel in parcels for _ in range(len(parcel.pieces))],
            np.concatenate([parcel.pieces[:, 1] for parcel in parcels]).astype(np.int64),
            np.concatenate([parcel.all_counts(runtime) for parcel in parcels]),
            parcels[0].widths,
        )
        strips = self._strips
        if strips is None or self._batches_left < 0:
            strips = self._strips = codec.compressible_buffers(runtime, pieces)
            self._batches_left = _BATCHES_A_SAMPLE - 1
        if strips is None:
            return parcels
        if not (coded := codec.compress(runtime, pieces, strips, cuts)):
            self._batches_left = 0  # the next batch is sampled afresh
            return parcels
        found = []
        for parcel, first in zip(parcels, cuts, strict=False):
            buffer = coded.buffers[first]
            table = parcel.pieces.astype(
                np.promote_types(parcel.pieces.dtype, np.min_scalar_type(buffer.nbytes))
            )
            table[:, 1] = coded.starts[first : first + len(table)]
            found.append(
                replace(parcel, buffer=buffer, pieces=table, bits=coded.bits, bases=coded.bases)
            )
        runtime.recorder.add("compressed_from_bytes", nbytes)
        runtime.recorder.add("compressed_to_bytes", sum(parcel.buffer.nbytes for parcel in found))
        return found
