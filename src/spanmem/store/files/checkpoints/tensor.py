"""Saves and restores a tensor with its states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.context import resolve
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.batching import (
    collective_write,
    for_each_local_batch,
    reserve_batch,
    row_bytes,
)
from spanmem.store.files.checkpoints import folder as checkpoint
from spanmem.store.files.checkpoints.folder import CheckpointReader, ColumnOpener
from spanmem.store.files.checkpoints.manifest import CheckpointColumn, CheckpointSchema
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor


def _columns(tensor: FileBackedTensor) -> list[CheckpointColumn]:
    named = [("rows", tensor), *tensor.states().items()]
    return [CheckpointColumn(name, each.numpy_dtype, tuple(each.shape[1:])) for name, each in named]


def save(tensor: FileBackedTensor, folder: PathName, overwrite: bool, filesystem: Any) -> None:
    def fill(open_column: ColumnOpener) -> None:
        for column, each in enumerate(tensors):
            with open_column(column) as append:
                for_each_local_batch(each, append)

    tensor._settle()
    tensors = [tensor, *tensor.states().values()]
    for state in tensors[1:]:
        state._settle()
    columns = _columns(tensor)
    outline = CheckpointSchema("tensor", columns, checkpoint.notes_of(tensor, columns))
    checkpoint.write(tensor.ctx, outline, fill, folder, overwrite, filesystem)


def load(
    make: Callable[..., SomeTensor],
    folder: PathName,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeTensor:
    ctx = resolve(options.get("ctx"))
    saved = CheckpointReader(ctx, "tensor", folder, filesystem)
    rows, *states = saved.manifest.columns
    tensor = make((saved.manifest.rows, *rows.row_shape), rows.dtype, **options | {"ctx": ctx})
    with closed_on_error(tensor):
        _take(tensor, saved, states if optimizer_state else [])
    return tensor


def restore(tensor: FileBackedTensor, folder: PathName, filesystem: Any) -> None:
    tensor._settle()
    saved = CheckpointReader(tensor.ctx, "tensor", folder, filesystem)
    rows, *states = saved.manifest.columns
    shape = saved.manifest.rows, *rows.row_shape
    if (shape, rows.dtype) != (tuple(tensor.shape), tensor.numpy_dtype):
        raise ValueError(
            f"{saved.place.label} has shape {shape} and dtype {rows.dtype.name}, but this tensor "
            f"has {tensor.shape} and {tensor.numpy_dtype.name}; use load to make a tensor that fits"
        )
    saved.check_fits(states, _columns(tensor)[1:])
    on_all_ranks(tensor.ctx, lambda: saved.verify(tensor.local_range))
    _take(tensor, saved, states)


def _take(
    tensor: FileBackedTensor, saved: CheckpointReader, state_columns: list[CheckpointColumn]
) -> None:
    states = {
        column.name: tensor.add_state(column.name, column.dtype, column.row_shape)
        for column in state_columns
        if tensor.is_whole
    }
    others = [state for name, state in tensor.states().items() if name not in states]
    targets, own = [tensor, *states.values()], tensor.local_range

    def fill() -> None:
        for column, target in enumerate(targets):
            saved.fill(target, column)
        for state in others:
            with reserve_batch(tensor.ctx, row_bytes(state)) as step:
                for start, stop in split_rows(own, step):
                    state.write_local(
                        start, np.zeros((stop - start, *state.shape[1:]), state.numpy_dtype)
                    )

    with collective_write(*targets, *others):
        on_all_ranks(tensor.ctx, fill)
    saved.restore_notes(tensor)
