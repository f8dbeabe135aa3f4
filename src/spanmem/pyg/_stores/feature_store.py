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
from spanmem.pyg._conversion.dist_tensors import (
    dist_tensor_from_rows,
    on_rank_device_or_host,
    write_rows,
)
from spanmem.pyg._conversion.tensors import as_ids, as_tensor
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels.dtypes import from_torch, to_torch
from spanmem.store.tensor import DistTensor
from spanmem.torch import Embedding

FeatureKey = tuple[Any, str]
"""A group, which is None, a node type or an edge type, and an attribute's name."""

_MAX_ROWS = 1 << 56


class FeatureStore(pyg.FeatureStore, MemoryOwner):  # type: ignore[misc]
    """PyG's feature store, in which each attribute is a `DistTensor`.

    The tensors are made with ``layout``, ``location`` and ``cache``.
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
        self.ctx = resolve_joined(ctx)
        """Internal: the context of the ranks that share the store."""
        self.tensors: dict[FeatureKey, DistTensor] = {}
        """Internal: the attributes. Loaders keep this dict, to see later changes."""
        self.is_closed = False
        """Internal: whether `close` has been called."""
        self._options: dict[str, Any] = {"layout": layout, "location": location, "cache": cache}
        self._owned: set[FeatureKey] = set()

    def _put_tensor(self, tensor: Any, attr: pyg.TensorAttr) -> bool:
        key = _key_of(attr)
        rows, ids = check_consistent(
            self.ctx,
            lambda: self._check_put(tensor, attr),
            lambda checked: _describe_put(key, *checked),
        )
        if isinstance(rows, DistTensor):
            self._borrow(key, rows)
        elif ids is None:
            self._put_whole(key, rows)
        else:
            self._put_rows(key, ids, rows)
        return True

    def _check_put(self, given: Any, attr: pyg.TensorAttr) -> tuple[Any, torch.Tensor | None]:
        """Return the rows or the `DistTensor` to put, and their ids if an index is given."""
        self.check_open()
        key = _key_of(attr)
        group, name = key
        if not isinstance(name, str) or not isinstance(group, str | tuple | None):
            raise TypeError(f"an attribute has a type or None, and then a name; not {key!r}")
        if isinstance(given, Embedding):
            raise TypeError(
                "a loader would read an Embedding early and without gradients; leave it out of "
                "the store, and call embedding(batch.n_id)"
            )
        if isinstance(given, DistTensor):
            given.check_open()
            if attr.index is not None:
                raise ValueError("a DistTensor is put whole; give None as its index")
            return given, None
        rows = as_tensor(given, f"attribute {name!r}")
        from_torch(rows.dtype)  # This raises for a dtype that a DistTensor cannot hold.
        if isinstance(attr.index, numbers.Integral):
            rows = rows[None]
        if not rows.dim():
            raise ValueError(f"attribute {name!r} needs a row for each node or edge, not a scalar")
        rows = on_rank_device_or_host(self.ctx, rows)
        if attr.index is None:
            return rows, None
        length = len(self.tensors[key]) if key in self.tensors else None
        ids = _ids_of_index(attr.index, length)
        if len(ids) != len(rows):
            raise ValueError(f"the index names {len(ids):,} rows, but {len(rows):,} are given")
        return rows, ids

    def _borrow(self, key: FeatureKey, tensor: DistTensor) -> None:
        if tensor is not self.tensors.get(key):
            self._drop(key)
            self.tensors[key] = tensor

    def _put_whole(self, key: FeatureKey, rows: torch.Tensor) -> None:
        """Join the ranks' rows. A tensor that the store made is reused if it fits exactly."""
        own, length = global_row_range(self.ctx, len(rows))
        ids = torch.arange(own.start, own.stop)
        shape = (length, *rows.shape[1:])
        old = self.tensors[key] if key in self._owned else None
        if old is not None and shape == old.shape and rows.dtype == old.dtype:
            self._overwrite(old, ids, rows)
        else:
            self._create(key, length, ids, rows)

    def _put_rows(self, key: FeatureKey, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Write the named rows. A new attribute ends at the highest id of any rank."""
        if key in self.tensors:
            self._overwrite(self.tensors[key], ids, rows)
        else:
            needed = int(ids.max()) + 1 if len(ids) else 0
            self._create(key, max(all_gather(needed, self.ctx)), ids, rows)

    def _overwrite(self, tensor: DistTensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._wait_for_loaders()
        write_rows(tensor, ids, rows)

    def _create(self, key: FeatureKey, length: int, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._wait_for_loaders()
        tensor = dist_tensor_from_rows(self.ctx, length, ids, rows, **self._options)
        self._drop(key)
        self.tensors[key] = tensor
        self._owned.add(key)

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Do the same as `put_tensor`, so rows that the index does not name stay."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: pyg.TensorAttr) -> Any:
        """Return rows on the index's device, or on the host for None, a slice or a number."""
        self.check_open()
        tensor = self.tensors.get(_key_of(attr))
        if tensor is None:
            known = ", ".join(map(str, self.tensors)) or "none"
            raise KeyError(f"no attribute {_key_of(attr)} in this FeatureStore; it has {known}")
        if tensor.is_read_alone(check=True):
            ids = _ids_of_index(attr.index, len(tensor))
        else:
            ids = on_all_ranks(tensor.ctx, lambda: _ids_of_index(attr.index, len(tensor)))
        rows = tensor.gather(ids)
        return rows[0] if isinstance(attr.index, numbers.Integral) else rows

    def _get_tensor_size(self, attr: pyg.TensorAttr) -> tuple[int, ...] | None:
        tensor = self.tensors.get(_key_of(attr))
        if tensor is None:
            return None
        if attr.index is None:
            return tensor.shape
        if isinstance(attr.index, numbers.Integral):
            return tensor.shape[1:]
        return len(_ids_of_index(attr.index, len(tensor))), *tensor.shape[1:]

    def _remove_tensor(self, attr: pyg.TensorAttr) -> bool:
        return self._drop(_key_of(attr))

    def get_all_tensor_attrs(self) -> list[pyg.TensorAttr]:
        """Return the group and name of each attribute. No other rank takes part."""
        return [pyg.TensorAttr(*key) for key in self.tensors]

    def _drop(self, key: FeatureKey) -> bool:
        """Remove an attribute, close it if the store made it, and tell whether there was one."""
        if key in self._owned:
            self._wait_for_loaders()
            self._owned.remove(key)
            self.tensors[key].close()
        return self.tensors.pop(key, None) is not None

    def _wait_for_loaders(self) -> None:
        """Let a batch that is being prefetched finish, since it may be reading the store."""
        self.ctx.process_group.prefetch.wait()

    def check_open(self) -> None:
        """Internal: raise if the store is closed."""
        if self.is_closed:
            raise ValueError("this FeatureStore is closed")

    def close(self) -> None:
        """Free this rank's part of what the store made, but nothing that it borrowed."""
        self.is_closed = True
        for key in list(self.tensors):
            self._drop(key)


def _key_of(attr: pyg.TensorAttr) -> FeatureKey:
    return attr.group_name, attr.attr_name


def _describe_put(key: FeatureKey, rows: Any, ids: torch.Tensor | None) -> str:
    """Return what the ranks must agree on in a put."""
    if isinstance(rows, DistTensor):
        return f"{key} as a DistTensor of {rows.shape} {to_torch(rows.numpy_dtype)}"
    index = "no index" if ids is None else "an index"
    return f"{key} as rows of {tuple(rows.shape[1:])} {rows.dtype} with {index}"


def _ids_of_index(index: Any, length: int | None) -> torch.Tensor:
    """Return the ids that PyG's index selects: None, a slice, a number, a mask or ids.

    ``length`` is None for an attribute that is not there yet.
    """
    if index is None:
        index = slice(None)
    if isinstance(index, slice):
        if length is None and index.stop is None:
            raise ValueError("a new attribute's slice needs an end; or give None as its index")
        selected = range(index.stop if length is None else length)[index]
        return torch.from_numpy(np.arange(selected.start, selected.stop, selected.step))
    if isinstance(index, numbers.Integral):
        index = [int(index) + (length or 0) if int(index) < 0 else index]
    ids = as_tensor(index, "the index")
    if ids.dtype is torch.bool:
        if ids.dim() != 1 or length not in (None, len(ids)):
            raise IndexError(f"a mask of shape {tuple(ids.shape)} does not fit {length} rows")
        return ids.nonzero().view(-1)
    return as_ids(ids, "the index", _MAX_ROWS if length is None else length)
