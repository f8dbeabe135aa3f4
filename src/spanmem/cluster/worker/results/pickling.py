"""Freezes a result into a small pickle, and the buffers that its arrays and tables lie in."""

import pickle
from collections.abc import Container, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
from distributed.protocol.cuda import cuda_deserialize

from spanmem.cluster.worker.results import tables, tensors
from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.array_layout import ArrayLayout, ArrayRegion, locate
from spanmem.cluster.worker.results.search import as_frame, cuda_serialiser
from spanmem.comm import pickling
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Pin, Tier

INLINE_PICKLE_BYTES = 1024
"""A pickle up to this size stays in memory. A larger one becomes a part, which can spill."""


@dataclass(frozen=True, slots=True)
class ResultPart:
    """An array whose first element is at ``offset`` in a buffer.

    With no ``layout``, it is instead a whole buffer of a table.
    """

    buffer: Buffer
    offset: int = 0
    layout: ArrayLayout | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else self.buffer.nbytes

    def home(self, compute_tier: Tier) -> Tier:
        """Return the tier in which tasks use this part."""
        if not self.layout:
            return compute_tier
        return Tier.DEVICE if self.layout.on_device else Tier.HOST


@dataclass(frozen=True)
class ResultPickle:
    """The pickle of a result, which refers to the result's parts by their numbers."""

    data: bytes | int
    """The pickle, or the number of the part that holds it."""
    out_of_band: tuple[int, ...]
    """The numbers of the parts that are pickle's own out-of-band buffers, in order."""

    def load(self, values: Sequence[Any]) -> Any:
        """Rebuild the result. ``values`` has each part's array, or for a table's, its buffer."""
        data = self.data if isinstance(self.data, bytes) else values[self.data].data
        out_of_band = [values[number].data for number in self.out_of_band]
        return pickling.loads(data, values.__getitem__, out_of_band)


@dataclass(frozen=True)
class FrozenResult:
    """A result that pins no memory, so that its parts' buffers may spill."""

    pickle: ResultPickle
    parts: tuple[ResultPart, ...]
    classes: frozenset[type] = frozenset()
    """The classes that pickled themselves, and so might fail to load."""


def freeze(
    value: object, allocations: AllocationIndex, unchanged: Container[Buffer]
) -> FrozenResult:
    """Pickle a value without copying any array. This raises whatever pickling does.

    For ``unchanged``, see `AllocationIndex.adopt`.
    """
    collector = _PartCollector(allocations, unchanged)
    pickled = pickling.dumps(value, collector.reduce, keep_in_band=collector.keep_in_band)
    data = pickled if len(pickled) <= INLINE_PICKLE_BYTES else collector.add_bytes(pickled)
    return FrozenResult(
        pickle=ResultPickle(data, tuple(collector.out_of_band)),
        parts=tuple(collector.parts),
        classes=frozenset(collector.classes),
    )


class _PartCollector:
    """The pickler's hooks for one result. They set its arrays and buffers aside as parts."""

    def __init__(self, allocations: AllocationIndex, unchanged: Container[Buffer]) -> None:
        self.parts: list[ResultPart] = []
        self.out_of_band: list[int] = []
        self.classes: set[type] = set()
        self._allocations = allocations
        self._runtime = allocations.runtime
        self._unchanged = unchanged
        self._pins: list[Pin[MemoryBlock]] = []  # so that no buffer moves until the pickle is done

    def reduce(self, value: Any) -> pickling.Reduced | None:
        """Say how to pickle an object, or return None to have it pickled as usual."""
        runtime = self._runtime
        if type(value) is Buffer:
            return pickling.by_reference(self._add(ResultPart(value)))
        if tables.is_table(value, runtime):
            return tables.reduce(value)
        if tensors.is_tensor(value):
            reduced = tensors.reduce(value, self._reduce_array)
        else:
            reduced = self._reduce_array(value)
        if reduced:
            return reduced
        if runtime.gpu and (serialise := cuda_serialiser(value)):
            header, frames = serialise(value)
            return _cuda_deserialise, (type(value), header, list(map(self._picklable, frames)))
        if not isinstance(value, type | FunctionType | BuiltinFunctionType | np.dtype):
            self.classes.add(type(value))
        return None

    def keep_in_band(self, data: pickle.PickleBuffer) -> bool:
        """Set aside memory that Arrow or pandas exports, unless it is small."""
        region = locate(np.frombuffer(data.raw(), np.uint8), None)
        if region:
            self.out_of_band.append(self._add_region(region))
        return region is None

    def add_bytes(self, data: bytes) -> int:
        """Make some bytes a part, and return its number."""
        array = np.frombuffer(data, np.uint8)
        layout = ArrayLayout(
            library="numpy",
            on_device=False,
            dtype=array.dtype,
            itemsize=1,
            shape=array.shape,
            strides=(1,),
        )
        return self._add(ResultPart(self._allocations.wrap_bytes(array), 0, layout))

    def _reduce_array(self, value: object) -> pickling.Reduced | None:
        region = locate(value, self._runtime.gpu)
        return pickling.by_reference(self._add_region(region)) if region else None

    def _picklable(self, serialised_frame: Any) -> Any:
        frame = as_frame(serialised_frame, self._runtime)
        return pickle.PickleBuffer(frame) if isinstance(frame, memoryview) else frame

    def _add_region(self, region: ArrayRegion) -> int:
        buffer, pin = self._allocations.adopt(region, self._unchanged)
        self._pins.append(pin)
        return self._add(ResultPart(buffer, region.address - pin.copy.address, region.layout))

    def _add(self, part: ResultPart) -> int:
        self.parts.append(part)
        return len(self.parts) - 1


def _cuda_deserialise(kind: type, header: Any, frames: list[Any]) -> Any:
    return cuda_deserialize.dispatch(kind)(header, frames)
