"""Arrays of any library as a strided view of an allocation, and back."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu

SMALL_BYTES = 64 << 10
"""A host allocation below this is cheaper to pickle than to keep track of."""


@dataclass(frozen=True, slots=True)
class ArrayLayout:
    """``library`` is "numpy", "cupy", "torch" or "rmm". ``strides`` are in bytes."""

    library: str
    on_device: bool
    dtype: Any
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool = False
    conjugate: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def bounds(self) -> tuple[int, int]:
        """Where its bytes start and end, counted from the first element."""
        low, high = 0, self.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high

    def gather(self, span: Array) -> tuple[Array, Self]:
        """The elements side by side, from a NumPy array of the bytes within `bounds`."""
        spread = np.ndarray(self.shape, f"V{self.itemsize}", span, -self.bounds()[0], self.strides)
        dense = spread.copy()
        return dense.reshape(-1).view(np.uint8), replace(self, strides=dense.strides)

    def build(self, data: Array, offset: int) -> Any:
        """The array whose first element is at ``offset`` in ``data``, which is uint8.

        It shares that memory, except for RMM's buffers, which can only be copied into.
        """
        if self.library == "numpy":
            array = np.ndarray(self.shape, self.dtype, data, offset, self.strides)
            array.flags.writeable = not self.read_only
            return array
        if self.library == "cupy":
            import cupy

            first = data[offset : offset + self.itemsize].view(self.dtype)
            return cupy.lib.stride_tricks.as_strided(first, self.shape, self.strides)
        if self.library == "rmm":
            import rmm

            return rmm.DeviceBuffer(ptr=data.data.ptr + offset, size=self.nbytes)
        import torch

        span = data[offset : offset + self.bounds()[1]]
        steps = [stride // self.itemsize for stride in self.strides]
        flat = torch.from_numpy(span) if isinstance(span, np.ndarray) else torch.from_dlpack(span)
        tensor = flat.view(self.dtype).as_strided(self.shape, steps).detach()
        return tensor.conj() if self.conjugate else tensor


@dataclass(frozen=True, slots=True)
class ArrayRegion:
    """An array at ``address``, in ``nbytes`` from ``start`` that ``owner`` keeps alive."""

    layout: ArrayLayout
    address: int
    start: int
    nbytes: int
    owner: object


def locate(value: object, gpu: Gpu | None) -> ArrayRegion | None:
    """None for what is no plain array, is empty or small, or lies on another GPU."""
    if type(value) is np.ndarray:
        return _of_numpy(value)
    if isinstance(value, loaded_class("torch", "Tensor")):
        return _of_torch(value, gpu)
    if gpu and isinstance(value, gpu.cupy.ndarray):
        return _of_cupy(value, gpu)
    if gpu and isinstance(value, loaded_class("rmm", "DeviceBuffer")):
        return _of_rmm(value)
    return None


def loaded_class(module: str, name: str) -> Any:
    """For ``isinstance``, without importing: nothing is an instance if nobody else has."""
    return getattr(sys.modules.get(module), name, ())


def _within(
    layout: ArrayLayout, address: int, start: int, nbytes: int, owner: object
) -> ArrayRegion:
    """In the allocation that the library names, if that really holds the array."""
    low, high = layout.bounds()
    if not start <= address + low < address + high <= start + nbytes:
        start, nbytes = address + low, high - low
    return ArrayRegion(layout, address, start, nbytes, owner)


def _of_numpy(array: Any) -> ArrayRegion | None:
    base = array
    while type(base.base) is np.ndarray:
        base = base.base
    # Memory that neither NumPy nor spanmem owns may be a whole mapped file.
    nbytes = base.nbytes if base.flags.owndata or arrays.is_a_view(base) else 0
    if max(nbytes, array.nbytes) < SMALL_BYTES or not array.nbytes or array.dtype.hasobject:
        return None
    shape, strides, read_only = array.shape, array.strides, not array.flags.writeable
    layout = ArrayLayout("numpy", False, array.dtype, array.itemsize, shape, strides, read_only)
    return _within(layout, array.ctypes.data, base.ctypes.data, nbytes, base)


def _of_cupy(array: Any, gpu: Gpu) -> ArrayRegion | None:
    memory = array.data.mem
    if not array.nbytes or memory.device_id != gpu.ordinal:
        return None
    layout = ArrayLayout("cupy", True, array.dtype, array.itemsize, array.shape, array.strides)
    return _within(layout, array.data.ptr, memory.ptr, memory.size, memory)


def _of_rmm(buffer: Any) -> ArrayRegion | None:
    layout = ArrayLayout("rmm", True, None, 1, (buffer.size,), (1,))
    return ArrayRegion(layout, buffer.ptr, buffer.ptr, buffer.size, buffer) if buffer.size else None


def _of_torch(tensor: Any, gpu: Gpu | None) -> ArrayRegion | None:
    import torch

    here = gpu and tensor.get_device() == gpu.ordinal if tensor.is_cuda else tensor.is_cpu
    if not here or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_neg():
        return None
    storage, size = tensor.untyped_storage(), tensor.element_size()
    if not tensor.numel() or (tensor.is_cpu and storage.nbytes() < SMALL_BYTES):
        return None
    shape, strides = tuple(tensor.shape), tuple(step * size for step in tensor.stride())
    layout = ArrayLayout(
        "torch", tensor.is_cuda, tensor.dtype, size, shape, strides, conjugate=tensor.is_conj()
    )
    return _within(layout, tensor.data_ptr(), storage.data_ptr(), storage.nbytes(), storage)
