"""Saves and restores a key-value store with its states."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from spanmem.context import Context, resolve
from spanmem.files.agreement import on_all_ranks
from spanmem.store.files import checkpoint
from spanmem.store.files.checkpoint import Appenders, Checkpoint
from spanmem.store.files.contents import Column
from spanmem.store.files.pieces import changing, closed_on_error, in_rounds, room
from spanmem.store.files.publishing import Name
from spanmem.store.files.seams import Keyed, Rows

_Keyed = TypeVar("_Keyed", bound=Keyed)


def _columns(store: Keyed) -> list[Column]:
    named = [("rows", store), *store._states().items()]
    keys = Column("keys", np.dtype(np.int64), ())
    return [keys, *(Column(name, each._dtype, (each.width,)) for name, each in named)]


def save(store: Keyed, folder: Name, overwrite: bool, filesystem: Any) -> None:
    def fill(appenders: Appenders) -> None:
        for keys, values in store._blocks():
            arrays = [keys, *(values[column.name] for column in columns[1:])]
            for append, array in zip(appenders, arrays, strict=True):
                append(array)

    store._settle()
    columns = _columns(store)
    checkpoint.write(store, "kv", columns, fill, folder, overwrite, filesystem)


def load(
    make: Callable[..., _Keyed], folder: Name, filesystem: Any, options: dict[str, Any]
) -> _Keyed:
    saved = Checkpoint(resolve(options.get("ctx")), "kv", folder, filesystem)
    rows = saved.contents.columns[1]
    store = make(rows.row_shape[0], rows.dtype, **{"capacity": saved.contents.rows} | options)
    with closed_on_error(store):
        _take(store, saved)
    return store


def restore(store: Keyed, folder: Name, filesystem: Any) -> None:
    store._settle()
    saved = Checkpoint(store._ctx, "kv", folder, filesystem)
    saved.check_fits(saved.contents.columns[1:], _columns(store)[1:])
    on_all_ranks(store._ctx, lambda: saved.verify(_share(store._ctx, saved)))
    _take(store, saved)


def _share(ctx: Context, saved: Checkpoint) -> range:
    rows = saved.contents.rows
    return range(rows * ctx.rank // ctx.size, rows * (ctx.rank + 1) // ctx.size)


def _take(store: Keyed, saved: Checkpoint) -> None:
    ctx, columns = store._ctx, saved.contents.columns
    for state in columns[2:]:
        store._add_state(state.name, state.dtype, state.row_shape)
    names = [column.name for column in columns[1:]]
    others = [column for column in _columns(store)[1:] if column.name not in names]

    def pieces() -> Generator[Sequence[Rows]]:
        with room(ctx, sum(column.row_bytes for column in columns + others), copies=2) as step:
            own = _share(ctx, saved)
            yield from zip(*(saved.read(i, own, step) for i in range(len(columns))), strict=True)

    def put(arrays: Sequence[Rows]) -> None:
        keys, *values = arrays
        zeros = {c.name: np.zeros((len(keys), *c.row_shape), c.dtype) for c in others}
        store._put_columns(keys, dict(zip(names, values, strict=True)) | zeros)

    with changing(store):
        on_all_ranks(ctx, store._clear)
        saved.restore_notes(store)
        in_rounds(ctx, pieces(), [np.empty((0, *c.row_shape), c.dtype) for c in columns], put)
