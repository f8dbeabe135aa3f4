"""A result as a small pickle, and the buffers that its arrays and tables lie in."""

import io
import pickle
from collections.abc import Container, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
from distributed.protocol.cuda import cuda_deserialize

from spanmem.cluster.worker.results import tables, tensors
from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.array_layout import ArrayLayout, ArrayRegion, locate
from spanmem.cluster.worker.results.search import as_frame, cuda_serialiser
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Pin, Tier

KEPT_BYTES = 1024
"""A pickle up to this size stays in memory."""


@dataclass(frozen=True, slots=True)
class ResultPart:
    """An array whose first element is at ``offset``, or with no ``layout`` a table's buffer."""

    buffer: Buffer
    offset: int = 0
    layout: ArrayLayout | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else self.buffer.nbytes

    def home(self, compute: Tier) -> Tier:
        if not self.layout:
            return compute
        return Tier.DEVICE if self.layout.on_device else Tier.HOST


@dataclass(frozen=True)
class ResultPickle:
    """``pickled`` is the pickle, or the number of the part that holds it. ``out_of_band`` numbers
    the parts that are pickle's own buffers.
    """

    pickled: bytes | int
    out_of_band: tuple[int, ...]

    def load(self, pieces: Sequence[Any]) -> Any:
        """``pieces`` has an array for each part, or for a table's part its buffer."""
        pickled = self.pickled if isinstance(self.pickled, bytes) else pieces[self.pickled]
        loader = _ResultUnpickler(
            io.BytesIO(pickled), buffers=[pieces[i].data for i in self.out_of_band]
        )
        loader.pieces = pieces
        return loader.load()


@dataclass(frozen=True)
class FrozenResult:
    """``classes`` are those that pickled themselves, and so might fail to load."""

    skeleton: ResultPickle
    parts: tuple[ResultPart, ...]
    classes: frozenset[type] = frozenset()


def pack(value: object, allocations: AllocationIndex, unchanged: Container[Buffer]) -> FrozenResult:
    """Copies no array. Raises whatever pickling does."""
    file, parts = io.BytesIO(), _ResultParts(allocations, unchanged)
    _ResultPickler(file, parts).dump(value)
    pickled: bytes | int = file.getvalue()
    if file.tell() > KEPT_BYTES:
        pickled = parts.add_bytes(pickled)
    skeleton = ResultPickle(pickled, tuple(parts.out_of_band))
    return FrozenResult(skeleton, tuple(parts.found), frozenset(parts.classes))


class _ResultParts:
    def __init__(self, allocations: AllocationIndex, unchanged: Container[Buffer]) -> None:
        self.allocations, self._unchanged = allocations, unchanged
        self.found: list[ResultPart] = []
        self.out_of_band: list[int] = []
        self.classes: set[type] = set()
        self._holds: list[Pin[Block]] = []

    def add(self, part: ResultPart) -> int:
        self.found.append(part)
        return len(self.found) - 1

    def add_region(self, region: ArrayRegion) -> int:
        buffer, hold = self.allocations.adopt(region, self._unchanged)
        self._holds.append(hold)
        return self.add(ResultPart(buffer, region.address - hold.copy.address, region.layout))

    def add_bytes(self, data: Any) -> int:
        array = np.frombuffer(data, np.uint8)
        layout = ArrayLayout("numpy", False, array.dtype, 1, array.shape, (1,))
        return self.add(ResultPart(self.allocations.wrap_bytes(array), 0, layout))

    def keeps_in_band(self, data: pickle.PickleBuffer) -> bool:
        if region := locate(np.frombuffer(data.raw(), np.uint8), None):
            self.out_of_band.append(self.add_region(region))
        return region is None


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, parts: _ResultParts) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, parts.keeps_in_band)
        self._parts, self._runtime = parts, parts.allocations.runtime

    def reducer_override(self, value: Any) -> Any:
        runtime = self._runtime
        if type(value) is Buffer:
            return _piece, (self._parts.add(ResultPart(value)),)
        if tables.is_table(value, runtime):
            return tables.reduce(value)
        is_tensor = tensors.is_tensor(value)
        if made := tensors.reduce(value, self._array) if is_tensor else self._array(value):
            return made
        if runtime.gpu and (dump := cuda_serialiser(value)):
            header, frames = dump(value)
            frames = [as_frame(frame, runtime) for frame in frames]
            frames = [pickle.PickleBuffer(f) if isinstance(f, memoryview) else f for f in frames]
            return _deserialise, (type(value), header, frames)
        if not isinstance(value, type | FunctionType | BuiltinFunctionType | np.dtype):
            self._parts.classes.add(type(value))
        return super().reducer_override(value)

    def _array(self, value: object) -> tensors.Reduced | None:
        region = locate(value, self._runtime.gpu)
        return (_piece, (self._parts.add_region(region),)) if region else None


class _ResultUnpickler(pickle.Unpickler):
    pieces: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _piece.__name__):
            return self.pieces.__getitem__
        return super().find_class(module, name)


def _piece(number: int) -> None:
    raise TypeError("only Skeleton.load can read this pickle")


def _deserialise(kind: type, header: Any, frames: list[Any]) -> Any:
    return cuda_deserialize.dispatch(kind)(header, frames)
