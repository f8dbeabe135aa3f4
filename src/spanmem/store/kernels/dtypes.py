"""The types of a store's values, as NumPy, torch and the kernels name them."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BFLOAT16, FLOAT32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
INT32, INT64, UINT64 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64)
FLOAT64 = np.dtype(np.float64)
TRAINABLE_DTYPES = (np.dtype(np.float16), BFLOAT16, FLOAT32)
"""Those that are computed in float32."""

_WHOLE = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]
TYPE_CODES: dict[DType, int] = {
    dtype: kind for kind, dtype in enumerate((*_WHOLE, *TRAINABLE_DTYPES, FLOAT64))
}
"""As in rows/numbers.cuh. A complex number is two of its parts."""
TYPE_CODES |= {
    np.dtype(np.complex64): TYPE_CODES[FLOAT32],
    np.dtype(np.complex128): len(TYPE_CODES) - 1,
}
_BY_NAME = {dtype.name: dtype for dtype in TYPE_CODES}


def is_torch_dtype(dtype: object) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def as_dtype(given: Any) -> DType:
    """From a name, or from NumPy's or torch's."""
    if is_torch_dtype(given):
        return from_torch(given)
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in TYPE_CODES:
        raise _unknown(given)
    return dtype


@functools.cache
def from_torch(dtype: Any) -> DType:
    if (name := str(dtype).removeprefix("torch.")) not in _BY_NAME:
        raise _unknown(dtype)
    return _BY_NAME[name]


@functools.cache
def to_torch(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def _unknown(given: object) -> TypeError:
    return TypeError(f"a store cannot hold {given!r}; choose from {', '.join(_BY_NAME)}")


@dataclass(frozen=True)
class RowType:
    """What one row is."""

    dtype: DType
    shape: tuple[int, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def numbers(self) -> int:
        """How many values of its `kind` it has."""
        return math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)

    @functools.cached_property
    def kind(self) -> int:
        return TYPE_CODES[self.dtype]

    def of(self, dtype: DType) -> "RowType":
        return self if dtype == self.dtype else RowType(dtype, self.shape)

    def for_sums(self) -> "RowType":
        """Halves are summed in float32, and rounded once."""
        return self.of(FLOAT32) if self.dtype in TRAINABLE_DTYPES else self

    def cast(self, given: Any) -> "RowType":
        dtype = self.dtype if given is None else as_dtype(given)
        if (dtype.kind == "c") != (self.dtype.kind == "c"):
            raise TypeError(
                f"cannot cast {self.dtype} rows to {dtype}; both or neither are complex"
            )
        return self.of(dtype)


INT64_ROW = RowType(INT64, ())
