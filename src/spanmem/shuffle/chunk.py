"""What one insert leaves for one rank."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spanmem.device.arrays import ArrayDescription
from spanmem.memory.buffer import Buffer
from spanmem.memory.packed import PackedBuffers
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table.batch_data import BatchData, intern_dictionary
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import codec
from spanmem.table.kernels.partition import partition
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.layout import Ints, PhysicalLayout

_NONE = np.zeros(0, np.int64)
_MOST_LOOSE_COUNTS = 512


@dataclass(frozen=True)
class ChunkRouting:
    """Rows go where their ``keys`` hash to, or else to ``partition``."""

    keys: tuple[int, ...] = ()
    partition: int = -1


@dataclass(frozen=True, eq=False)
class ShuffleChunk:
    """A buffer of packed pieces, or if ``kind`` is set of one opaque value.

    ``pieces`` has a row for each: its bucket, its start and its plain bytes. ``counts`` has its
    level counts, and for a wide table is large enough that it must be spillable too.
    ``serial`` is the parcel's place among those that its source sent to its owner.
    A compressed parcel has the ``bits`` and ``bases`` of `Pieces`.
    """

    buffer: Buffer
    address: ChunkRouting
    pieces: NDArray[Any]
    counts: NDArray[Any] | Buffer
    widths: Ints
    dictionaries: tuple[BatchData, ...] = ()
    kind: ArrayDescription | None = None
    serial: int = 0
    bits: Ints | None = None
    bases: Ints | None = None

    @classmethod
    def of_batch(cls, batch: BatchData, partition: int, bucket: int) -> "ShuffleChunk":
        """``batch`` is packed."""
        (buffer,) = batch.buffers
        pieces = np.array([[bucket, 0, buffer.nbytes]])
        return cls(
            buffer,
            ChunkRouting((), partition),
            pieces,
            batch.counts[None],
            batch.widths,
            batch.dictionaries,
        )

    @classmethod
    def of_value(
        cls, buffer: Buffer, kind: ArrayDescription, partition: int, bucket: int
    ) -> "ShuffleChunk":
        pieces = np.array([[bucket, 0, buffer.nbytes]])
        return cls(buffer, ChunkRouting((), partition), pieces, _NONE, _NONE, kind=kind)

    def counts_of(self, runtime: Runtime, row: int) -> NDArray[Any]:
        if not isinstance(self.counts, Buffer):
            return self.counts[row, :]
        found = np.empty(self.counts.nbytes // len(self.pieces), np.uint8)
        buffer_access.read_into(
            runtime, runtime.memory.pin_in_place(self.counts), row * found.nbytes, found
        )
        return found.view(np.int64)

    def all_counts(self, runtime: Runtime) -> NDArray[Any]:
        if not isinstance(self.counts, Buffer):
            return self.counts
        found = np.empty(self.counts.nbytes, np.uint8)
        buffer_access.read_into(runtime, runtime.memory.pin_in_place(self.counts), 0, found)
        return found.view(np.int64).reshape(len(self.pieces), -1)

    def pack(self) -> PackedBuffers:
        header = io.BytesIO()
        packer = _Packer(header)
        packer.dump(self)
        name = "none" if self.bits is None else codec.NAME
        return PackedBuffers(header.getvalue(), tuple(packer.buffers), name)

    @staticmethod
    def unpack(runtime: Runtime, packed: PackedBuffers) -> "ShuffleChunk":
        parcel: ShuffleChunk = _Unpacker(packed).load()
        return replace(
            parcel, dictionaries=tuple(intern_dictionary(runtime, d) for d in parcel.dictionaries)
        )


class _Packer(pickle.Pickler):
    def __init__(self, header: io.BytesIO) -> None:
        super().__init__(header, pickle.HIGHEST_PROTOCOL)
        self.buffers: list[Buffer] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Buffer):
            return None
        self.buffers.append(value)
        return len(self.buffers) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: PackedBuffers) -> None:
        super().__init__(io.BytesIO(packed.header))
        self._buffers = packed.buffers

    def persistent_load(self, number: Any) -> Buffer:
        return self._buffers[int(number)]


def partition_into_chunks(
    runtime: Runtime,
    form: PhysicalLayout,
    batch: BatchData,
    keys: tuple[int, ...] | FlatColumn,
    route: PartitionRoute,
    cuts: Sequence[int],
) -> list[tuple[int, ShuffleChunk]]:
    """Partition a batch. Gives the number and the parcel of each run of slots that got rows."""
    parted = partition(runtime, form, batch, keys, route, cuts)
    bounds, parcels = parted.bounds, []
    address = ChunkRouting(keys if isinstance(keys, tuple) else ())
    table = np.column_stack([np.arange(route.slots), bounds[:-1], np.diff(bounds)])
    for index, buffer in enumerate(parted.buffers):
        if buffer is None:
            continue
        first, end = cuts[index], cuts[index + 1]
        filled = first + np.flatnonzero(table[first:end, 2])
        pieces = (table[filled] - (first, bounds[first], 0)).astype(
            np.min_scalar_type(buffer.nbytes)
        )
        counts: NDArray[Any] | Buffer = parted.counts[filled]
        if len(filled) * form.level_count > _MOST_LOOSE_COUNTS:
            counts = buffer_access.copy_in(
                runtime, parted.counts[filled].reshape(-1).view(np.uint8)
            )
        parcel = ShuffleChunk(buffer, address, pieces, counts, batch.widths, batch.dictionaries)
        parcels.append((index, parcel))
    return parcels
