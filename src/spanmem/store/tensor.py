"""`DistTensor`: rows that all ranks read and write by their numbers."""

from typing import Any, NoReturn

import numpy as np

from spanmem.context import Context, resolve_joined
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.owner import MemoryOwner
from spanmem.store.backend.arguments import checked_tensor_spec
from spanmem.store.backend.base import ROWS
from spanmem.store.backend.fast_gather import FastGather
from spanmem.store.backend.operands import as_library
from spanmem.store.backend.tensor import TensorBackend
from spanmem.store.backend.window import TensorWindow
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels.dtypes import DType, RowType, as_dtype, is_torch_dtype, to_torch
from spanmem.store.placement.sharded import MAPPED_LAYOUTS, ShardedColumn
from spanmem.store.tensor_files import TensorFiles


class DistTensor(TensorFiles, MemoryOwner):
    """One tensor, of zeros at first, whose rows are shared out among the ranks.

    ``layout`` is "continuous", "chunked", "distributed" or "hierarchy", and ``location`` is "cuda",
    "cpu" or "disk". ``cache`` is a `Cache` or its size. ``partition`` has each rank's row count.

    All ranks make it together. They also call `gather` and `scatter` together, with any ids or
    none, unless "continuous" or "chunked" was asked for by name.
    """

    backend: TensorBackend
    """Internal: holds the columns, and runs the calls. Sub-tensors and states share it."""
    window: TensorWindow
    """Internal: the part of the backend that this tensor stands for."""
    reports_torch_dtype: bool
    """Internal: whether `dtype` and the default views are torch's."""
    is_closed: bool
    """Internal: whether this object was closed. The backend has a flag of its own."""

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        layout: str = "auto",
        location: str = "auto",
        cache: Cache | float | str | None = None,
        *,
        partition: Any = None,
        ctx: Context | None = None,
    ) -> None:
        ctx = resolve_joined(ctx)
        ctx.runtime.activate()
        spec = checked_tensor_spec(ctx, shape, dtype, layout, location, cache, partition)
        backend = TensorBackend(ctx, spec)
        window = TensorWindow(column=ROWS, rows=range(backend.length), row_type=spec.row_type)
        self._open(backend, window, reports_torch_dtype=is_torch_dtype(dtype), owns_backend=True)

    def _open(
        self,
        backend: TensorBackend,
        window: TensorWindow,
        *,
        reports_torch_dtype: bool,
        owns_backend: bool,
    ) -> None:
        self.backend = backend
        self.window = window
        self.reports_torch_dtype = reports_torch_dtype
        self.is_closed = False
        self._owns_backend = owns_backend
        column = self.column()
        self._layout = column.layout
        self._location = column.location
        self._fast_gather = FastGather.of(backend, window)

    def _with_window(self, window: TensorWindow) -> "DistTensor":
        """Return a tensor over another part of the same backend, which it does not own."""
        self._check_not_closed()
        other: DistTensor = DistTensor.__new__(DistTensor)
        other._open(
            self.backend, window, reports_torch_dtype=self.reports_torch_dtype, owns_backend=False
        )
        return other

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows over all ranks, and then a row's sizes."""
        return len(self.window.rows), *self.window.row_type.shape

    @property
    def dtype(self) -> Any:
        """The dtype: torch's if the tensor was made with one of those, and otherwise NumPy's."""
        return to_torch(self.numpy_dtype) if self.reports_torch_dtype else self.numpy_dtype

    @property
    def layout(self) -> str:
        """The layout that was asked for, or the one that "auto" chose. All ranks have the same."""
        return self._layout

    @property
    def location(self) -> str:
        """Where the rows lie: "cuda", "cpu" or "disk". Without a GPU it is never "cuda"."""
        return self._location

    @property
    def local_range(self) -> range:
        """The ids of the rows that this rank holds, which may be none."""
        return self._range_of(self.ctx.rank)

    @property
    def cache_hit_rate(self) -> float:
        """The share of rows that this rank's cache had, of those that it was asked for."""
        hits, misses = self.backend.cache_counts()
        return hits / max(hits + misses, 1)

    def gather(self, ids: Any, check: bool = True, *, dtype: Any = None) -> Any:
        """Return the rows of ``ids``, of their library and on their device, cast to any ``dtype``.

        A negative id gives zeros. One past the end raises `IndexError`; without ``check`` it gives
        zeros too, and the call does not wait for the GPU unless rows are remote or on the disk.
        """
        if self._fast_gather and dtype is None:
            rows = self._fast_gather(ids, bool(check))
            if rows is not None:
                return rows
        return self._backend_for_call().gather(self.window, ids, check, dtype)

    def scatter(self, ids: Any, rows: Any, check: bool = True) -> None:
        """Write ``rows``, which have the tensor's dtype. On return every rank sees them.

        Of equal ids one whole row wins: within a rank, the last. Negative ids are passed over.
        """
        self._backend_for_call().scatter(self.window, ids, rows, check, add=False)

    def scatter_add(self, ids: Any, rows: Any, check: bool = True) -> None:
        """Like `scatter`, but add every one of ``rows`` to what is there. Integers wrap."""
        self._backend_for_call().scatter(self.window, ids, rows, check, add=True)

    def __getitem__(self, index: Any) -> Any:
        """`gather` some ids. Slices of the first two axes give a sub-tensor on the same memory."""
        parts: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
        if len(parts) == 1 and not isinstance(parts[0], slice):
            return self.gather(self._from_the_end(parts[0]))
        max_slices = min(len(self.shape), 2)
        are_plain_slices = all(isinstance(part, slice) and part.step in (None, 1) for part in parts)
        if not (0 < len(parts) <= max_slices and are_plain_slices):
            raise IndexError(
                f"a sub-tensor takes up to {max_slices} slices with no step, not {index!r}"
            )
        return self._with_window(self.window.narrowed(*parts))

    def __setitem__(self, ids: Any, rows: Any) -> None:
        """`scatter` rows, with the check of the ids."""
        self.scatter(self._from_the_end(ids), rows)

    def _from_the_end(self, index: Any) -> Any:
        """Read ``x[-1]`` as Python does. In an array of ids, a negative one is padding."""
        if not isinstance(index, int | np.integer) or index >= 0:
            return index
        position = int(index) + len(self)
        # One before the start is made one past the end, which raises on all ranks of the call.
        return position if position >= 0 else -int(index)

    def __len__(self) -> int:
        """Return the number of rows over all ranks."""
        return len(self.window.rows)

    def __iter__(self) -> NoReturn:
        raise TypeError("a DistTensor cannot be iterated; use gather() or local()")

    def local(self, library: str | None = None) -> Any:
        """Return a writable view of this rank's rows. It keeps them alive, even after `close`.

        ``library`` is "numpy", "cupy" or "torch": by default torch for a torch dtype, and else the
        one for where they lie. Other ranks see what is written after a `barrier`.
        """
        return self._view(self.ctx.rank, self.local_range, library)

    def chunks(self, library: str | None = None) -> list[Any]:
        """Return every rank's `local` view, for a continuous or chunked layout."""
        self._check_layout("chunks()", MAPPED_LAYOUTS)
        return [self._view(rank, self._range_of(rank), library) for rank in range(self.ctx.size)]

    def whole(self, library: str | None = None) -> Any:
        """Return all rows as one view like `local`'s, for a continuous layout."""
        self._check_layout("whole()", ("continuous",))
        return self._view(0, range(len(self)), library)

    def flush(self) -> None:
        """Write back and empty the caches, so that views and gathers agree. All ranks call this."""
        self._backend_for_call().flush_caches(alone=False, drop=True)

    def close(self) -> None:
        """Free this rank's part, optimizer state included. A sub-tensor closes only itself."""
        self.is_closed = True
        self._fast_gather = None
        if self._owns_backend:
            self.backend.close()

    def __repr__(self) -> str:
        placement = f"{self.layout} on {self.location}"
        return f"<spanmem.DistTensor {self.shape} {self.numpy_dtype}, {placement}>"

    def _backend_for_call(self) -> TensorBackend:
        """Raise if this is a closed sub-tensor. A closed backend raises by itself, on all ranks."""
        if not self._owns_backend:
            self._check_not_closed()
        return self.backend

    def _check_not_closed(self) -> None:
        if self.is_closed:
            raise ValueError("this DistTensor is closed")

    def _range_of(self, rank: int) -> range:
        """Return the rows of this tensor, which may be a sub-tensor, that lie in a rank's shard."""
        rows = self.window.rows
        shard = self.backend.sharding.range_of(rank)
        start = min(max(shard.start - rows.start, 0), len(rows))
        stop = min(max(shard.stop - rows.start, 0), len(rows))
        return range(start, stop)

    def _check_layout(self, what: str, layouts: tuple[str, ...]) -> None:
        if self.ctx.size > 1 and self.layout not in layouts:
            raise ValueError(
                f"{what} needs a {' or '.join(layouts)} tensor, and this one is {self.layout}; "
                "use gather() or local()"
            )

    def _view(self, rank: int, rows: range, library: str | None) -> Any:
        self._check_not_closed()
        native = "cupy" if self.location == "cuda" else "numpy"
        library = library or ("torch" if self.reports_torch_dtype else native)
        if library not in (native, "torch"):
            raise ValueError(
                f"rows at {self.location!r} are viewed by {native!r} or 'torch', not {library!r}"
            )
        self.backend.flush_caches(alone=True, drop=True)
        return self.raw_view(rank, rows, library)

    # The rest is for files, optimizers and graphs.

    @property
    def ctx(self) -> Context:
        """Internal: the context of the ranks that share the tensor."""
        return self.backend.ctx

    @property
    def numpy_dtype(self) -> DType:
        """Internal: the dtype as NumPy's."""
        return self.window.row_type.dtype

    @property
    def is_whole(self) -> bool:
        """Internal: whether this is neither a sub-tensor nor an optimizer's state."""
        all_rows = range(self.backend.length)
        return self.window == TensorWindow(ROWS, all_rows, self.column().row_type)

    @property
    def notes(self) -> dict[str, Any]:
        """Internal: the JSON values that a checkpoint keeps. Only a whole tensor has any."""
        return self.backend.notes if self.is_whole else {}

    def check_open(self) -> None:
        """Internal: raise if this tensor, or the one that it is a part of, is closed."""
        self._check_not_closed()
        self.backend.check_open()

    def column(self) -> ShardedColumn:
        """Internal: return the column of the backend that the window is in."""
        self.backend.check_open()
        return self.backend.columns[self.window.column]

    def is_read_alone(self, check: bool) -> bool:
        """Internal: return whether `gather` needs no other rank."""
        return self.backend.is_read_alone(self.window, check)

    def raw_view(self, rank: int, rows: range, library: str = "numpy") -> Any:
        """Internal: return a view of rows from a rank's shard on, without flushing the caches."""
        window = self.window
        column = self.column()
        whole_row = column.row_type
        first_in_shard = window.rows.start + rows.start - self.backend.sharding.bounds[rank]
        address = column.addresses[rank] + first_in_shard * whole_row.nbytes
        gpu = self.backend.gpu if self.location == "cuda" else None
        data = arrays.view(address, len(rows) * whole_row.nbytes, column.region, gpu)
        view = as_library(data, whole_row, len(rows), library)
        if window.row_type.shape == whole_row.shape:
            return view
        element = RowType(whole_row.dtype, whole_row.shape[1:])
        start = window.offset // max(element.nbytes, 1)
        return view[:, start : start + window.row_type.shape[0]]

    def read_local(self, start: int, stop: int) -> Array:
        """Internal: return a host copy of some of this rank's rows."""
        return self.backend.read_local(self.window, range(start, stop))

    def write_local(self, start: int, values: Array) -> None:
        """Internal: write some of this rank's rows. Other ranks see them after `flush`."""
        self.backend.write_local(self.window, start, values)

    def mark_restored(self) -> None:
        """Internal: note that the rows have come from a checkpoint or other files."""
        self.backend.restored = True

    def states(self) -> dict[str, "DistTensor"]:
        """Internal: return the optimizer's states by name. Only a whole tensor has any."""
        if not self.is_whole:
            return {}
        return {
            name: self._with_window(TensorWindow(name, self.window.rows, column.row_type))
            for name, column in self.backend.columns.items()
            if name != ROWS
        }

    def add_state(self, name: str, dtype: Any, row_shape: tuple[int, ...]) -> "DistTensor":
        """Internal: return a state, which is made if it is missing. All ranks call this."""
        self.backend.ensure_state(name, RowType(as_dtype(dtype), tuple(row_shape)))
        return self.states()[name]
