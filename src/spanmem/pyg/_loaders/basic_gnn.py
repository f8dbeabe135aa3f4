"""Serves PyG's ``BasicGNN.inference``, which assumes more of a loader than it asks.

It joins the batches' results end to end, so it needs every node in order, on every rank. It also
indexes its features with the batch's ids, which torch refuses for host features and ids on a GPU.
It tells the loader neither, so the loader looks for it among its callers, once an epoch.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric.nn.models.basic_gnn import BasicGNN

_INFERENCE = inspect.unwrap(BasicGNN.inference).__code__


def device_of_inference() -> Any:
    """Return where ``BasicGNN.inference`` keeps its features, or None if it is not the caller."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _INFERENCE:
            return frame.f_locals["embedding_device"] or "cpu"
        frame = frame.f_back
    return None


def for_inference(batches: Iterator[Any], device: Any) -> Iterator[Any]:
    """Yield the batches with their ids and edges on ``device``, if their seeds are in order."""
    done = 0
    for batch in batches:
        batch = batch.to(device, "n_id", "edge_index")
        wanted = torch.arange(done, done + batch.batch_size, device=device)
        if not torch.equal(batch.n_id[: batch.batch_size].long(), wanted):
            raise ValueError(
                "inference needs every node once and in order; leave input_nodes out of its "
                "loader, and any n_id of your own out of the data"
            )
        done += batch.batch_size
        yield batch
