"""The types of a store's values and rows, as NumPy, torch and the kernels name them."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
TRAINABLE_DTYPES = (FLOAT16, BFLOAT16, FLOAT32)
"""The dtypes that an optimizer can update. Kernels compute all of them in float32."""

_INTEGER_DTYPES = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")]
_SCALAR_DTYPES = (*_INTEGER_DTYPES, *TRAINABLE_DTYPES, FLOAT64)
TYPE_CODES: dict[DType, int] = {dtype: code for code, dtype in enumerate(_SCALAR_DTYPES)}
"""Each dtype's ``TypeCode`` in rows/numbers.cuh. A complex number is two scalars of its parts'."""
TYPE_CODES[np.dtype(np.complex64)] = TYPE_CODES[FLOAT32]
TYPE_CODES[np.dtype(np.complex128)] = TYPE_CODES[FLOAT64]
_BY_NAME = {dtype.name: dtype for dtype in TYPE_CODES}


def is_torch_dtype(dtype: object) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def as_dtype(given: Any) -> DType:
    """Return the dtype for a name, or for a dtype of NumPy's or torch's, if a store can hold it."""
    if is_torch_dtype(given):
        return from_torch(given)
    try:
        dtype: DType | None = None if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype not in TYPE_CODES:
        raise _unsupported_dtype(given)
    return dtype


@functools.cache
def from_torch(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise _unsupported_dtype(dtype)
    return _BY_NAME[name]


@functools.cache
def to_torch(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def _unsupported_dtype(given: object) -> TypeError:
    return TypeError(f"a store cannot hold {given!r}; choose from {', '.join(_BY_NAME)}")


@dataclass(frozen=True)
class RowType:
    """The dtype and shape of one row."""

    dtype: DType
    shape: tuple[int, ...]

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def scalars(self) -> int:
        """The number of scalars that kernels see in a row. A complex value is two."""
        return math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)

    @functools.cached_property
    def type_code(self) -> int:
        return TYPE_CODES[self.dtype]

    def with_dtype(self, dtype: DType) -> "RowType":
        """Return this shape with another dtype, or this very object if the dtype is the same."""
        return self if dtype == self.dtype else RowType(dtype, self.shape)

    def for_sums(self) -> "RowType":
        """Return the type that such rows are summed in: float32 for halves, to round only once."""
        return self.with_dtype(FLOAT32) if self.dtype in TRAINABLE_DTYPES else self

    def cast(self, given: Any) -> "RowType":
        """Return the type after a cast to a caller's dtype, which is None for no cast."""
        dtype = self.dtype if given is None else as_dtype(given)
        if (dtype.kind == "c") != (self.dtype.kind == "c"):
            raise TypeError(
                f"cannot cast {self.dtype} rows to {dtype}; both or neither are complex"
            )
        return self.with_dtype(dtype)


INT64_ROW = RowType(INT64, ())
"""A row that is one key or one row number."""
