"""`KVStore`: rows that all ranks read and write by any 64-bit keys."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context, resolve_joined
from spanmem.device.arrays import Array
from spanmem.memory.owner import MemoryOwner
from spanmem.store.backend.arguments import checked_row_type
from spanmem.store.backend.base import ROWS
from spanmem.store.backend.kv import KEY_DTYPE, KVBackend
from spanmem.store.backend.operands import rows_as_library
from spanmem.store.kernels.dtypes import INT64, DType, RowType, as_dtype, is_torch_dtype, to_torch
from spanmem.store.kv_files import KVFiles
from spanmem.store.placement.sharded import locations_for

_HASH_SKEW = 1.03  # how much more than an even share of the keys a rank makes room for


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
        joined = resolve_joined(ctx)
        joined.runtime.activate()

        def check() -> tuple[RowType, list[str]]:
            rows = whole_number("capacity", capacity, 0)
            row_type = checked_row_type(dtype, rows, [whole_number("width", width, 1)])
            return row_type, locations_for(joined.runtime, location)

        def describe(checked: tuple[RowType, list[str]]) -> str:
            return f"a KVStore of {width} {checked[0].dtype} at {location}"

        row_type, locations = check_consistent(joined, check, describe)
        own_keys = int(capacity * _HASH_SKEW / joined.size) if joined.size > 1 else int(capacity)
        self.backend = KVBackend(joined, row_type, locations, own_keys)
        """Internal: holds the index and the columns, and runs the calls. States share it."""
        self.column_name = ROWS
        """Internal: the column of the backend that this object stands for."""
        self.row_type = row_type
        """Internal: the dtype and shape of a row of that column."""
        self.reports_torch_dtype = is_torch_dtype(dtype)
        """Internal: whether `dtype` and `items` are torch's."""

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return self.row_type.shape[0]

    @property
    def dtype(self) -> Any:
        """The dtype: torch's if the store was made with one of those, and otherwise NumPy's."""
        return to_torch(self.numpy_dtype) if self.reports_torch_dtype else self.numpy_dtype

    @property
    def location(self) -> str:
        """Where this rank's rows lie now: "cuda", "cpu" or "disk". Ranks may differ."""
        self.backend.check_open()
        return self.backend.columns[self.column_name].location

    @property
    def local_count(self) -> int:
        """The number of keys that this rank holds."""
        self.backend.check_open()
        return self.backend.key_count

    def count(self) -> int:
        """Return the number of keys over all ranks, which all call this together."""
        self.backend.barrier()
        return sum(all_gather(self.backend.key_count, self.ctx))

    def put(self, keys: Any, rows: Any) -> None:
        """Add or replace rows. Of equal keys one whole row wins: within a rank, the last.

        ``rows`` has the store's dtype, and is copied. If the store cannot grow, this raises
        `OutOfMemory` on all ranks, and may have stored some of the keys.
        """
        self.backend.put(keys, {self.column_name: rows})

    def get(self, keys: Any) -> tuple[Any, Any]:
        """Return the rows, with zeros where a key is absent, and whether each key was found.

        Both are of the keys' library, on their device and stream.
        """
        return self.backend.get(self.column_name, keys)

    def delete(self, keys: Any) -> None:
        """Remove keys, passing over absent ones. Their room is kept for later keys."""
        self.backend.delete(keys)

    def items(self) -> tuple[Any, Any]:
        """Return this rank's keys and rows, in no order, as host copies outside the budget."""
        keys, rows = zip(*self.backend.iter_local([self.column_name]), strict=True)
        return self._for_caller(np.concatenate(keys), np.concatenate(rows))

    def iter_items(self) -> Iterator[tuple[Any, Any]]:
        """Yield `items` in batches. No other rank takes part. Put no new keys meanwhile."""
        for keys, rows in self.backend.iter_local([self.column_name]):
            if len(keys):
                yield self._for_caller(keys, rows)

    def close(self) -> None:
        """Free this rank's part, optimizer state included."""
        if self.is_whole:
            self.backend.close()

    def __repr__(self) -> str:
        return f"<spanmem.KVStore of {self.width} {self.numpy_dtype}>"

    def _for_caller(self, keys: Array, rows: Array) -> tuple[Any, Any]:
        """Return host keys and rows in the library, and with the dtype of keys, that were used."""
        library = "torch" if self.reports_torch_dtype else "numpy"
        key_type = RowType(as_dtype(self.notes.get(KEY_DTYPE, INT64)), ())
        library_keys = rows_as_library(keys, key_type, library)
        return library_keys, rows_as_library(rows, self.row_type, library)

    # The rest is for files and optimizers.

    @property
    def ctx(self) -> Context:
        """Internal: the context of the ranks that share the store."""
        return self.backend.ctx

    @property
    def numpy_dtype(self) -> DType:
        """Internal: the dtype as NumPy's."""
        return self.row_type.dtype

    @property
    def is_whole(self) -> bool:
        """Internal: whether this stands for the rows, and not for an optimizer's state."""
        return self.column_name == ROWS

    @property
    def notes(self) -> dict[str, Any]:
        """Internal: the JSON values that a checkpoint keeps."""
        return self.backend.notes

    def mark_restored(self) -> None:
        """Internal: note that the rows have come from a checkpoint or other files."""
        self.backend.restored = True

    def states(self) -> dict[str, "KVStore"]:
        """Internal: return the optimizer's states by name. A state has none of its own."""
        if not self.is_whole:
            return {}
        states = {}
        for name, column in self.backend.columns.items():
            if name != ROWS:
                state = KVStore.__new__(KVStore)
                vars(state).update(vars(self), column_name=name, row_type=column.row_type)
                states[name] = state
        return states

    def add_state(self, name: str, dtype: Any, row_shape: tuple[int, ...]) -> "KVStore":
        """Internal: return a state, which is made if it is missing. All ranks call this."""
        self.backend.ensure_state(name, RowType(as_dtype(dtype), tuple(row_shape)))
        return self.states()[name]
