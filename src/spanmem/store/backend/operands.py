"""Adapts a caller's NumPy, CuPy or torch arrays to kernels, and makes results of the same kind."""

import math
import sys
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Gpu
from spanmem.runtime.regions import Region
from spanmem.store.kernels import rows
from spanmem.store.kernels.dtypes import (
    INT64,
    TYPE_CODES,
    UINT64,
    DType,
    RowType,
    as_dtype,
    from_torch,
    to_torch,
)
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.scratch import ScratchSpace


class InputArray:
    """An argument as a contiguous ``value``, which lies on the host or on this rank's GPU.

    ``what`` names the argument in messages. The value is copied only if it was not contiguous.
    """

    __slots__ = ("address", "dtype", "library", "on_device", "shape", "value")

    def __init__(self, value: Any, gpu: Gpu | None, what: str) -> None:
        if arrays.is_tensor(value):
            if value.layout != sys.modules["torch"].strided or not (value.is_cuda or value.is_cpu):
                raise TypeError(f"{what} must be a dense tensor on a CPU or a GPU")
            value = value.resolve_conj().resolve_neg().contiguous()
            self.library = "torch"
            self.on_device = value.is_cuda
            self.dtype = from_torch(value.dtype)
            self.address = value.data_ptr()
            device = value.get_device()
        else:
            value = arrays.as_array(value)
            self.on_device = arrays.on_device(value)
            self.library = "cupy" if self.on_device else "numpy"
            self.dtype = as_dtype(value.dtype)
            self.address = arrays.address_of(value)
            device = value.device.id if self.on_device else -1
        if self.on_device and (gpu is None or device != gpu.ordinal):
            ours = f"GPU {gpu.ordinal}" if gpu else "the CPU"
            raise ValueError(f"{what} lie on GPU {device}, but this rank runs on {ours}; move them")
        self.value = value
        self.shape = tuple(value.shape)

    @classmethod
    def of_ids(cls, value: Any, gpu: Gpu | None, what: str = "ids") -> "InputArray":
        """Check an array or list of integers. An empty one may have any dtype."""
        if not arrays.is_array(value):
            value = _integer_array(value, what)
        ids = cls(value, gpu, what)
        if ids.dtype.kind not in "iu":
            if ids.size:
                raise TypeError(f"{what} must be integers, not {ids.dtype}")
            ids.dtype = INT64
        return ids

    @classmethod
    def of_rows(
        cls, value: Any, gpu: Gpu | None, row_type: RowType, ids: "InputArray"
    ) -> "InputArray":
        """Check an array or list with a row for each id. Only a list is converted to the dtype."""
        dtype = row_type.dtype
        shape = (*ids.shape, *row_type.shape)
        if not arrays.is_array(value):
            value = _array_of_rows(value, dtype, shape)
        given = cls(value, gpu, "rows")
        if given.dtype != dtype:
            raise TypeError(f"the rows are {given.dtype}, but the store holds {dtype}; cast them")
        if given.shape != shape:
            raise ValueError(
                f"rows for ids of shape {ids.shape} must be {shape}, not {given.shape}"
            )
        return given

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def copy_if_in(self, region: Region, gpu: Gpu | None) -> "InputArray":
        """Return a copy if this is a view of a region that is about to be written, or else self."""
        if not (self.size and region.contains(self.address)):
            return self
        copy = self.value.clone() if self.library == "torch" else self.value.copy()
        return InputArray(copy, gpu, "")

    def part(self, scratch: ScratchSpace, start: int, count: int, width: int) -> StridedRows:
        """Return ``count`` items of ``width`` bytes from ``start`` on, where kernels read them."""
        address = self.address + start * width
        if scratch.gpu and not self.on_device:
            address = rows.upload(scratch, arrays.view(address, count * width))
        return StridedRows(origin=address, stride=width, first=0, length=count)

    def ids(
        self, scratch: ScratchSpace, start: int, count: int, window: range | None = None
    ) -> int:
        """Return the address of some items as 64-bit ids.

        With a ``window``, the items are positions in it, and those outside it become -1.
        """
        address = self.part(scratch, start, count, self.dtype.itemsize).origin
        if window is None:
            return rows.widen_ids(scratch, count, address, self.dtype)
        return rows.widen_ids(scratch, count, address, self.dtype, range(len(window)), window.start)

    def check_below(self, scratch: ScratchSpace, length: int) -> None:
        """Raise IndexError if an id is ``length`` or more. For ids on the GPU, this waits."""
        if self.on_device:
            suspect = rows.find_past_end(scratch, self.size, self.address, self.dtype, length)
        else:
            values = arrays.view(self.address, self.size * self.dtype.itemsize).view(self.dtype)
            suspect = int(values.max()) if self.size else None
        if suspect is not None and suspect >= length:
            raise past_the_end(suspect, length)


