"""A tensor's gather and scatter, as functions of its ``wmb_tensor``."""

from typing import Any

import torch

from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor

__all__ = ["wholememory_gather_forward_functor", "wholememory_scatter_functor"]


def wholememory_gather_forward_functor(
    wholememory_tensor: WholeMemoryTensor,
    indices_tensor: torch.Tensor,
    requires_grad: bool = False,
    torch_output_dtype: Any = None,
) -> torch.Tensor:
    """Gather rows by index. No gradient reaches the tensor: the result is a leaf."""
    rows = wholememory_tensor.gather(indices_tensor, force_dtype=torch_output_dtype)
    return rows.requires_grad_(requires_grad)


def wholememory_scatter_functor(
    input_tensor: torch.Tensor, indices_tensor: torch.Tensor, wholememory_tensor: WholeMemoryTensor
) -> None:
    """Write rows by index. For a tensor of one dimension, the input may be a column."""
    if wholememory_tensor.dim() == 1 and getattr(input_tensor, "shape", ())[1:] == (1,):
        input_tensor = input_tensor[:, 0]
    wholememory_tensor.scatter(input_tensor, indices_tensor)
