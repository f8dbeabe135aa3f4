"""Pickles what a torch tensor has beyond its strided memory, such as its gradient."""

from collections.abc import Callable
from typing import Any

from spanmem.comm.pickling import Reduced
from spanmem.device.arrays import loaded_class


def is_tensor(value: object) -> bool:
    return isinstance(value, loaded_class("torch", "Tensor"))


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """Return the dense tensors of a sparse one, with the values last. A dense one has none."""
    import torch

    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        # torch documents these two, for a tensor that may not be coalesced.
        return tensor._indices(), tensor._values()  # noqa: SLF001
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def reduce(tensor: Any, reduce_dense: Callable[[Any], Reduced | None]) -> Reduced | None:
    """Say how to pickle a tensor, or return None to leave that to torch.

    torch's own pickle of a sparse tensor keeps what it loads alive for ever, and its pickle of a
    parameter drops the gradient.
    """
    reduced = None
    attributes = vars(tensor)
    if isinstance(tensor, loaded_class("torch.nn", "Parameter")):
        reduced = tensor.__reduce_ex__(2)[:2]
        attributes = {}  # they are in that already
    elif type(tensor) is loaded_class("torch", "Tensor") and (parts := sparse_parts(tensor)):
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        reduced = _rebuild_sparse, (str(tensor.layout), tuple(tensor.shape), coalesced, *parts)
    reduced = reduced or reduce_dense(tensor)
    if not reduced:
        return None
    rebuild, arguments = reduced
    grad = tensor.grad if tensor.is_leaf else None
    state = tensor.requires_grad, grad, attributes
    list_items = dict_items = None
    return rebuild, arguments, state, list_items, dict_items, _restore_state


def _rebuild_sparse(layout: str, shape: tuple[int, ...], coalesced: bool, *parts: Any) -> Any:
    import torch

    kind = getattr(torch, layout.removeprefix("torch."))
    options = {"device": parts[-1].device, "check_invariants": False}
    if kind == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=kind, **options)


def _restore_state(tensor: Any, state: tuple[bool, Any, dict[str, Any]]) -> None:
    requires_grad, grad, attributes = state
    tensor.grad = grad
    tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
