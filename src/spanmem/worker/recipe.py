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

from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Hold, Tier
from spanmem.worker import tables, tensors
from spanmem.worker.allocations import Allocations
from spanmem.worker.layout import Layout, Region, locate
from spanmem.worker.survey import as_frame, cuda_serialiser

KEPT_BYTES = 1024
"""A pickle up to this size stays in memory."""


@dataclass(frozen=True, slots=True)
class Part:
    """An array whose first element is at ``offset``, or with no ``layout`` a table's buffer."""

    buffer: Buffer
    offset: int = 0
    layout: Layout | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else self.buffer.nbytes

    def home(self, compute: Tier) -> Tier:
        if not self.layout:
            return compute
        return Tier.DEVICE if self.layout.on_device else Tier.HOST


@dataclass(frozen=True)
class Skeleton:
    """``pickled`` is the pickle, or the number of the part that holds it. ``out_of_band`` numbers
    the parts that are pickle's own buffers.
    """

    pickled: bytes | int
    out_of_band: tuple[int, ...]

    def load(self, pieces: Sequence[Any]) -> Any:
        """``pieces`` has an array for each part, or for a table's part its buffer."""
        pickled = self.pickled if isinstance(self.pickled, bytes) else pieces[self.pickled]
        loader = _Loader(io.BytesIO(pickled), buffers=[pieces[i].data for i in self.out_of_band])
        loader.pieces = pieces
        return loader.load()


@dataclass(frozen=True)
class Recipe:
    """``classes`` are those that pickled themselves, and so might fail to load."""

    skeleton: Skeleton
    parts: tuple[Part, ...]
    classes: frozenset[type] = frozenset()


def pack(value: object, allocations: Allocations, unchanged: Container[Buffer]) -> Recipe:
    """Copies no array. Raises whatever pickling does."""
    file, parts = io.BytesIO(), _Parts(allocations, unchanged)
    _Packer(file, parts).dump(value)
    pickled: bytes | int = file.getvalue()
    if file.tell() > KEPT_BYTES:
        pickled = parts.add_bytes(pickled)
    skeleton = Skeleton(pickled, tuple(parts.out_of_band))
    return Recipe(skeleton, tuple(parts.found), frozenset(parts.classes))


class _Parts:
    def __init__(self, allocations: Allocations, unchanged: Container[Buffer]) -> None:
        self.allocations, self._unchanged = allocations, unchanged
        self.found: list[Part] = []
        self.out_of_band: list[int] = []
        self.classes: set[type] = set()
        self._holds: list[Hold[Block]] = []

    def add(self, part: Part) -> int:
        self.found.append(part)
        return len(self.found) - 1

    def add_region(self, region: Region) -> int:
        buffer, hold = self.allocations.adopt(region, self._unchanged)
        self._holds.append(hold)
        return self.add(Part(buffer, region.address - hold.copy.address, region.layout))

    def add_bytes(self, data: Any) -> int:
        array = np.frombuffer(data, np.uint8)
        layout = Layout("numpy", False, array.dtype, 1, array.shape, (1,))
        return self.add(Part(self.allocations.wrap_bytes(array), 0, layout))

    def keeps_in_band(self, data: pickle.PickleBuffer) -> bool:
        if region := locate(np.frombuffer(data.raw(), np.uint8), None):
            self.out_of_band.append(self.add_region(region))
        return region is None


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, parts: _Parts) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, parts.keeps_in_band)
        self._parts, self._memory = parts, parts.allocations.memory

    def reducer_override(self, value: Any) -> Any:
        memory = self._memory
        if type(value) is Buffer:
            return _piece, (self._parts.add(Part(value)),)
        if tables.is_table(value, memory):
            return tables.reduce(value)
        is_tensor = tensors.is_tensor(value)
        if made := tensors.reduce(value, self._array) if is_tensor else self._array(value):
            return made
        if memory.gpu and (dump := cuda_serialiser(value)):
            header, frames = dump(value)
            frames = [as_frame(frame, memory) for frame in frames]
            frames = [pickle.PickleBuffer(f) if isinstance(f, memoryview) else f for f in frames]
            return _deserialise, (type(value), header, frames)
        if not isinstance(value, type | FunctionType | BuiltinFunctionType | np.dtype):
            self._parts.classes.add(type(value))
        return super().reducer_override(value)

    def _array(self, value: object) -> tensors.Reduced | None:
        region = locate(value, self._memory.gpu)
        return (_piece, (self._parts.add_region(region),)) if region else None


class _Loader(pickle.Unpickler):
    pieces: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _piece.__name__):
            return self.pieces.__getitem__
        return super().find_class(module, name)


def _piece(number: int) -> None:
    raise TypeError("only Skeleton.load can read this pickle")


def _deserialise(kind: type, header: Any, frames: list[Any]) -> Any:
    return cuda_deserialize.dispatch(kind)(header, frames)
