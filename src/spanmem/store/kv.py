"""Rows that all ranks read and write by any 64-bit keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context, resolve_joined
from spanmem.device.arrays import Array
from spanmem.memory.owner import MemoryOwner
from spanmem.store.backend.arguments import row_form
from spanmem.store.backend.base import ROWS
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.kv import KVBackend
from spanmem.store.backend.operands import as_library
from spanmem.store.kernels.dtypes import INT64, DType, RowType, as_dtype, is_torch_dtype, to_torch
from spanmem.store.kv_files import KVFiles
from spanmem.store.placement.sharded import locations_for

_SKEW = 1.03


class KVStore(KVFiles, MemoryOwner):
    """A row of ``width`` values for each key, in a hash table that grows, shared out by key.

    ``location`` is "cuda", "cpu" or "disk"; with "auto" a rank's part moves down as it outgrows
    each. ``capacity`` makes room for so many keys, over all ranks, at once. An int64 and a uint64
    with the same bits are one key. All ranks make it together, and call `put`, `get`, `delete` and
    `count` together, with any keys or none.
    """

    def __init__(
        self,
        width: int,
        dtype: Any,
        location: str = "auto",
        *,
        capacity: int = 0,
        ctx: Context | None = None,
    ) -> None:
        job = resolve_joined(ctx)
        job.runtime.activate()

        def read() -> tuple[RowType, list[str]]:
            rows = whole_number("capacity", capacity, 0)
            form = row_form(dtype, rows, [whole_number("width", width, 1)])
            return form, locations_for(job.runtime, location)

        form, locations = check_consistent(
            job, read, lambda f: f"a KVStore of {width} {f[0].dtype} at {location}"
        )
        expected = int(capacity * _SKEW / job.size) if job.size > 1 else int(capacity)
        self.backend = KVBackend(job, form, locations, expected)
        """Internal: holds the index and the columns, and runs the calls."""
        self.reports_torch_dtype = is_torch_dtype(dtype)
        """Internal: whether `dtype` and `items` are torch's."""
        self._name, self._form = ROWS, form

    @property
    def width(self) -> int:
        """The values in a row."""
        return self._form.shape[0]

    @property
    def dtype(self) -> Any:
        """NumPy's, or torch's if it was made with one of those."""
        return to_torch(self.numpy_dtype) if self.reports_torch_dtype else self.numpy_dtype

    @property
    def location(self) -> str:
        """Where this rank's rows lie now: "cuda", "cpu" or "disk". Ranks may differ."""
        self.backend.check_open()
        return self.backend.columns[self._name].location

    @property
    def local_count(self) -> int:
        """How many keys this rank holds."""
        self.backend.check_open()
        return self.backend.live

    def count(self) -> int:
        """How many keys all ranks hold. They all call this together."""
        self._settle()
        return sum(all_gather(self.backend.live, self.ctx))

    def put(self, keys: Any, rows: Any) -> None:
        """Add or replace rows. Of equal keys one whole row wins: within a rank, the last.

        ``rows`` has the store's dtype, and is copied. If the store cannot grow, this raises
        `OutOfMemory` on all ranks, and may have stored some of the keys.
        """
        self.backend.put(keys, {self._name: rows})

    def get(self, keys: Any) -> tuple[Any, Any]:
        """The rows, zeros where a key is absent, and whether each was found.

        Both are of the keys' library, on their device and stream.
        """
        return self.backend.get(self._name, keys)

    def delete(self, keys: Any) -> None:
        """Absent keys are passed over. The room is kept for later keys."""
        self.backend.delete(keys)

    def items(self) -> tuple[Any, Any]:
        """This rank's keys and rows, in no order, copied to the host and outside the budget."""
        keys, rows = zip(*self._walk([self._name]), strict=True)
        return self._given(np.concatenate(keys), np.concatenate(rows))

    def iter_items(self) -> Iterator[tuple[Any, Any]]:
        """`items` in batches. No other rank takes part. Put no new keys meanwhile."""
        return (self._given(keys, rows) for keys, rows in self._walk([self._name]) if len(keys))

    def close(self) -> None:
        """Free this rank's part, optimizer state included."""
        if self._name == ROWS:
            self.backend.close()

    def __repr__(self) -> str:
        return f"<spanmem.KVStore of {self.width} {self.numpy_dtype}>"

    def _walk(self, names: Sequence[str]) -> Iterator[list[Array]]:
        self.backend.check_open()
        index, first = self.backend.index, 0
        while index and first <= index.capacity:
            first, block = self.backend.block(index, first, names)
            yield block

    def _given(self, keys: Array, rows: Array) -> tuple[Any, Any]:
        library, kind = (
            "torch" if self.reports_torch_dtype else "numpy",
            self.notes.get("keys", INT64),
        )
        parts = (keys, RowType(as_dtype(kind), ())), (rows, self._form)
        keys, rows = (
            as_library(a.reshape(-1).view(np.uint8), f, len(a), library) for a, f in parts
        )
        return keys, rows

    # For files and optimizers.

    @property
    def ctx(self) -> Context:
        """Internal: the context of the ranks that share the store."""
        return self.backend.ctx

    @property
    def numpy_dtype(self) -> DType:
        """Internal: the dtype as NumPy's."""
        return self._form.dtype

    @property
    def is_whole(self) -> bool:
        """Internal: whether this is not an optimizer's state."""
        return self._name == ROWS

    @property
    def notes(self) -> dict[str, Any]:
        """Internal: the JSON values that a checkpoint keeps."""
        return self.backend.notes

    def _settle(self) -> None:
        with StoreCall(self.backend, "count() or save()") as call, call.validating():
            self.backend.check_open()

    def _mark_restored(self) -> None:
        self.backend.restored = True

    def states(self) -> dict[str, "KVStore"]:
        """Internal: return the optimizer's states by name."""
        states = {}
        for name, column in self.backend.columns.items():
            if name != ROWS == self._name:
                states[name] = state = KVStore.__new__(KVStore)
                vars(state).update(vars(self), _name=name, _form=column.form)
        return states

    def add_state(self, name: str, dtype: Any, row_shape: tuple[int, ...]) -> "KVStore":
        """Internal: return a state, made if it is missing. All ranks call this."""
        self.backend.take_state(name, RowType(as_dtype(dtype), tuple(row_shape)))
        return self.states()[name]

    def _blocks(self) -> Iterator[tuple[Array, dict[str, Array]]]:
        names = [ROWS, *self.states()]
        for keys, *columns in self._walk([self._name, *names[1:]]):
            if len(keys):
                yield keys, dict(zip(names, columns, strict=True))

    def _put_columns(self, keys: Array, columns: Mapping[str, Array]) -> None:
        self.backend.put(keys, columns)

    def _clear(self) -> None:
        self.backend.clear()
