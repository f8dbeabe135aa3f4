"""Saves and restores a tensor with its states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spanmem.collectives.cutting import spans
from spanmem.context import resolve
from spanmem.files.agreement import on_all_ranks
from spanmem.memory.holder import closed_on_error
from spanmem.store.files import checkpoint
from spanmem.store.files.checkpoint import Checkpoint, Opener
from spanmem.store.files.contents import Column, Outline
from spanmem.store.files.pieces import changing, drain, room, row_bytes
from spanmem.store.files.seams import Name, SomeTensor, Tensor


def _columns(tensor: Tensor) -> list[Column]:
    named = [("rows", tensor), *tensor._states().items()]
    return [Column(name, each._dtype, tuple(each.shape[1:])) for name, each in named]


def save(tensor: Tensor, folder: Name, overwrite: bool, filesystem: Any) -> None:
    def fill(open_column: Opener) -> None:
        for column, each in enumerate(tensors):
            with open_column(column) as append:
                drain(each, append)

    tensor._settle()
    tensors = [tensor, *tensor._states().values()]
    for state in tensors[1:]:
        state._settle()
    columns = _columns(tensor)
    outline = Outline("tensor", columns, checkpoint.notes_of(tensor, columns))
    checkpoint.write(tensor._ctx, outline, fill, folder, overwrite, filesystem)


def load(
    make: Callable[..., SomeTensor],
    folder: Name,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeTensor:
    ctx = resolve(options.get("ctx"))
    saved = Checkpoint(ctx, "tensor", folder, filesystem)
    rows, *states = saved.contents.columns
    tensor = make((saved.contents.rows, *rows.row_shape), rows.dtype, **options | {"ctx": ctx})
    with closed_on_error(tensor):
        _take(tensor, saved, states if optimizer_state else [])
    return tensor


def restore(tensor: Tensor, folder: Name, filesystem: Any) -> None:
    tensor._settle()
    saved = Checkpoint(tensor._ctx, "tensor", folder, filesystem)
    rows, *states = saved.contents.columns
    shape = saved.contents.rows, *rows.row_shape
    if (shape, rows.dtype) != (tuple(tensor.shape), tensor._dtype):
        raise ValueError(
            f"{saved.place.label} has shape {shape} and dtype {rows.dtype.name}, but this tensor "
            f"has {tensor.shape} and {tensor._dtype.name}; use load to make a tensor that fits"
        )
    saved.check_fits(states, _columns(tensor)[1:])
    on_all_ranks(tensor._ctx, lambda: saved.verify(tensor.local_range))
    _take(tensor, saved, states)


def _take(tensor: Tensor, saved: Checkpoint, state_columns: list[Column]) -> None:
    states = {
        column.name: tensor._add_state(column.name, column.dtype, column.row_shape)
        for column in state_columns
        if tensor._is_whole
    }
    others = [state for name, state in tensor._states().items() if name not in states]
    targets, own = [tensor, *states.values()], tensor.local_range

    def fill() -> None:
        for column, target in enumerate(targets):
            saved.fill(target, column)
        for state in others:
            with room(tensor._ctx, row_bytes(state)) as step:
                for start, stop in spans(own, step):
                    state._absorb(start, np.zeros((stop - start, *state.shape[1:]), state._dtype))

    with changing(*targets, *others):
        on_all_ranks(tensor._ctx, fill)
    saved.restore_notes(tensor)
