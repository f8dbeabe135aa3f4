"""What a torch tensor has beyond its strided memory."""

from collections.abc import Callable
from typing import Any

from spanmem.cluster.worker.results.array_layout import loaded_class

Reduced = tuple[Any, ...]


def is_tensor(value: object) -> bool:
    return isinstance(value, loaded_class("torch", "Tensor"))


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """The dense tensors of a sparse one, with the values last. Any other has none."""
    import torch

    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()  # documented, for one that is not coalesced
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def reduce(tensor: Any, reduce_dense: Callable[[Any], Reduced | None]) -> Reduced | None:
    """For a pickler. None leaves it to torch, whose own pickle of a sparse tensor keeps what it
    loads alive for ever, and of a parameter drops the gradient.
    """
    made, attributes = None, vars(tensor)
    if isinstance(tensor, loaded_class("torch.nn", "Parameter")):
        made, attributes = tensor.__reduce_ex__(2)[:2], {}
    elif type(tensor) is loaded_class("torch", "Tensor") and (parts := sparse_parts(tensor)):
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        made = _sparse, (str(tensor.layout), tuple(tensor.shape), coalesced, *parts)
    if not (made := made or reduce_dense(tensor)):
        return None
    state = tensor.requires_grad, tensor.grad if tensor.is_leaf else None, attributes
    return *made, state, None, None, _finish


def _sparse(layout: str, shape: tuple[int, ...], coalesced: bool, *parts: Any) -> Any:
    import torch

    kind = getattr(torch, layout.removeprefix("torch."))
    options = {"device": parts[-1].device, "check_invariants": False}
    if kind == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=kind, **options)


def _finish(tensor: Any, state: tuple[bool, Any, dict[str, Any]]) -> None:
    requires_grad, tensor.grad, attributes = state
    tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
