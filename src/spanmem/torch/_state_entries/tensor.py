"""Turns a `DistTensor` into an entry of a state dict, and loads it from one."""

from collections.abc import Callable

import torch

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.store.files.batching import collective_write, reserve_batch, row_bytes
from spanmem.store.kernels.dtypes import to_torch
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of
from spanmem.torch._state_entries.sharded import ShardedRows, rows_of


def export(tensor: DistTensor, offset: float = 0.0) -> torch.Tensor:
    """Return the rows, with no copy unless ``offset`` is added. No other rank takes part."""

    def shifted(rows: torch.Tensor) -> torch.Tensor:
        return rows + offset if offset else rows

    shard = shifted(tensor.local("torch"))
    if tensor.ctx.size == 1:
        return shard
    read_whole = _whole_reader(tensor)
    shifted_whole = (lambda: shifted(read_whole())) if read_whole else None
    return ShardedRows(shard, tensor.local_range, len(tensor), shifted_whole)


def _whole_reader(tensor: DistTensor) -> Callable[[], torch.Tensor] | None:
    """Return a function by which one rank reads all rows, if that can be done.

    The rows must be mapped, and no other rank's cache may hold newer ones.
    """
    cache = tensor.backend.cache
    if cache and cache.write_back:
        return None
    if tensor.layout == "continuous":
        return lambda: tensor.whole("torch")
    if tensor.layout == "chunked":
        return lambda: torch.cat([chunk.cpu() for chunk in tensor.chunks("torch")])
    return None


def check(tensor: DistTensor, saved: object) -> None:
    """Raise ValueError unless `load` can take this."""
    if not isinstance(saved, torch.Tensor):
        raise ValueError(f"expected a tensor, but the state dict has a {type(saved).__name__}")
    if tuple(saved.shape) != tensor.shape:
        raise ValueError(
            f"size mismatch: the state dict has {tuple(saved.shape)}, but the embedding needs "
            f"{tensor.shape}"
        )


def load(tensor: DistTensor, saved: torch.Tensor, offset: float = 0.0) -> None:
    """Copy this rank's rows from a table of all rows, less ``offset``. All ranks call this."""
    own_rows = tensor.local_range
    dtype = to_torch(tensor.numpy_dtype)

    def copy_own_rows() -> None:
        source = rows_of(saved.detach(), own_rows)
        if source.data_ptr() == tensor.local("torch").data_ptr():
            return  # torch.distributed.checkpoint has loaded them in place
        with reserve_batch(tensor.ctx, row_bytes(tensor)) as batch_rows:
            for start, stop in split_rows(range(len(own_rows)), batch_rows):
                batch = source[start:stop] - offset if offset else source[start:stop]
                if batch.is_cuda and batch.device != device_of(tensor.ctx):
                    batch = batch.cpu()
                tensor.write_local(own_rows.start + start, batch.to(dtype))

    with collective_write(tensor):
        on_all_ranks(tensor.ctx, copy_own_rows)
