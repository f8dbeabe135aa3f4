"""Checks the ids, weights, times and tensors that a graph is given, and chooses their dtypes.

A ``role`` is "ids", "weights" or "times". ``what`` names the argument in errors.
"""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np

from spanmem.collectives.ranks import same_ranks
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType, from_torch
from spanmem.store.tensor import DistTensor

MAX_NODES = 1 << 53

_ALLOWED_KINDS = {
    "ids": ("iu", "integers"),
    "weights": ("biuf", "real numbers"),
    "times": ("iufMm", "numbers, dates or timestamps"),
}
"""For each role, NumPy's kinds of dtype that it may have, and what errors call those."""


def check_node_count(value: Any, what: str = "num_nodes") -> int:
    return whole_number(what, value, 0, MAX_NODES)


def check_attribute_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be a string, not {name!r}")
    return name


def check_ranks(ours: Context, theirs: Context, what: str) -> None:
    if not same_ranks(ours, theirs):
        raise ValueError(f"{what} has other ranks than the graph; make both in one context")


def check_tensor(ctx: Context | None, tensor: object, what: str) -> DistTensor:
    """Return an argument that must be an open `DistTensor`, on the ranks of ``ctx`` if given."""
    if not isinstance(tensor, DistTensor):
        raise TypeError(f"{what} must be a DistTensor, not a {type(tensor).__name__}")
    tensor.check_open()
    check_ranks(ctx or tensor.ctx, tensor.ctx, what)
    return tensor


def check_time_units(by_edge_type: Mapping[Any, str | None]) -> None:
    """Raise if edge types count time in different units, since a seed has one time for all."""
    units = {unit: edge_type for edge_type, unit in by_edge_type.items() if unit}
    if len(units) > 1:
        found = " and ".join(f"{unit} for {edge_type}" for unit, edge_type in units.items())
        raise ValueError(f"the times are {found}; cast them to one unit")


def check_kind(dtype: DType, role: str, what: str) -> None:
    """Raise unless values of this dtype can have this role."""
    kinds, wanted = _ALLOWED_KINDS[role]
    kind = "f" if dtype == BFLOAT16 else dtype.kind
    if kind not in kinds:
        remedy = "; from_dataset can renumber other ids" if role == "ids" else ""
        raise TypeError(f"{what} must be {wanted} with no nulls, not {dtype}{remedy}")


def flat_array(given: Any, role: str, what: str, gpu: Gpu | None) -> Array:
    """Return an argument as a NumPy or CuPy array of one dimension, on the device where it lies."""
    if arrays.is_tensor(given) and from_torch(given.dtype) == BFLOAT16:
        given = given.float()
    if isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, and a graph has no nulls; fill or drop them")
    given_dtype = getattr(given, "dtype", None)
    if arrays.is_array(given) and not isinstance(given, np.ndarray):
        values = arrays.as_array(InputArray(given, gpu, f"the values of {what}").value)
    elif getattr(given_dtype, "tz", None):
        values = np.asarray(given, given.dtype.base)  # pandas' times with a zone keep their unit
    else:
        values = np.asarray(given)
    if values.ndim != 1:
        found = f"have shape {values.shape}" if values.ndim else f"be {given!r:.80}"
        raise ValueError(f"{what} must be an array or a list of one dimension, not {found}")
    if not len(values):
        return values  # an empty list has no type of its own
    if role == "times" and values.dtype == object and isinstance(values[0], date):
        with contextlib.suppress(TypeError, ValueError):
            values = values.astype("datetime64")
    check_kind(values.dtype, role, what)
    return values


def flat_host_array(given: Any, role: str, what: str, gpu: Gpu | None) -> Array:
    """Return `flat_array` as a NumPy array. This waits for values that lie on a GPU."""
    values = flat_array(given.cpu() if arrays.is_tensor(given) else given, role, what, gpu)
    return values.get() if arrays.on_device(values) else values


def ids_on_host(given: Any, what: str, count: int, gpu: Gpu | None) -> Array:
    """Return ids as NumPy's int64, having checked that they are among ``count`` nodes."""
    ids = flat_host_array(given, "ids", what, gpu)
    if len(ids):
        for node in int(ids.min()), int(ids.max()):
            if not 0 <= node < count:
                raise IndexError(
                    f"{what} has node {node:,}, but there are {count:,}, numbered from 0"
                )
    return ids.astype(np.int64, copy=False)


def index_dtype(count: int) -> DType:
    """Return the narrower of int32 and int64 that holds the numbers below ``count``."""
    return INT32 if count < 1 << 31 else INT64


def time_unit_of(dtype: DType) -> str | None:
    """Return `Adjacency.time_unit` for times that were given in this dtype."""
    return dtype.name if dtype.kind in "Mm" else None


def stored_dtype(role: str, given: Sequence[DType], what: str) -> DType:
    """Return the dtype in which to store weights or times that the ranks give in these dtypes."""
    if role == "weights":
        any_wide = any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in given)
        return FLOAT64 if any_wide else FLOAT32
    units = sorted({time_unit_of(dtype) or "numbers" for dtype in given})
    if len(units) > 1:
        raise ValueError(f"the ranks give {what} as {' and '.join(units)}; use one unit on all")
    return INT64 if all(dtype.kind in "iuMm" for dtype in given) else FLOAT64


def checked_ids(ids: Array, what: str) -> tuple[Array, int]:
    """Return one id or more in their `index_dtype`, and one more than the largest."""
    smallest, largest = int(ids.min()), int(ids.max())
    if smallest < 0 or largest >= MAX_NODES:
        raise IndexError(
            f"{what} has node {smallest if smallest < 0 else largest:,}, but nodes are numbered "
            "from 0; use from_dataset with renumber=True for arbitrary ids"
        )
    return _cast(ids, index_dtype(largest + 1)), largest + 1


def checked_values(role: str, values: Array, dtype: DType, what: str) -> Array:
    """Return one weight or time or more as ``dtype``, having checked that they can be drawn by."""
    if values.dtype.kind in "Mm" and np.isnat(values).any():
        raise ValueError(f"{what} has a NaT; give every edge a time")
    if dtype == INT64:
        largest = int(values.max()) if values.dtype.kind == "u" else 0
        if largest >= 1 << 63:
            raise ValueError(f"{what} has {largest:,}, which is beyond int64; use a coarser unit")
        return _cast(values, dtype)
    values = _cast(values, dtype)
    if role == "times":
        if bool((values != values).any()):
            raise ValueError(f"{what} has a NaN; give every edge a time")
        return values
    is_bad = ~((values >= 0) & (values < np.inf))
    if bool(is_bad.any()):
        raise ValueError(
            f"{what} has {float(values[int(is_bad.argmax())])}, but weights must be finite and not "
            "negative; an edge of weight 0 is never drawn"
        )
    return values


def _cast(values: Array, dtype: DType) -> Array:
    return values.astype(dtype, order="C", copy=False)
