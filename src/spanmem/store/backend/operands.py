"""A caller's arrays, of any library, and results of the same kind."""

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
from spanmem.store.kernels.scratch import ScratchSpace

LIBRARIES = ("numpy", "cupy", "torch")


class InputArray:
    """``value`` is contiguous, and lies on the host or on this rank's GPU."""

    __slots__ = ("address", "dtype", "library", "on_device", "shape", "value")

    def __init__(self, value: Any, gpu: Gpu | None, what: str) -> None:
        if arrays.is_tensor(value):
            self.library, self.on_device = "torch", value.is_cuda
            if value.layout != sys.modules["torch"].strided or not (value.is_cuda or value.is_cpu):
                raise TypeError(f"{what} must be a dense tensor on a CPU or a GPU")
            value = value.resolve_conj().resolve_neg().contiguous()
            self.dtype, self.address = from_torch(value.dtype), value.data_ptr()
            device = value.get_device()
        else:
            value = arrays.as_array(value)
            self.on_device = arrays.on_device(value)
            self.library = "cupy" if self.on_device else "numpy"
            self.dtype, self.address = as_dtype(value.dtype), arrays.address_of(value)
            device = value.device.id if self.on_device else -1
        if self.on_device and (gpu is None or device != gpu.ordinal):
            ours = f"GPU {gpu.ordinal}" if gpu else "the CPU"
            raise ValueError(f"{what} lie on GPU {device}, but this rank runs on {ours}; move them")
        self.value, self.shape = value, tuple(value.shape)

    @classmethod
    def of_ids(cls, value: Any, gpu: Gpu | None, what: str = "ids") -> "InputArray":
        if not arrays.is_array(value):
            value = _integers(value, what)
        operand = cls(value, gpu, what)
        if operand.dtype.kind not in "iu":
            if operand.size:
                raise TypeError(f"{what} must be integers, not {operand.dtype}")
            operand.dtype = INT64
        return operand

    @classmethod
    def of_rows(cls, value: Any, gpu: Gpu | None, form: RowType, ids: "InputArray") -> "InputArray":
        shape = (*ids.shape, *form.shape)
        if not arrays.is_array(value):
            given = np.asarray(value)
            if form.dtype == UINT64 and given.dtype.kind == "f" and not (given < 0).any():
                given = _integers(value, "rows")
            if given.size and not _holds(form.dtype, given):
                raise TypeError(f"the store holds {form.dtype}, and these rows do not fit that")
            value = given.astype(form.dtype).reshape(shape if not given.size else given.shape)
        operand = cls(value, gpu, "rows")
        if operand.dtype != form.dtype:
            raise TypeError(
                f"the rows are {operand.dtype}, but the store holds {form.dtype}; cast them"
            )
        if operand.shape != shape:
            raise ValueError(
                f"rows for ids of shape {ids.shape} must be {shape}, not {operand.shape}"
            )
        return operand

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apart_from(self, region: Region, gpu: Gpu | None) -> "InputArray":
        """A copy, if it is a view of the memory that is about to be written."""
        if not (self.size and region.contains(self.address)):
            return self
        return InputArray(
            self.value.clone() if self.library == "torch" else self.value.copy(), gpu, ""
        )

    def part(self, step: ScratchSpace, start: int, count: int, width: int) -> rows.StridedRows:
        """Some items of ``width`` bytes, where kernels can read them."""
        address = self.address + start * width
        if step.gpu and not self.on_device:
            address = rows.upload(step, arrays.view(address, count * width))
        return rows.StridedRows(address, width, 0, count)

    def ids(self, step: ScratchSpace, start: int, count: int, window: range | None = None) -> int:
        """Some of them as 64-bit words: keys, or the rows that they name in a ``window``."""
        address = self.part(step, start, count, self.dtype.itemsize).origin
        if window is None:
            return rows.widen(step, count, address, self.dtype)
        return rows.widen(step, count, address, self.dtype, range(len(window)), window.start)

    def check_below(self, step: ScratchSpace, length: int) -> None:
        if self.on_device:
            found = rows.find_beyond(step, self.size, self.address, self.dtype, length)
        else:
            values = arrays.view(self.address, self.size * self.dtype.itemsize).view(self.dtype)
            found = int(values.max()) if self.size else None
        if found is not None and found >= length:
            raise past_the_end(found, length)


def past_the_end(number: int, length: int) -> IndexError:
    return IndexError(f"id {number:,} is past the end of a tensor of {length:,} rows")


def _integers(value: Any, what: str) -> Any:
    """NumPy would make floats of a list with both small and very large integers."""
    given = np.asarray(value)
    if (
        given.size
        and given.dtype.kind == "f"
        and all(type(v) is int for v in np.array(value, "O").flat)
    ):
        return (np.array(value, "O") % (1 << 64)).astype(UINT64)
    if given.dtype not in TYPE_CODES:
        raise TypeError(f"{what} must be an array or a list of 64-bit integers, not {value!r:.80}")
    return given


def _holds(dtype: DType, values: Any) -> bool:
    """Whether Python's own numbers can be stored as ``dtype``, rounding aside."""
    if dtype.kind in "biu":
        return values.dtype.kind in "biu" and bool((values.astype(dtype) == values).all())
    if values.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        return False
    with np.errstate(over="ignore"):
        return not (np.isinf(values.astype(dtype)) & np.isfinite(values)).any()


class OutputArray:
    """A new array with a row for each item of ``like``, of its library and on its device."""

    __slots__ = ("_address", "_on_device", "_width", "value")

    def __init__(self, like: InputArray, form: RowType, gpu: Gpu | None) -> None:
        shape, self._on_device, self._width = (
            (*like.shape, *form.shape),
            like.on_device,
            form.nbytes,
        )
        if like.library == "torch":
            self.value = like.value.new_empty(shape, dtype=to_torch(form.dtype))
            self._address = self.value.data_ptr()
        else:
            self.value = arrays.namespace(gpu if like.on_device else None).empty(shape, form.dtype)
            self._address = arrays.address_of(self.value)

    @classmethod
    def on_host(cls, count: int, form: RowType) -> "OutputArray":
        return cls(InputArray(np.empty(count, np.bool_), None, ""), form, None)

    def part(self, step: ScratchSpace, start: int, count: int) -> rows.StridedRows:
        """Where kernels put some of its rows. Follow with `deliver`."""
        if step.gpu and not self._on_device:
            return rows.scratch_rows(step, count, self._width)
        return rows.StridedRows(self._address + start * self._width, self._width, 0, count)

    def deliver(self, step: ScratchSpace, start: int, part: rows.StridedRows) -> None:
        if step.gpu and not self._on_device:
            nbytes = part.length * self._width
            found = arrays.view(rows.download(step, part.origin, nbytes), nbytes)
            arrays.view(self._address + start * self._width, nbytes)[:] = found


def as_library(data: arrays.Array, form: RowType, count: int, library: str) -> Any:
    """Bytes as ``count`` rows, with no copy."""
    if library == "torch":
        shape = (count, *form.shape)
        return arrays.ArrayDescription("torch", dtype=to_torch(form.dtype), shape=shape).rebuild(
            data
        )
    return data.view(form.dtype).reshape(count, *form.shape)
