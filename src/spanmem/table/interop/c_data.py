"""Arrow's C data interface, by which all columns come and go, on the host and on a GPU.

pyarrow's wheels cannot describe device memory, so the structs are filled here. Their release
callbacks are pyarrow's own: a Python callback can be entered while an exception is in flight or the
interpreter is closing. pyarrow exports an empty array whose buffer owns our memory, and then the
other fields of that struct are overwritten. This file holds every use of its ``_c`` methods.
"""

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.device.arrays import Array, address_of

# Values of ArrowDeviceType.
CUDA = 2
PINNED = 3
ON_HOST = (1, PINNED)
ON_CUDA = (CUDA, 13)  # plain and managed


class CArray(ctypes.Structure):
    """Arrow's ``ArrowArray``. Its fields are set below, because they refer to the class."""


CArray._fields_ = [
    ("length", c_int64),
    ("null_count", c_int64),
    ("offset", c_int64),
    ("n_buffers", c_int64),
    ("n_children", c_int64),
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(CArray))),
    ("dictionary", POINTER(CArray)),
    ("release", c_void_p),
    ("private_data", c_void_p),
]


class CDeviceArray(ctypes.Structure):
    """Arrow's ``ArrowDeviceArray``."""

    _fields_ = (
        ("array", CArray),
        ("device_id", c_int64),
        ("device_type", c_int32),
        ("sync_event", POINTER(c_void_p)),
        ("reserved", c_int64 * 3),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> CDeviceArray:
    """Return the struct in a capsule. It and its buffers are valid while the capsule lives."""
    return CDeviceArray.from_address(_capsule_pointer(capsule, b"arrow_device_array"))


class OwnedCArray:
    """A child array moved out of its parent, so that each column is released on its own.

    Use it only on pyarrow's exports. Other producers may leave all ownership with the root.
    """

    _release_function = ctypes.CFUNCTYPE(None, POINTER(CArray))

    def __init__(self, child: CArray) -> None:
        self.array = CArray.from_buffer_copy(child)
        child.release = None

    def __del__(self) -> None:
        self._release_function(self.array.release)(self.array)


def schema_in(capsule: object) -> pa.Schema:
    """Read the schema in a capsule."""
    return pa.Schema._import_from_c_capsule(capsule)


@dataclass(frozen=True)
class ArrayExport:
    """An ArrayExport describes an Arrow array that is about to leave, as NumPy or CuPy arrays."""

    length: int
    null_count: int
    buffers: list[Array | None]
    children: tuple["ArrayExport", ...] = ()
    dictionary: "ArrayExport | None" = None

    @classmethod
    def of_columns(cls, rows: int, columns: Iterable["ArrayExport"]) -> "ArrayExport":
        """Describe the struct array that stands for a record batch."""
        return cls(rows, null_count=0, buffers=[None], children=tuple(columns))


def _donor(kept: list[Any]) -> pa.Array:
    """Make an empty array whose export keeps ``kept`` alive until it is released."""
    return pa.Array.from_buffers(pa.uint8(), 0, [None, pa.foreign_buffer(id(kept), 0, kept)])


def _new_struct(export: ArrayExport) -> CArray:
    struct = CArray()
    kept: list[Any] = []
    _donor(kept)._export_to_c(ctypes.addressof(struct))
    _overwrite(struct, export, kept)
    return struct


def _overwrite(struct: CArray, export: ArrayExport, kept: list[Any]) -> None:
    """Point a donor's struct at our buffers, and add all that it then refers to to ``kept``."""
    addresses = [None if buffer is None else address_of(buffer) for buffer in export.buffers]
    buffers = (c_void_p * len(addresses))(*addresses)
    nested = [_new_struct(child) for child in export.children]
    children = (POINTER(CArray) * len(nested))(*map(ctypes.pointer, nested))
    struct.length, struct.null_count = export.length, export.null_count
    struct.n_buffers, struct.buffers = len(buffers), buffers
    struct.n_children, struct.children = len(children), children
    if export.dictionary:
        nested.append(_new_struct(export.dictionary))
        struct.dictionary = ctypes.pointer(nested[-1])
    kept += [export.buffers, buffers, children, nested]


def to_record_batch(export: ArrayExport, schema: pa.Schema) -> pa.RecordBatch:
    """Hand a struct array in host memory to pyarrow, with no copy."""
    struct = _new_struct(export)
    return pa.RecordBatch._import_from_c(ctypes.addressof(struct), schema)


def to_capsule(export: ArrayExport, device_id: int | None, ready: Any) -> object:
    """Put an array in a device array capsule, which keeps its buffers alive.

    ``device_id`` is None for host memory. Otherwise ``ready`` is the CuPy event to wait for.
    """
    kept: list[Any] = []
    _, capsule = _donor(kept).__arrow_c_device_array__()
    struct = open_capsule(capsule)
    _overwrite(struct.array, export, kept)
    if device_id is not None:
        event = c_void_p(ready.ptr)
        struct.device_type, struct.device_id = CUDA, device_id
        struct.sync_event = ctypes.pointer(event)
        kept += [ready, event]
    return capsule
