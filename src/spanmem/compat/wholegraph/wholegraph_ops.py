"""One hop of sampling, as functions of the ``wmb_tensor`` of a graph's tensors.

A rank calls alone if they are all continuous or chunked, and otherwise all ranks call together.
"""

import numpy as np
import torch

from spanmem.compat.wholegraph._graphs.sampling import sample_one_hop
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, checked_tensor

__all__ = [
    "generate_exponential_distribution_negative_float_cpu",
    "generate_random_positive_int_cpu",
    "unweighted_sample_without_replacement",
    "weighted_sample_without_replacement",
]


def unweighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Return offsets and neighbours; then, if asked, each edge's centre's index and its id.

    A ``max_sample_count`` of 0 or less takes all neighbours.
    """
    return sample_one_hop(
        wm_csr_row_ptr_tensor,
        wm_csr_col_ptr_tensor,
        None,
        center_nodes_tensor,
        fanout=max_sample_count,
        random_seed=random_seed,
        with_centres=need_center_local_output,
        with_edge_ids=need_edge_output,
    )


def weighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    wm_csr_weight_ptr_tensor: WholeMemoryTensor,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Sample one hop in proportion to the weights. Weight 0 is never drawn."""
    return sample_one_hop(
        wm_csr_row_ptr_tensor,
        wm_csr_col_ptr_tensor,
        checked_tensor(wm_csr_weight_ptr_tensor),
        center_nodes_tensor,
        fanout=max_sample_count,
        random_seed=random_seed,
        with_centres=need_center_local_output,
        with_edge_ids=need_edge_output,
    )


def generate_random_positive_int_cpu(
    random_seed: int, sub_sequence: int, output_random_value_count: int
) -> torch.Tensor:
    """Return uniform int32 from 0 up. They are not the numbers that the samplers draw."""
    rng = np.random.default_rng([random_seed, sub_sequence])
    return torch.from_numpy(rng.integers(1 << 31, size=output_random_value_count, dtype="i4"))


def generate_exponential_distribution_negative_float_cpu(
    random_seed: int, sub_sequence: int, output_random_value_count: int
) -> torch.Tensor:
    """Return binary logarithms of uniform numbers below 1, as float32.

    They are not the numbers that the samplers draw.
    """
    rng = np.random.default_rng([random_seed, sub_sequence])
    return torch.from_numpy(-rng.exponential(1 / np.log(2), output_random_value_count)).float()
