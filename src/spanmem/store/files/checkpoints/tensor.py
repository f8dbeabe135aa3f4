"""Saves and loads a `DistTensor` with its optimizer's states. All ranks call these together."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.context import resolve
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.base import ROWS
from spanmem.store.files.batching import (
    collective_write,
    for_each_local_batch,
    reserve_batch,
    row_bytes,
)
from spanmem.store.files.checkpoints.folder import CheckpointReader, ColumnOpener, schema_of, write
from spanmem.store.files.checkpoints.manifest import CheckpointColumn
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor


def save(tensor: FileBackedTensor, folder: PathName, overwrite: bool, filesystem: Any) -> None:
    tensor.flush()
    states = list(tensor.states().values())
    for state in states:
        state.flush()

    def write_columns(open_column: ColumnOpener) -> None:
        for column, source in enumerate([tensor, *states]):
            with open_column(column) as append:
                for_each_local_batch(source, append)

    schema = schema_of(tensor, "tensor", _columns(tensor))
    write(tensor.ctx, schema, write_columns, folder, overwrite, filesystem)


def load(
    make_tensor: Callable[..., SomeTensor],
    folder: PathName,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeTensor:
    ctx = resolve(options.get("ctx"))
    saved = CheckpointReader(ctx, "tensor", folder, filesystem)
    rows, *states = saved.manifest.columns
    shape = saved.manifest.rows, *rows.row_shape
    tensor = make_tensor(shape, rows.dtype, **options | {"ctx": ctx})
    with closed_on_error(tensor):
        _read_into(tensor, saved, states if optimizer_state else [])
    return tensor


def restore(tensor: FileBackedTensor, folder: PathName, filesystem: Any) -> None:
    """Load in place. No row changes until the whole checkpoint has been verified."""
    tensor.flush()
    saved = CheckpointReader(tensor.ctx, "tensor", folder, filesystem)
    rows, *states = saved.manifest.columns
    shape = saved.manifest.rows, *rows.row_shape
    if shape != tuple(tensor.shape) or rows.dtype != tensor.numpy_dtype:
        raise ValueError(
            f"{saved.place.label} has shape {shape} and dtype {rows.dtype.name}, but this tensor "
            f"has {tensor.shape} and {tensor.numpy_dtype.name}; use load to make a tensor that fits"
        )
    saved.check_fits(states, _columns(tensor)[1:])
    on_all_ranks(tensor.ctx, lambda: saved.verify(tensor.local_range))
    _read_into(tensor, saved, states)


def _columns(tensor: FileBackedTensor) -> list[CheckpointColumn]:
    """Return the column of the rows, and then one for each state."""
    return [
        CheckpointColumn(name=name, dtype=each.numpy_dtype, row_shape=tuple(each.shape[1:]))
        for name, each in [(ROWS, tensor), *tensor.states().items()]
    ]


def _read_into(
    tensor: FileBackedTensor, saved: CheckpointReader, state_columns: list[CheckpointColumn]
) -> None:
    """Read the rows and these states, and zero the others. A sub-tensor takes only the rows."""
    loaded_states = {}
    if tensor.is_whole:
        for column in state_columns:
            state = tensor.add_state(column.name, column.dtype, column.row_shape)
            loaded_states[column.name] = state
    other_states = [state for name, state in tensor.states().items() if name not in loaded_states]
    targets = [tensor, *loaded_states.values()]

    def read_own_rows() -> None:
        for column, target in enumerate(targets):
            saved.fill(target, column)
        for state in other_states:
            _zero_own_rows(state)

    with collective_write(*targets, *other_states):
        on_all_ranks(tensor.ctx, read_own_rows)
    saved.restore_notes(tensor)


def _zero_own_rows(tensor: FileBackedTensor) -> None:
    with reserve_batch(tensor.ctx, row_bytes(tensor)) as batch_rows:
        for start, stop in split_rows(tensor.local_range, batch_rows):
            shape = stop - start, *tensor.shape[1:]
            tensor.write_local(start, np.zeros(shape, tensor.numpy_dtype))
