"""Serves PyG's ``BasicGNN.inference``, which assumes more of a loader than it asks.

It joins the batches' results end to end, so it needs every node in order, on every rank. It also
indexes its features with the batch's ids, which torch refuses for host features and ids on a GPU.
It tells the loader neither, so `NeighborLoader` looks for it among its callers, once an epoch.
"""

from collections.abc import Iterator
from typing import Any

import torch


def batches_for_inference(batches: Iterator[Any], device: Any) -> Iterator[Any]:
    """Yield the batches with their ids and edges on ``device``, if their seeds are in order."""
    next_node = 0
    for batch in batches:
        batch = batch.to(device, "n_id", "edge_index")
        expected = torch.arange(next_node, next_node + batch.batch_size, device=device)
        if not torch.equal(batch.n_id[: batch.batch_size].long(), expected):
            raise ValueError(
                "inference needs every node once and in order; leave input_nodes out of its "
                "loader, and any n_id of your own out of the data"
            )
        next_node += batch.batch_size
        yield batch
