"""Copies callers' tensors into distributed ones."""

from typing import Any

import torch

from spanmem.collectives.consistency import on_all_ranks
from spanmem.context import Context
from spanmem.memory.owner import closed_on_error
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of


def on_rank_device_or_host(ctx: Context, tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that the rank can read. One on another GPU is copied to the host."""
    return tensor if tensor.device == device_of(ctx) else tensor.cpu()


def write_rows(tensor: DistTensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """Scatter rows. All ranks call this together, even for a layout in which they need not."""
    on_all_ranks(tensor.ctx, lambda: tensor.scatter(ids, rows))


def dist_tensor_from_rows(
    ctx: Context, length: int, ids: torch.Tensor, rows: torch.Tensor, **options: Any
) -> DistTensor:
    """Return a new tensor with the rows that each rank brings. All ranks call this together."""
    tensor = DistTensor((length, *rows.shape[1:]), rows.dtype, ctx=ctx, **options)
    with closed_on_error(tensor):
        write_rows(tensor, ids, rows)
    return tensor
