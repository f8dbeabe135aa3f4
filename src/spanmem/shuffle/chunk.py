"""The shuffle chunk: what one inserted batch leaves for one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanmem.comm import pickling
from spanmem.device.arrays import ArrayDescription
from spanmem.memory.buffer import Buffer
from spanmem.memory.packed import PackedBuffers
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import codec
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.layout import Ints
from spanmem.table.ops.partition import partition_batch
from spanmem.table.record_batch import RecordBatch, intern_dictionary

# The columns of `ShuffleChunk.pieces`.
BUCKET = 0
START = 1
PLAIN_BYTES = 2

_EMPTY = np.zeros(0, np.int64)
_MAX_INLINE_COUNTS = 512


@dataclass(frozen=True)
class ChunkRouting:
    """How a chunk's rows find their partition: by the hash of ``keys``, or all to ``partition``."""

    keys: tuple[int, ...] = ()
    partition: int = -1


@dataclass(frozen=True, eq=False)
class ShuffleChunk:
    """One spillable buffer of packed pieces, with a table of them; or else one opaque value."""

    buffer: Buffer
    routing: ChunkRouting
    pieces: NDArray[Any]
    """A row for each piece, by bucket: its `BUCKET`, `START` in the buffer, and `PLAIN_BYTES`.

    The last is its size before compression, with room for its coded text to be decoded.
    """
    counts: NDArray[Any] | Buffer
    """A row of level counts for each piece. A wide table's are so many that they must spill too."""
    widths: Ints
    dictionaries: tuple[RecordBatch, ...] = ()
    code_widths: tuple[int, ...] = ()
    """Says which columns are coded text, as in `PhysicalLayout`."""
    opaque: ArrayDescription | None = None
    """Describes the array or the bytes that the buffer holds, if it does not hold rows."""
    serial: int = 0
    """The chunk's place among those that its source sent to its owner."""
    bits: Ints | None = None
    """With ``bases``, how a compressed chunk is coded. See `PackedPieces`."""
    bases: Ints | None = None

    @classmethod
    def of_batch(cls, batch: RecordBatch, partition: int, bucket: int) -> "ShuffleChunk":
        """Make a chunk of one piece from a batch that is packed into a single buffer."""
        (buffer,) = batch.buffers
        return cls(
            buffer=buffer,
            routing=ChunkRouting(partition=partition),
            pieces=np.array([[bucket, 0, buffer.nbytes + batch.rows * _decoded_row_bytes(batch)]]),
            counts=batch.counts[None],
            widths=batch.widths,
            dictionaries=batch.dictionaries,
            code_widths=batch.layout.code_widths,
        )

    @classmethod
    def of_opaque_value(
        cls, buffer: Buffer, description: ArrayDescription, partition: int, bucket: int
    ) -> "ShuffleChunk":
        return cls(
            buffer=buffer,
            routing=ChunkRouting(partition=partition),
            pieces=np.array([[bucket, 0, buffer.nbytes]]),
            counts=_EMPTY,
            widths=_EMPTY,
            opaque=description,
        )

    def counts_of(self, runtime: Runtime, piece: int) -> NDArray[Any]:
        """Return one piece's level counts, reading only those if they have spilled."""
        if not isinstance(self.counts, Buffer):
            return self.counts[piece, :]
        row_bytes = self.counts.nbytes // len(self.pieces)
        return _read_counts(runtime, self.counts, piece * row_bytes, row_bytes)

    def all_counts(self, runtime: Runtime) -> NDArray[Any]:
        if not isinstance(self.counts, Buffer):
            return self.counts
        counts = _read_counts(runtime, self.counts, 0, self.counts.nbytes)
        return counts.reshape(len(self.pieces), -1)

    def pack(self) -> PackedBuffers:
        """Return the chunk as a payload to send. No buffer is copied."""
        buffers: list[Buffer] = []

        def set_buffer_aside(value: object) -> pickling.Reduced | None:
            if not isinstance(value, Buffer):
                return None
            buffers.append(value)
            return pickling.by_reference(len(buffers) - 1)

        header = pickling.dumps(self, set_buffer_aside)
        codec_name = "none" if self.bits is None else codec.NAME
        return PackedBuffers(header, tuple(buffers), codec_name)

    @staticmethod
    def unpack(runtime: Runtime, packed: PackedBuffers) -> "ShuffleChunk":
        chunk: ShuffleChunk = pickling.loads(packed.header, packed.buffers.__getitem__)
        dictionaries = tuple(intern_dictionary(runtime, each) for each in chunk.dictionaries)
        return replace(chunk, dictionaries=dictionaries)


def partition_into_chunks(
    batch: RecordBatch,
    keys: tuple[int, ...] | FlatColumn,
    route: PartitionRoute,
    cuts: Sequence[int],
) -> list[tuple[int, ShuffleChunk]]:
    """Partition a batch into the route's slots, and make chunk i of the slots ``cuts[i:i + 2]``.

    Return each chunk that got rows, with its i. A chunk's buckets count from its first slot.
    """
    output = partition_batch(batch, keys, route, cuts)
    routing = ChunkRouting(keys=keys if isinstance(keys, tuple) else ())
    bounds = output.bounds
    plain_bytes = np.diff(bounds) + output.counts[:, 0] * _decoded_row_bytes(batch)
    all_pieces = np.column_stack([np.arange(route.slots), bounds[:-1], plain_bytes])
    chunks = []
    for index, buffer in enumerate(output.buffers):
        if buffer is None:
            continue
        first_slot, end_slot = cuts[index], cuts[index + 1]
        filled_slots = first_slot + np.flatnonzero(all_pieces[first_slot:end_slot, PLAIN_BYTES])
        pieces = all_pieces[filled_slots]
        pieces[:, BUCKET] -= first_slot
        pieces[:, START] -= bounds[first_slot]
        chunk = ShuffleChunk(
            buffer=buffer,
            routing=routing,
            pieces=pieces.astype(np.min_scalar_type(pieces.max())),
            counts=_spillable_if_many(batch.runtime, output.counts[filled_slots]),
            widths=batch.widths,
            dictionaries=batch.dictionaries,
            code_widths=batch.layout.code_widths,
        )
        chunks.append((index, chunk))
    return chunks


def _decoded_row_bytes(batch: RecordBatch) -> int:
    return sum(dictionary.decoded_row_bytes for dictionary in batch.dictionaries)


def _spillable_if_many(runtime: Runtime, counts: Ints) -> Ints | Buffer:
    if counts.size <= _MAX_INLINE_COUNTS:
        return counts
    return buffer_access.copy_in(runtime, counts.reshape(-1).view(np.uint8))


def _read_counts(runtime: Runtime, counts: Buffer, offset: int, nbytes: int) -> Ints:
    raw = np.empty(nbytes, np.uint8)
    buffer_access.read_into(runtime, runtime.memory.pin_in_place(counts), offset, raw)
    return raw.view(np.int64)
