"""Saves and restores a key-value store with its states."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.context import resolve
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.batching import collective_write, in_rounds, reserve_batch
from spanmem.store.files.checkpoints import folder as checkpoint
from spanmem.store.files.checkpoints.folder import CheckpointReader, ColumnOpener
from spanmem.store.files.checkpoints.manifest import CheckpointColumn, CheckpointSchema
from spanmem.store.files.types import FileBackedKV, HostRows, PathName, SomeKeyed


def _columns(store: FileBackedKV) -> list[CheckpointColumn]:
    named = [("rows", store), *store.states().items()]
    keys = CheckpointColumn("keys", np.dtype(np.int64), ())
    return [
        keys,
        *(CheckpointColumn(name, each.numpy_dtype, (each.width,)) for name, each in named),
    ]


def save(store: FileBackedKV, folder: PathName, overwrite: bool, filesystem: Any) -> None:
    def fill(open_column: ColumnOpener) -> None:
        with ExitStack() as files:
            appenders = [files.enter_context(open_column(i)) for i in range(len(columns))]
            for keys, values in store._blocks():
                arrays = [keys, *(values[column.name] for column in columns[1:])]
                for append, array in zip(appenders, arrays, strict=True):
                    append(array)

    store._settle()
    columns = _columns(store)
    outline = CheckpointSchema("kv", columns, checkpoint.notes_of(store, columns))
    checkpoint.write(store.ctx, outline, fill, folder, overwrite, filesystem)


def load(
    make: Callable[..., SomeKeyed],
    folder: PathName,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeKeyed:
    ctx = resolve(options.get("ctx"))
    saved = CheckpointReader(ctx, "kv", folder, filesystem)
    keys, rows, *states = saved.manifest.columns
    options = {"capacity": saved.manifest.rows} | options | {"ctx": ctx}
    store = make(rows.row_shape[0], rows.dtype, **options)
    with closed_on_error(store):
        _take(store, saved, [keys, rows, *states] if optimizer_state else [keys, rows])
    return store


def restore(store: FileBackedKV, folder: PathName, filesystem: Any) -> None:
    store._settle()
    ctx = store.ctx
    saved = CheckpointReader(ctx, "kv", folder, filesystem)
    saved.check_fits(saved.manifest.columns[1:], _columns(store)[1:])
    on_all_ranks(ctx, lambda: saved.verify(even_share(saved.manifest.rows, ctx.rank, ctx.size)))
    _take(store, saved, list(saved.manifest.columns))


def _take(store: FileBackedKV, saved: CheckpointReader, columns: list[CheckpointColumn]) -> None:
    ctx = store.ctx
    for state in columns[2:]:
        store.add_state(state.name, state.dtype, state.row_shape)
    names = [column.name for column in columns[1:]]
    others = [column for column in _columns(store)[1:] if column.name not in names]

    def pieces() -> Generator[Sequence[HostRows]]:
        with reserve_batch(
            ctx, sum(column.row_bytes for column in columns + others), copies=2
        ) as step:
            own = even_share(saved.manifest.rows, ctx.rank, ctx.size)
            yield from zip(*(saved.read(i, own, step) for i in range(len(columns))), strict=True)

    def put(arrays: Sequence[HostRows]) -> None:
        keys, *values = arrays
        zeros = {c.name: np.zeros((len(keys), *c.row_shape), c.dtype) for c in others}
        store._put_columns(keys, dict(zip(names, values, strict=True)) | zeros)

    with collective_write(store):
        on_all_ranks(ctx, store._clear)
        saved.restore_notes(store)
        in_rounds(ctx, pieces(), [np.empty((0, *c.row_shape), c.dtype) for c in columns], put)
