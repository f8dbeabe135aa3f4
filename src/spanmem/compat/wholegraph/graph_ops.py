"""Operations on a sample's own tensors. No other rank takes part."""

from typing import Any

import torch

from spanmem.compat.wholegraph._graphs.sampling import int32_if_possible
from spanmem.graph import operations

__all__ = ["add_csr_self_loop", "append_unique"]


def append_unique(
    target_node_tensor: torch.Tensor,
    neighbor_node_tensor: torch.Tensor,
    need_neighbor_raw_to_unique: bool = False,
) -> Any:
    """Return the targets, and then the other neighbours in order of first appearance.

    If asked, also return each neighbour's index among those, as int32.
    """
    nodes, indices = operations.append_unique(target_node_tensor, neighbor_node_tensor)
    if need_neighbor_raw_to_unique:
        return nodes, int32_if_possible(indices, len(nodes))
    return nodes


def add_csr_self_loop(
    csr_row_ptr_tensor: torch.Tensor, csr_col_ptr_tensor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both tensors again, with i put first in row i, even if that has it already."""
    return operations.add_self_loops(csr_row_ptr_tensor, csr_col_ptr_tensor)
