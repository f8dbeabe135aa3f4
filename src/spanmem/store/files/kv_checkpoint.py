"""Saves and restores a key-value store with its states."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from spanmem.collectives.cutting import even_share
from spanmem.context import resolve
from spanmem.files.agreement import on_all_ranks
from spanmem.memory.holder import closed_on_error
from spanmem.store.files import checkpoint
from spanmem.store.files.checkpoint import Checkpoint, Opener
from spanmem.store.files.contents import Column, Outline
from spanmem.store.files.pieces import changing, in_rounds, room
from spanmem.store.files.seams import Keyed, Name, Rows, SomeKeyed


def _columns(store: Keyed) -> list[Column]:
    named = [("rows", store), *store._states().items()]
    keys = Column("keys", np.dtype(np.int64), ())
    return [keys, *(Column(name, each._dtype, (each.width,)) for name, each in named)]


def save(store: Keyed, folder: Name, overwrite: bool, filesystem: Any) -> None:
    def fill(open_column: Opener) -> None:
        with ExitStack() as files:
            appenders = [files.enter_context(open_column(i)) for i in range(len(columns))]
            for keys, values in store._blocks():
                arrays = [keys, *(values[column.name] for column in columns[1:])]
                for append, array in zip(appenders, arrays, strict=True):
                    append(array)

    store._settle()
    columns = _columns(store)
    outline = Outline("kv", columns, checkpoint.notes_of(store, columns))
    checkpoint.write(store._ctx, outline, fill, folder, overwrite, filesystem)


def load(
    make: Callable[..., SomeKeyed],
    folder: Name,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeKeyed:
    ctx = resolve(options.get("ctx"))
    saved = Checkpoint(ctx, "kv", folder, filesystem)
    keys, rows, *states = saved.contents.columns
    options = {"capacity": saved.contents.rows} | options | {"ctx": ctx}
    store = make(rows.row_shape[0], rows.dtype, **options)
    with closed_on_error(store):
        _take(store, saved, [keys, rows, *states] if optimizer_state else [keys, rows])
    return store


def restore(store: Keyed, folder: Name, filesystem: Any) -> None:
    store._settle()
    ctx = store._ctx
    saved = Checkpoint(ctx, "kv", folder, filesystem)
    saved.check_fits(saved.contents.columns[1:], _columns(store)[1:])
    on_all_ranks(ctx, lambda: saved.verify(even_share(saved.contents.rows, ctx.rank, ctx.size)))
    _take(store, saved, list(saved.contents.columns))


def _take(store: Keyed, saved: Checkpoint, columns: list[Column]) -> None:
    ctx = store._ctx
    for state in columns[2:]:
        store._add_state(state.name, state.dtype, state.row_shape)
    names = [column.name for column in columns[1:]]
    others = [column for column in _columns(store)[1:] if column.name not in names]

    def pieces() -> Generator[Sequence[Rows]]:
        with room(ctx, sum(column.row_bytes for column in columns + others), copies=2) as step:
            own = even_share(saved.contents.rows, ctx.rank, ctx.size)
            yield from zip(*(saved.read(i, own, step) for i in range(len(columns))), strict=True)

    def put(arrays: Sequence[Rows]) -> None:
        keys, *values = arrays
        zeros = {c.name: np.zeros((len(keys), *c.row_shape), c.dtype) for c in others}
        store._put_columns(keys, dict(zip(names, values, strict=True)) | zeros)

    with changing(store):
        on_all_ranks(ctx, store._clear)
        saved.restore_notes(store)
        in_rounds(ctx, pieces(), [np.empty((0, *c.row_shape), c.dtype) for c in columns], put)
