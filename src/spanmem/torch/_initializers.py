"""Turns an embedding's ``init`` into the function that gives its rows their first values."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from spanmem.store.backend.base import RowInitializer
from spanmem.store.kernels.dtypes import RowType, to_torch
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import random_normal_rows

Init = float | Callable[[torch.Tensor], torch.Tensor]


def make_initializer(
    init: Any, seed: int, row_type: RowType, padding_id: int | None
) -> RowInitializer:
    """Return the function that makes rows by ``init``, and zeros for the padding."""
    initializer = _unpadded_initializer(init, seed, row_type)
    if padding_id is None:
        return initializer

    def with_padding(scratch: ScratchSpace, count: int, ids: int) -> StridedRows:
        rows = initializer(scratch, count, ids)
        with scratch.arrays_in_budget():
            is_padding = scratch.view(ids, count, np.int64) == padding_id
            row_bytes = scratch.view(rows.origin, count * row_type.nbytes).reshape(count, -1)
            row_bytes[is_padding] = 0
        return rows

    return with_padding


def _unpadded_initializer(init: Any, seed: int, row_type: RowType) -> RowInitializer:
    if callable(init):
        return partial(_rows_from_function, init, row_type)
    if isinstance(init, bool) or not isinstance(init, numbers.Real):
        raise TypeError(
            f"init is a standard deviation, or a function from ids to rows, not {init!r}"
        )
    if not 0 <= float(init) < math.inf:
        raise ValueError(f"init is a standard deviation, which cannot be {init}")
    return partial(
        random_normal_rows, row_type=row_type, seed=as_int64(seed), deviation=float(init)
    )


def _rows_from_function(
    init: Callable[..., Any], row_type: RowType, scratch: ScratchSpace, count: int, ids_address: int
) -> StridedRows:
    ids = torch.from_dlpack(scratch.view(ids_address, count, np.int64)).clone()
    with torch.no_grad():
        rows = torch.as_tensor(init(ids))
    shape = count, *row_type.shape
    if rows.shape != shape:
        raise ValueError(f"init gave {tuple(rows.shape)} for {count:,} ids; it must give {shape}")
    rows = scratch.keep(rows.to(ids.device, to_torch(row_type.dtype), copy=True).contiguous())
    return StridedRows.packed(rows.data_ptr(), width=row_type.nbytes, count=count)


def as_int64(number: int) -> int:
    """Return the int64 with the same low 64 bits."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def unsaved_function(keys: torch.Tensor) -> torch.Tensor:
    """Raise in place of the ``init`` function that a store had, since no checkpoint holds one."""
    raise ValueError(
        f"key {int(keys[0])} is new, and this store's rows came from a function; give that as init="
    )
