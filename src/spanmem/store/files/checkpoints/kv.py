"""Saves and loads a `KVStore` with its optimizer's states. All ranks call these together.

The columns are the keys, the rows, and then the states. On loading, each rank reads an even share
of them, and sends the keys to their owners.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.context import resolve
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.base import ROWS
from spanmem.store.files.batching import in_lockstep, reserve_batch
from spanmem.store.files.checkpoints.folder import CheckpointReader, ColumnOpener, schema_of, write
from spanmem.store.files.checkpoints.manifest import CheckpointColumn
from spanmem.store.files.types import FileBackedKV, HostRows, PathName, SomeKV
from spanmem.store.kernels.dtypes import INT64

_KEYS = CheckpointColumn(name="keys", dtype=INT64, row_shape=())


def save(store: FileBackedKV, folder: PathName, overwrite: bool, filesystem: Any) -> None:
    store.backend.barrier()
    columns = [_KEYS, *_value_columns(store)]

    def write_columns(open_column: ColumnOpener) -> None:
        with ExitStack() as files:
            appenders = [files.enter_context(open_column(index)) for index in range(len(columns))]
            for arrays in store.backend.iter_local([store.column_name, *store.states()]):
                if len(arrays[0]):
                    for append, array in zip(appenders, arrays, strict=True):
                        append(array)

    schema = schema_of(store, "kv", columns)
    write(store.ctx, schema, write_columns, folder, overwrite, filesystem)


def load(
    make_store: Callable[..., SomeKV],
    folder: PathName,
    filesystem: Any,
    optimizer_state: bool,
    options: dict[str, Any],
) -> SomeKV:
    ctx = resolve(options.get("ctx"))
    saved = CheckpointReader(ctx, "kv", folder, filesystem)
    keys, rows, *states = saved.manifest.columns
    options = {"capacity": saved.manifest.rows} | options | {"ctx": ctx}
    store = make_store(rows.row_shape[0], rows.dtype, **options)
    with closed_on_error(store):
        _read_into(store, saved, [keys, rows, *states] if optimizer_state else [keys, rows])
    return store


def restore(store: FileBackedKV, folder: PathName, filesystem: Any) -> None:
    """Load in place. No key changes until the whole checkpoint has been verified."""
    store.backend.barrier()
    ctx = store.ctx
    saved = CheckpointReader(ctx, "kv", folder, filesystem)
    saved.check_fits(saved.manifest.columns[1:], _value_columns(store))
    own_share = even_share(saved.manifest.rows, ctx.rank, ctx.size)
    on_all_ranks(ctx, lambda: saved.verify(own_share))
    _read_into(store, saved, list(saved.manifest.columns))


def _value_columns(store: FileBackedKV) -> list[CheckpointColumn]:
    """Return the column of the rows, and then one for each state."""
    return [
        CheckpointColumn(name=name, dtype=each.numpy_dtype, row_shape=(each.width,))
        for name, each in [(ROWS, store), *store.states().items()]
    ]


def _read_into(
    store: FileBackedKV, saved: CheckpointReader, columns: list[CheckpointColumn]
) -> None:
    """Replace the store's keys with the first ``columns`` of a checkpoint. Other states are 0."""
    ctx = store.ctx
    for state in columns[2:]:
        store.add_state(state.name, state.dtype, state.row_shape)
    names = [column.name for column in columns[1:]]
    unsaved_states = [column for column in _value_columns(store) if column.name not in names]

    def read_batches() -> Generator[Sequence[HostRows]]:
        width = sum(column.row_bytes for column in columns + unsaved_states)
        own_share = even_share(saved.manifest.rows, ctx.rank, ctx.size)
        with reserve_batch(ctx, width, copies=2) as batch_rows:
            readers = [saved.read(index, own_share, batch_rows) for index in range(len(columns))]
            yield from zip(*readers, strict=True)

    def put(arrays: Sequence[HostRows]) -> None:
        keys, *values = arrays
        by_name = dict(zip(names, values, strict=True))
        for state in unsaved_states:
            by_name[state.name] = np.zeros((len(keys), *state.row_shape), state.dtype)
        store.backend.put(keys, by_name)

    empty_batch = [np.empty((0, *column.row_shape), column.dtype) for column in columns]
    store.backend.barrier()
    on_all_ranks(ctx, store.backend.clear)
    saved.restore_notes(store)
    in_lockstep(ctx, read_batches(), empty_batch, put)
    store.backend.barrier()
