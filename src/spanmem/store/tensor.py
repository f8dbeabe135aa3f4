"""Rows that all ranks read and write by their numbers."""

from typing import Any, NoReturn

import numpy as np

from spanmem.context import Context, resolve_joined
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.owner import MemoryOwner
from spanmem.store.backend import arguments
from spanmem.store.backend.base import ROWS
from spanmem.store.backend.fast_gather import FastGather, quick_gather
from spanmem.store.backend.operands import LIBRARIES, as_library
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
        chosen = arguments.for_a_tensor(ctx, shape, dtype, layout, location, cache, partition)
        store = TensorBackend(ctx, *chosen)
        self._open(
            store, TensorWindow(ROWS, range(store.length), chosen[0]), is_torch_dtype(dtype), True
        )

    def _open(self, store: TensorBackend, window: TensorWindow, in_torch: bool, owns: bool) -> None:
        self.backend = store
        self.window = window
        self.reports_torch_dtype = in_torch
        self.is_closed = False
        self._owns = owns
        column = self.column()
        self._layout, self._location = column.layout, column.location
        self._quick: FastGather | None = quick_gather(store, window)

    def _with(self, window: TensorWindow) -> "DistTensor":
        other = DistTensor.__new__(DistTensor)
        other._open(self._live(), window, self.reports_torch_dtype, False)
        return other

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows of all ranks, and then a row's sizes."""
        return len(self.window.rows), *self.window.form.shape

    @property
    def dtype(self) -> Any:
        """NumPy's, or torch's if it was made with one of those."""
        return to_torch(self.numpy_dtype) if self.reports_torch_dtype else self.numpy_dtype

    @property
    def layout(self) -> str:
        """The one that was asked for, or what "auto" chose. All ranks have the same."""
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
        """The rows of ``ids``, of their library and on their device, cast to ``dtype`` if given.

        A negative id gives zeros. One past the end raises `IndexError`; without ``check`` it gives
        zeros too, and the call does not wait for the GPU unless rows are remote or on the disk.
        """
        if self._quick and dtype is None and (rows := self._quick(ids, bool(check))) is not None:
            return rows
        return self._own_store().gather(self.window, ids, check, dtype)

    def scatter(self, ids: Any, rows: Any, check: bool = True) -> None:
        """Write ``rows``, which have the tensor's dtype. On return every rank sees them.

        Of equal ids one whole row wins: within a rank, the last. Negative ids are passed over.
        """
        self._own_store().scatter(self.window, ids, rows, check, add=False)

    def scatter_add(self, ids: Any, rows: Any, check: bool = True) -> None:
        """Like `scatter`, but add every one of ``rows`` to what is there. Integers wrap."""
        self._own_store().scatter(self.window, ids, rows, check, add=True)

    def __getitem__(self, index: Any) -> Any:
        """`gather`; or with slices of the first two axes, a sub-tensor on the same memory."""
        parts: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, slice) for part in parts) and len(parts) == 1:
            return self.gather(self._from_the_end(parts[0]))
        window, most = self.window, min(len(self.shape), 2)
        if len(parts) > most or not all(
            isinstance(p, slice) and p.step in (None, 1) for p in parts
        ):
            raise IndexError(f"a sub-tensor takes up to {most} slices with no step, not {index!r}")
        rows: range
        kept: range
        rows, form, offset = window.rows[parts[0]], window.form, window.offset
        if len(parts) == 2:
            kept, inner = range(form.shape[0])[parts[1]], RowType(form.dtype, form.shape[1:])
            form = RowType(form.dtype, (len(kept), *inner.shape))
            offset += kept.start * inner.nbytes
        return self._with(
            TensorWindow(window.column, range(rows.start, rows.start + len(rows)), form, offset)
        )

    def __setitem__(self, ids: Any, rows: Any) -> None:
        """`scatter`, with its check."""
        self.scatter(self._from_the_end(ids), rows)

    def _from_the_end(self, index: Any) -> Any:
        """Read ``x[-1]`` as Python does. In an array of ids, a negative one is padding."""
        if not isinstance(index, int | np.integer) or index >= 0:
            return index
        position = int(index) + len(self)
        # One before the start is made one past the end, which raises on all ranks of the call.
        return position if position >= 0 else -int(index)

    def __len__(self) -> int:
        """The rows of all ranks."""
        return len(self.window.rows)

    def __iter__(self) -> NoReturn:
        raise TypeError("a DistTensor cannot be iterated; use gather() or local()")

    def local(self, library: str | None = None) -> Any:
        """This rank's rows, writable, with no copy. The view keeps them alive, even after `close`.

        ``library`` is "numpy", "cupy" or "torch": by default torch for a torch dtype, and else the
        one for where they lie. Other ranks see what is written after a `barrier`.
        """
        return self._view(self.ctx.rank, self.local_range, library)

    def chunks(self, library: str | None = None) -> list[Any]:
        """Every rank's `local`, for a continuous or chunked layout."""
        self._check_layout("chunks()", MAPPED_LAYOUTS)
        return [self._view(rank, self._range_of(rank), library) for rank in range(self.ctx.size)]

    def whole(self, library: str | None = None) -> Any:
        """All rows as one such view, for a continuous layout."""
        self._check_layout("whole()", MAPPED_LAYOUTS[:1])
        return self._view(0, range(len(self)), library)

    def flush(self) -> None:
        """Write back and empty the caches, so that views and gathers agree. All ranks call this."""
        self._own_store().settle(alone=False, drop=True)

    def close(self) -> None:
        """Free this rank's part, optimizer state included. A sub-tensor closes only itself."""
        self.is_closed, self._quick = True, None
        if self._owns:
            self.backend.close()

    def __repr__(self) -> str:
        return f"<spanmem.DistTensor {self.shape} {self.numpy_dtype}, {self.layout} on {self.location}>"

    def _own_store(self) -> TensorBackend:
        """A store that is closed says so itself, on all ranks."""
        return self.backend if self._owns else self._live()

    def _live(self) -> TensorBackend:
        if self.is_closed:
            raise ValueError("this DistTensor is closed")
        return self.backend

    def column(self) -> ShardedColumn:
        """Internal: return where the window's column lies."""
        self.backend.check_open()
        return self.backend.columns[self.window.column]

    def is_read_alone(self, check: bool) -> bool:
        """Internal: return whether `gather` needs no other rank."""
        return self.backend.is_read_alone(self.window, check)

    def _range_of(self, rank: int) -> range:
        rows, shard = self.window.rows, self.backend.sharding.range_of(rank)
        start, stop = (min(max(at - rows.start, 0), len(rows)) for at in (shard.start, shard.stop))
        return range(start, stop)

    def _check_layout(self, what: str, layouts: tuple[str, ...]) -> None:
        if self.ctx.size > 1 and self.layout not in layouts:
            raise ValueError(
                f"{what} needs a {' or '.join(layouts)} tensor, and this one is {self.layout}; "
                "use gather() or local()"
            )

    def _view(self, rank: int, rows: range, library: str | None) -> Any:
        store, on_device = self._live(), self.location == "cuda"
        natural = "cupy" if on_device else "numpy"
        library = library or ("torch" if self.reports_torch_dtype else natural)
        if library not in LIBRARIES or library not in (natural, "torch"):
            raise ValueError(
                f"rows at {self.location!r} are viewed by {natural!r} or 'torch', not {library!r}"
            )
        store.settle(alone=True, drop=True)
        return self.raw_view(rank, rows, library)

    def raw_view(self, rank: int, rows: range, library: str = "numpy") -> Any:
        """Internal: return some of a rank's rows with no copy, without flushing the caches."""
        store, window, column = self.backend, self.window, self.column()
        whole, first = column.form, window.rows.start + rows.start - store.sharding.bounds[rank]
        address = column.addresses[rank] + first * whole.nbytes
        gpu = store.gpu if self.location == "cuda" else None
        data = arrays.view(address, len(rows) * whole.nbytes, column.region, gpu)
        view = as_library(data, whole, len(rows), library)
        if window.form.shape == whole.shape:
            return view
        start = window.offset // max(RowType(whole.dtype, whole.shape[1:]).nbytes, 1)
        return view[:, start : start + window.form.shape[0]]

    def check_open(self) -> None:
        """Internal: raise if this tensor, or the one that it is a part of, is closed."""
        self._live().check_open()

    @property
    def ctx(self) -> Context:
        """Internal: the context of the ranks that share the tensor."""
        return self.backend.ctx

    @property
    def numpy_dtype(self) -> DType:
        """Internal: the dtype as NumPy's."""
        return self.window.form.dtype

    @property
    def is_whole(self) -> bool:
        """Internal: whether this is neither a sub-tensor nor an optimizer's state."""
        store, window = self.backend, self.window
        return window == TensorWindow(ROWS, range(store.length), self.column().form)

    @property
    def notes(self) -> dict[str, Any]:
        """Internal: the JSON values that a checkpoint keeps."""
        return self.backend.notes if self.is_whole else {}

    def _settle(self) -> None:
        self.flush()

    def _mark_restored(self) -> None:
        self.backend.restored = True

    def read_local(self, start: int, stop: int) -> Array:
        """Internal: return a host copy of some of this rank's rows."""
        return self.backend.export(self.window, range(start, stop))

    def write_local(self, start: int, values: Array) -> None:
        """Internal: write some of this rank's rows. Others see them after `flush`."""
        self.backend.absorb(self.window, start, values)

    def states(self) -> dict[str, "DistTensor"]:
        """Internal: return the optimizer's states by name."""
        columns = self.backend.columns.items() if self.is_whole else ()
        rows = self.window.rows
        return {
            name: self._with(TensorWindow(name, rows, c.form))
            for name, c in columns
            if name != ROWS
        }

    def add_state(self, name: str, dtype: Any, row_shape: tuple[int, ...]) -> "DistTensor":
        """Internal: return a state, made if it is missing. All ranks call this."""
        self.backend.take_state(name, RowType(as_dtype(dtype), tuple(row_shape)))
        return self.states()[name]

    _column, _raw, _export, _absorb, _states = column, raw_view, read_local, write_local, states
