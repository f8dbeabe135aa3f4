"""Describes an array of NumPy, CuPy, torch or RMM as a view of an allocation, and rebuilds it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array, loaded_class
from spanmem.device.gpu import Gpu

SMALL_BYTES = 64 << 10
"""A host allocation below this is cheaper to pickle than to keep track of."""


@dataclass(frozen=True, slots=True)
class ArrayLayout:
    """All that is needed to rebuild an array over its bytes.

    ``library`` is "numpy", "cupy", "torch" or "rmm". ``strides`` are in bytes.
    """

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
        """Return where the array's bytes start and end, counted from its first element."""
        low, high = 0, self.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high

    def gather(self, span: Array) -> tuple[Array, Self]:
        """Return a dense copy of the elements' bytes, and its layout.

        ``span`` is a NumPy array of all the bytes within `bounds`.
        """
        low, _ = self.bounds()
        strided = np.ndarray(self.shape, f"V{self.itemsize}", span, -low, self.strides)
        dense = strided.copy()
        return dense.reshape(-1).view(np.uint8), replace(self, strides=dense.strides)

    def build(self, data: Array, offset: int) -> Any:
        """Return the array whose first element is at ``offset`` in ``data``, which is uint8.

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

        _, high = self.bounds()
        span = data[offset : offset + high]
        steps = [stride // self.itemsize for stride in self.strides]
        flat = torch.from_numpy(span) if isinstance(span, np.ndarray) else torch.from_dlpack(span)
        tensor = flat.view(self.dtype).as_strided(self.shape, steps).detach()
        return tensor.conj() if self.conjugate else tensor


@dataclass(frozen=True, slots=True)
class ArrayRegion:
    """An array whose first element is at ``address``, and the allocation that it lies in.

    The allocation has ``nbytes`` from ``start``, and ``owner`` keeps it alive.
    """

    layout: ArrayLayout
    address: int
    start: int
    nbytes: int
    owner: object


def locate(value: object, gpu: Gpu | None) -> ArrayRegion | None:
    """Return where an array lies. None means no plain array, a small one, or another GPU's."""
    if type(value) is np.ndarray:
        return _locate_numpy(value)
    if isinstance(value, loaded_class("torch", "Tensor")):
        return _locate_torch(value, gpu)
    if gpu and isinstance(value, gpu.cupy.ndarray):
        return _locate_cupy(value, gpu)
    if gpu and isinstance(value, loaded_class("rmm", "DeviceBuffer")):
        return _locate_rmm(value)
    return None


def _region_within(
    layout: ArrayLayout, address: int, start: int, nbytes: int, owner: object
) -> ArrayRegion:
    """Return a region in the allocation that the library names, or else just around the array."""
    low, high = layout.bounds()
    if not start <= address + low < address + high <= start + nbytes:
        start, nbytes = address + low, high - low
    return ArrayRegion(layout, address, start, nbytes, owner)


def _locate_numpy(array: Any) -> ArrayRegion | None:
    base = array
    while type(base.base) is np.ndarray:
        base = base.base
    # Memory that neither NumPy nor spanmem owns may be a whole mapped file.
    nbytes = base.nbytes if base.flags.owndata or arrays.is_a_view(base) else 0
    if max(nbytes, array.nbytes) < SMALL_BYTES or not array.nbytes or array.dtype.hasobject:
        return None
    layout = ArrayLayout(
        library="numpy",
        on_device=False,
        dtype=array.dtype,
        itemsize=array.itemsize,
        shape=array.shape,
        strides=array.strides,
        read_only=not array.flags.writeable,
    )
    return _region_within(layout, array.ctypes.data, base.ctypes.data, nbytes, base)


def _locate_cupy(array: Any, gpu: Gpu) -> ArrayRegion | None:
    allocation = array.data.mem
    if not array.nbytes or allocation.device_id != gpu.ordinal:
        return None
    layout = ArrayLayout(
        library="cupy",
        on_device=True,
        dtype=array.dtype,
        itemsize=array.itemsize,
        shape=array.shape,
        strides=array.strides,
    )
    return _region_within(layout, array.data.ptr, allocation.ptr, allocation.size, allocation)


def _locate_rmm(buffer: Any) -> ArrayRegion | None:
    if not buffer.size:
        return None
    layout = ArrayLayout(
        library="rmm", on_device=True, dtype=None, itemsize=1, shape=(buffer.size,), strides=(1,)
    )
    return ArrayRegion(layout, buffer.ptr, start=buffer.ptr, nbytes=buffer.size, owner=buffer)


def _locate_torch(tensor: Any, gpu: Gpu | None) -> ArrayRegion | None:
    import torch

    on_our_gpu = tensor.is_cuda and gpu and tensor.get_device() == gpu.ordinal
    if not (on_our_gpu or tensor.is_cpu) or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_neg():
        return None
    storage = tensor.untyped_storage()
    if not tensor.numel() or (tensor.is_cpu and storage.nbytes() < SMALL_BYTES):
        return None
    itemsize = tensor.element_size()
    layout = ArrayLayout(
        library="torch",
        on_device=tensor.is_cuda,
        dtype=tensor.dtype,
        itemsize=itemsize,
        shape=tuple(tensor.shape),
        strides=tuple(step * itemsize for step in tensor.stride()),
        conjugate=tensor.is_conj(),
    )
    return _region_within(layout, tensor.data_ptr(), storage.data_ptr(), storage.nbytes(), storage)
