"""Operations on a sample's own tensors. No other rank takes part."""

from typing import Any

import torch

from spanmem.compat.wholegraph._graphs.sampling import as_places
from spanmem.graph import operations

__all__ = ["add_csr_self_loop", "append_unique"]


def append_unique(
    target_node_tensor: torch.Tensor,
    neighbor_node_tensor: torch.Tensor,
    need_neighbor_raw_to_unique: bool = False,
) -> Any:
    """The targets, and then the other neighbours in order of first appearance.

    If asked, also each neighbour's place among those, as int32.
    """
    nodes, places = operations.append_unique(target_node_tensor, neighbor_node_tensor)
    return (nodes, as_places(places, len(nodes))) if need_neighbor_raw_to_unique else nodes


def add_csr_self_loop(
    csr_row_ptr_tensor: torch.Tensor, csr_col_ptr_tensor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both again, with i put first in row i, even if that has it already."""
    return operations.add_self_loops(csr_row_ptr_tensor, csr_col_ptr_tensor)
