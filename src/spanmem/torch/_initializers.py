"""The values that an embedding's rows start with."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from spanmem.store.backend.base import RowInitializer
from spanmem.store.kernels.dtypes import RowType, to_torch
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import draw

Init = float | Callable[[torch.Tensor], torch.Tensor]


def maker(init: Any, seed: int, form: RowType, padding_id: int | None) -> RowInitializer:
    """Give the function that makes rows by ``init``, and zeros for the padding."""
    make = _by_init(init, seed, form)
    if padding_id is None:
        return make

    def make_padded(step: ScratchSpace, count: int, ids: int) -> StridedRows:
        rows = make(step, count, ids)
        with step.arrays_in_budget():
            is_padding = step.view(ids, count, np.int64) == padding_id
            step.view(rows.origin, count * form.nbytes).reshape(count, -1)[is_padding] = 0
        return rows

    return make_padded


def _by_init(init: Any, seed: int, form: RowType) -> RowInitializer:
    if callable(init):
        return lambda step, count, ids: _called(init, form, step, count, ids)
    if isinstance(init, bool) or not isinstance(init, numbers.Real):
        raise TypeError(
            f"init is a standard deviation, or a function from ids to rows, not {init!r}"
        )
    if not 0 <= float(init) < math.inf:
        raise ValueError(f"init is a standard deviation, which cannot be {init}")
    signed = as_int64(seed)
    return lambda step, count, ids: draw(step, count, ids, form, signed, float(init))


def as_int64(number: int) -> int:
    """Give the int64 with the same low 64 bits."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def unsaved_function(keys: torch.Tensor) -> torch.Tensor:
    """Raise in place of the ``init`` function that a store had, since no checkpoint holds one."""
    raise ValueError(
        f"key {int(keys[0])} is new, and this store's rows came from a function; give that as init="
    )


def _called(
    init: Callable[..., Any], form: RowType, step: ScratchSpace, count: int, address: int
) -> StridedRows:
    ids = torch.from_dlpack(step.view(address, count, np.int64)).clone()
    with torch.no_grad():
        rows = torch.as_tensor(init(ids))
    if rows.shape != (count, *form.shape):
        raise ValueError(
            f"init gave {tuple(rows.shape)} for {count:,} ids; it must give {(count, *form.shape)}"
        )
    rows = step.keep(rows.to(ids.device, to_torch(form.dtype), copy=True).contiguous())
    return StridedRows(rows.data_ptr(), form.nbytes, 0, count)
