"""What ids, weights and times may be, and the types in which a graph keeps them."""

import contextlib
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType, from_torch

MAX_NODES = 1 << 53
_KINDS = {
    "ids": ("iu", "integers"),
    "weights": ("biuf", "real numbers"),
    "times": ("iufMm", "numbers, dates or timestamps"),
}


def index_type(count: int) -> DType:
    """For the numbers below ``count``."""
    return INT32 if count < 1 << 31 else INT64


def flat_array(given: Any, role: str, what: str, gpu: Gpu | None) -> Array:
    """NumPy's or CuPy's, where it lies. ``role`` is "ids", "weights" or "times"."""
    if arrays.is_tensor(given) and from_torch(given.dtype) == BFLOAT16:
        given = given.float()
    if isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, and a graph has no nulls; fill or drop them")
    if arrays.is_array(given) and not isinstance(given, np.ndarray):
        values = arrays.as_array(InputArray(given, gpu, f"the values of {what}").value)
    elif getattr(getattr(given, "dtype", None), "tz", None):
        values = np.asarray(given, given.dtype.base)  # pandas' times with a zone keep their unit
    else:
        values = np.asarray(given)
    if values.ndim != 1:
        found = f"have shape {values.shape}" if values.ndim else f"be {given!r:.80}"
        raise ValueError(f"{what} must be an array or a list of one dimension, not {found}")
    if role == "times" and len(values) and values.dtype == object and isinstance(values[0], date):
        with contextlib.suppress(TypeError, ValueError):
            values = values.astype("datetime64")
    if len(values):
        check_kind(values.dtype, role, what)
    return values


def on_host(given: Any, role: str, what: str, gpu: Gpu | None) -> Array:
    """Like `flat_array`, but gives NumPy's. It waits for values on a GPU."""
    values = flat_array(given.cpu() if arrays.is_tensor(given) else given, role, what, gpu)
    return values.get() if arrays.on_device(values) else values


def ids_on_host(given: Any, what: str, count: int, gpu: Gpu | None) -> Array:
    """Gives int64 ids, which are checked to be among ``count`` nodes."""
    ids = on_host(given, "ids", what, gpu)
    for id in (int(ids.min()), int(ids.max())) if len(ids) else ():
        if not 0 <= id < count:
            raise IndexError(f"{what} has node {id:,}, but there are {count:,}, numbered from 0")
    return ids.astype(np.int64, copy=False)


def check_kind(dtype: DType, role: str, what: str) -> None:
    kinds, wanted = _KINDS[role]
    if ("f" if dtype == BFLOAT16 else dtype.kind) not in kinds:
        remedy = "; from_dataset can renumber other ids" if role == "ids" else ""
        raise TypeError(f"{what} must be {wanted} with no nulls, not {dtype}{remedy}")


def kept_type(role: str, given: Sequence[DType], what: str) -> DType:
    """For weights or times of which the ranks have these types."""
    if role == "weights":
        return FLOAT64 if any(d.kind == "f" and d.itemsize >= 8 for d in given) else FLOAT32
    if len(units := sorted({d.name if d.kind in "Mm" else "numbers" for d in given})) > 1:
        raise ValueError(f"the ranks give {what} as {' and '.join(units)}; use one unit on all")
    return INT64 if all(d.kind in "iuMm" for d in given) else FLOAT64


def checked_ids(ids: Array, what: str) -> tuple[Array, int]:
    """In the narrower type if they fit it, and one more than the largest. There is one at least."""
    least, most = int(ids.min()), int(ids.max())
    if least < 0 or most >= MAX_NODES:
        raise IndexError(
            f"{what} has node {least if least < 0 else most:,}, but nodes are numbered from 0; "
            "use from_dataset with renumber=True for arbitrary ids"
        )
    return _as(ids, index_type(most + 1)), most + 1


def checked(role: str, values: Array, dtype: DType, what: str) -> Array:
    """One weight or time at least, as ``dtype``."""
    if values.dtype.kind in "Mm" and np.isnat(values).any():
        raise ValueError(f"{what} has a NaT; give every edge a time")
    if dtype == INT64:
        if values.dtype.kind == "u" and (most := int(values.max())) >= 1 << 63:
            raise ValueError(f"{what} has {most:,}, which is beyond int64; use a coarser unit")
        return _as(values, dtype)
    values = _as(values, dtype)
    bad = values != values if role == "times" else ~((values >= 0) & (values < np.inf))
    if not bool(bad.any()):
        return values
    if role == "times":
        raise ValueError(f"{what} has a NaN; give every edge a time")
    raise ValueError(
        f"{what} has {float(values[int(bad.argmax())])}, but weights must be finite and not "
        "negative; an edge of weight 0 is never drawn"
    )


def _as(values: Array, dtype: DType) -> Array:
    return values.astype(dtype, order="C", copy=False)
