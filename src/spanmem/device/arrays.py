"""Views NumPy, CuPy and torch arrays as bytes at an address, and back, without copying."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.device.gpu import Gpu

Array = Any
"""A NumPy or a CuPy array."""


class _HostMemory:
    """Host memory for NumPy to view, and what keeps it alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def view(address: int, nbytes: int, owner: object = None, gpu: Gpu | None = None) -> Array:
    """Return bytes as an array that keeps ``owner`` alive: CuPy's if ``gpu``, else NumPy's."""
    if not nbytes:
        return namespace(gpu).empty(0, np.uint8)
    if gpu is None:
        return np.asarray(_HostMemory(address, nbytes, owner))
    cuda = gpu.cupy.cuda
    memory = cuda.UnownedMemory(address, nbytes, owner, gpu.ordinal)
    return gpu.cupy.ndarray(nbytes, np.uint8, cuda.MemoryPointer(memory, 0))


def is_a_view(array: Array) -> bool:
    """Return whether `view` made this very NumPy array."""
    return isinstance(array.base, _HostMemory)


def namespace(gpu: Gpu | None) -> Any:
    """Return the array library of a device: ``cupy`` or ``numpy``."""
    return np if gpu is None else gpu.cupy


def on_device(array: Array) -> bool:
    return not isinstance(array, np.ndarray)


def any_true(flags: Array) -> bool:
    """Return ``flags.any()``. CuPy compiles that for seconds, but brings its ``max`` compiled."""
    return bool(flags.size and flags.view(np.uint8).max())


def address_of(array: Array) -> int:
    return int(array.data.ptr if on_device(array) else array.ctypes.data)


def loaded_class(module: str, name: str) -> Any:
    """Return a class for ``isinstance``, without importing its module.

    Until the module has defined it there can be no instance, and the result matches nothing.
    Another thread may be halfway through the import, as pyarrow imports pandas on first need.
    """
    return getattr(sys.modules.get(module), name, ())


def is_tensor(value: object) -> bool:
    """Return whether a value is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, loaded_class("torch", "Tensor"))


def is_array(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        or is_tensor(value)
        or hasattr(value, "__cuda_array_interface__")
    )


def as_array(value: Any) -> Array:
    """Return a C-contiguous NumPy or CuPy array, where the value lies, on the current stream."""
    if is_tensor(value):
        value = value.detach().resolve_conj().resolve_neg().contiguous()
        if not value.is_cuda:
            return value.numpy()
        import cupy

        return cupy.from_dlpack(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask here; put it in a pyarrow table")
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    import cupy

    return cupy.asarray(value, order="C")


@dataclass(frozen=True)
class ArrayDescription:
    """The library, place, dtype and shape that turn plain bytes back into a value."""

    library: str
    on_device: bool = False
    dtype: Any = None
    shape: tuple[int, ...] = ()

    def rebuild(self, data: Array) -> Any:
        """Return the value whose bytes are the uint8 array ``data``. Arrays share its memory."""
        if self.library == "bytes":
            return data.tobytes()
        if self.library != "torch":
            return data.view(self.dtype).reshape(self.shape)
        import torch

        if not data.size:
            where = f"cuda:{data.device.id}" if on_device(data) else "cpu"
            return torch.empty(self.shape, dtype=self.dtype, device=where)
        return torch.from_dlpack(data).view(self.dtype).reshape(self.shape)


def flatten(value: Any) -> tuple[Array, ArrayDescription]:
    """Return the bytes of an array or a bytes-like object, and its description."""
    if is_tensor(value):
        plain = value.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
        plain = plain.as_strided(plain.shape, (1,))  # a lone element may keep any stride
        data = as_array(plain.view(sys.modules["torch"].uint8))
        return data, ArrayDescription("torch", value.is_cuda, value.dtype, tuple(value.shape))
    if is_array(value):
        array = as_array(value)
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects has no bytes to send; pickle it first")
        kind = ArrayDescription("array", on_device(array), array.dtype, array.shape)
        return array.reshape(-1).view(np.uint8), kind
    memory = memoryview(value)
    return np.frombuffer(
        memory if memory.c_contiguous else bytes(memory), np.uint8
    ), ArrayDescription("bytes")