def past_the_end(row_id: int, length: int) -> IndexError:
    return IndexError(f"id {row_id:,} is past the end of a tensor of {length:,} rows")


def _integer_array(value: Any, what: str) -> Any:
    """Convert a list, which NumPy would make floats if it has both small and very large ints."""
    converted = np.asarray(value)
    if converted.size and converted.dtype.kind == "f":
        objects = np.array(value, object)
        if all(type(each) is int for each in objects.flat):
            return (objects % (1 << 64)).astype(UINT64)
    if converted.dtype not in TYPE_CODES:
        raise TypeError(f"{what} must be an array or a list of 64-bit integers, not {value!r:.80}")
    return converted


def _array_of_rows(value: Any, dtype: DType, shape: tuple[int, ...]) -> Any:
    """Convert lists of Python's numbers to ``dtype``. Empty ones take the expected ``shape``."""
    converted = np.asarray(value)
    if not converted.size:
        return converted.astype(dtype).reshape(shape)
    if dtype == UINT64 and converted.dtype.kind == "f" and not (converted < 0).any():
        converted = _integer_array(value, "rows")
    if not _can_hold(dtype, converted):
        raise TypeError(f"the store holds {dtype}, and these rows do not fit that")
    return converted.astype(dtype)


def _can_hold(dtype: DType, values: Any) -> bool:
    """Return whether some values can be stored as ``dtype``, with no change but rounding."""
    if dtype.kind in "biu":
        return values.dtype.kind in "biu" and bool((values.astype(dtype) == values).all())
    if values.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        return False
    with np.errstate(over="ignore"):
        overflows = np.isinf(values.astype(dtype)) & np.isfinite(values)
    return not overflows.any()


class OutputArray:
    """A new ``value`` with a row for each item of ``like``, of its library and on its device."""

    __slots__ = ("_address", "_on_device", "_width", "value")

    def __init__(self, like: InputArray, row_type: RowType, gpu: Gpu | None) -> None:
        self._on_device = like.on_device
        self._width = row_type.nbytes
        shape = (*like.shape, *row_type.shape)
        if like.library == "torch":
            self.value = like.value.new_empty(shape, dtype=to_torch(row_type.dtype))
            self._address = self.value.data_ptr()
        else:
            xp = arrays.namespace(gpu if like.on_device else None)
            self.value = xp.empty(shape, row_type.dtype)
            self._address = arrays.address_of(self.value)

    @classmethod
    def on_host(cls, count: int, row_type: RowType) -> "OutputArray":
        """Return one whose value is a NumPy array of ``count`` rows."""
        like = InputArray(np.empty(count, np.bool_), None, "")
        return cls(like, row_type, None)

    def part(self, scratch: ScratchSpace, start: int, count: int) -> StridedRows:
        """Return where kernels should write some of the rows. Then pass that to `deliver`."""
        if scratch.gpu and not self._on_device:
            return rows.scratch_rows(scratch, count, self._width)
        address = self._address + start * self._width
        return StridedRows(origin=address, stride=self._width, first=0, length=count)

    def deliver(self, scratch: ScratchSpace, start: int, part: StridedRows) -> None:
        """Copy a `part` from the GPU if the value lies on the host. That waits for the GPU."""
        if scratch.gpu and not self._on_device:
            nbytes = part.length * self._width
            downloaded = rows.download_array(scratch, part.origin, nbytes, np.uint8)
            arrays.view(self._address + start * self._width, nbytes)[:] = downloaded


def as_library(data: arrays.Array, row_type: RowType, count: int, library: str) -> Any:
    """Return an array of bytes as ``count`` rows of a library's, with no copy."""
    shape = (count, *row_type.shape)
    if library == "torch":
        description = arrays.ArrayDescription("torch", dtype=to_torch(row_type.dtype), shape=shape)
        return description.rebuild(data)
    return data.view(row_type.dtype).reshape(shape)


def rows_as_library(host_rows: arrays.Array, row_type: RowType, library: str) -> Any:
    """Return contiguous NumPy rows as rows of a library's and of ``row_type``, with no copy."""
    return as_library(host_rows.reshape(-1).view(np.uint8), row_type, len(host_rows), library)
