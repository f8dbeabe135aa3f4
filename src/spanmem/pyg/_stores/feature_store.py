"""PyG's feature store, over distributed tensors."""

import numbers
from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import global_row_range
from spanmem.collectives.values import all_gather
from spanmem.context import Context, resolve_joined
from spanmem.memory.owner import MemoryOwner
from spanmem.pyg._conversion.dist_tensors import reachable, write, written
from spanmem.pyg._conversion.tensors import as_ids, as_tensor
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels.dtypes import from_torch, to_torch
from spanmem.store.tensor import DistTensor
from spanmem.torch import Embedding

Key = tuple[Any, str]
"""A group, which is None, a node type or an edge type, and an attribute's name."""


class FeatureStore(pyg.FeatureStore, MemoryOwner):  # type: ignore[misc]
    """Each attribute is a `DistTensor`, made with ``layout``, ``location`` and ``cache``.

    ``store[group, name, None] = rows`` copies each rank's rows, joined in rank order, or borrows a
    `DistTensor`. With an index in place of None, each rank writes the rows that it names. All ranks
    put, get and remove together.
    """

    def __init__(
        self,
        layout: str = "auto",
        location: str = "auto",
        cache: Cache | float | str | None = None,
        ctx: Context | None = None,
    ) -> None:
        super().__init__()
        self._ctx = resolve_joined(ctx)
        self._options: dict[str, Any] = {"layout": layout, "location": location, "cache": cache}
        self._tensors: dict[Key, DistTensor] = {}
        self._owned: set[Key] = set()
        self._closed = False

    def _put_tensor(self, tensor: Any, attr: pyg.TensorAttr) -> bool:
        ctx, key = self._ctx, _key(attr)
        rows, ids = check_consistent(
            ctx, lambda: self._read(tensor, attr), lambda read: _gist(key, *read)
        )
        old = self._tensors.get(key)
        if isinstance(rows, DistTensor):
            if rows is not old:
                self._drop(key)
                self._tensors[key] = rows
            return True
        if ids is None:
            own, length = global_row_range(ctx, len(rows))
            ids, form = torch.arange(own.start, own.stop), ((length, *rows.shape[1:]), rows.dtype)
            if old is not None and (key not in self._owned or form != (old.shape, old.dtype)):
                old = None
        elif old is None:
            length = max(all_gather(int(ids.max()) + 1 if len(ids) else 0, ctx))
        ctx.process_group.prefetch.wait()
        if old is not None:
            write(old, ids, rows)
            return True
        new = written(ctx, length, ids, rows, **self._options)
        self._drop(key)
        self._tensors[key] = new
        self._owned.add(key)
        return True

    def _read(self, given: Any, attr: pyg.TensorAttr) -> tuple[Any, torch.Tensor | None]:
        self._check_open()
        group, name = key = _key(attr)
        if not isinstance(name, str) or not isinstance(group, str | tuple | None):
            raise TypeError(f"an attribute has a type or None, and then a name; not {key!r}")
        if isinstance(given, Embedding):
            raise TypeError(
                "a loader would read an Embedding early and without gradients; leave it out of "
                "the store, and call embedding(batch.n_id)"
            )
        if isinstance(given, DistTensor):
            given._live().check_open()
            if attr.index is not None:
                raise ValueError("a DistTensor is put whole; give None as its index")
            return given, None
        rows = as_tensor(given, f"attribute {name!r}")
        from_torch(rows.dtype)
        if isinstance(attr.index, numbers.Integral):
            rows = rows[None]
        if not rows.dim():
            raise ValueError(f"attribute {name!r} needs a row for each node or edge, not a scalar")
        rows = reachable(self._ctx, rows)
        if attr.index is None:
            return rows, None
        ids = _ids(attr.index, len(self._tensors[key]) if key in self._tensors else None)
        if len(ids) != len(rows):
            raise ValueError(f"the index names {len(ids):,} rows, but {len(rows):,} are given")
        return rows, ids

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`, so rows that the index does not name stay."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: pyg.TensorAttr) -> Any:
        """On the index's device; on the host for None, a slice or a number."""
        self._check_open()
        if (tensor := self._tensors.get(_key(attr))) is None:
            known = ", ".join(map(str, self._tensors)) or "none"
            raise KeyError(f"no attribute {_key(attr)} in this FeatureStore; it has {known}")
        if tensor.is_read_alone(check=True):
            ids = _ids(attr.index, len(tensor))
        else:
            ids = on_all_ranks(tensor.ctx, lambda: _ids(attr.index, len(tensor)))
        rows = tensor.gather(ids)
        return rows[0] if isinstance(attr.index, numbers.Integral) else rows

    def _get_tensor_size(self, attr: pyg.TensorAttr) -> tuple[int, ...] | None:
        if (tensor := self._tensors.get(_key(attr))) is None:
            return None
        if attr.index is None:
            return tensor.shape
        if isinstance(attr.index, numbers.Integral):
            return tensor.shape[1:]
        return len(_ids(attr.index, len(tensor))), *tensor.shape[1:]

    def _remove_tensor(self, attr: pyg.TensorAttr) -> bool:
        return self._drop(_key(attr))

    def get_all_tensor_attrs(self) -> list[pyg.TensorAttr]:
        """The group and name of each attribute. No other rank takes part."""
        return [pyg.TensorAttr(*key) for key in self._tensors]

    def _drop(self, key: Key) -> bool:
        if key in self._owned:
            self._ctx.process_group.prefetch.wait()
            self._owned.remove(key)
            self._tensors[key].close()
        return self._tensors.pop(key, None) is not None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this FeatureStore is closed")

    def close(self) -> None:
        """Free this rank's part of what the store made, but nothing that it borrowed."""
        self._closed = True
        for key in list(self._tensors):
            self._drop(key)


def _key(attr: pyg.TensorAttr) -> Key:
    return attr.group_name, attr.attr_name


def _gist(key: Key, rows: Any, ids: torch.Tensor | None) -> str:
    if isinstance(rows, DistTensor):
        return f"{key} as a DistTensor of {rows.shape} {to_torch(rows.numpy_dtype)}"
    index = "no index" if ids is None else "an index"
    return f"{key} as rows of {tuple(rows.shape[1:])} {rows.dtype} with {index}"


def _ids(index: Any, length: int | None) -> torch.Tensor:
    """``length`` is None for an attribute that is not there yet."""
    if index is None or isinstance(index, slice):
        index = index or slice(None)
        if length is None and index.stop is None:
            raise ValueError("a new attribute's slice needs an end; or give None as its index")
        span = range(index.stop if length is None else length)[index]
        return torch.from_numpy(np.arange(span.start, span.stop, span.step))
    if isinstance(index, numbers.Integral):
        index = [int(index) + (length or 0) if int(index) < 0 else index]
    ids = as_tensor(index, "the index")
    if ids.dtype is torch.bool:
        if ids.dim() != 1 or length not in (None, len(ids)):
            raise IndexError(f"a mask of shape {tuple(ids.shape)} does not fit {length} rows")
        return ids.nonzero().view(-1)
    return as_ids(ids, "the index", 1 << 56 if length is None else length)
