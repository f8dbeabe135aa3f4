"""The private names of torch and PyG in use. tests/pyg/test_torch_internals.py checks them."""

import inspect
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch_geometric.nn.models.basic_gnn import BasicGNN

BatchNormBase = _BatchNorm
"""The base class of all torch's batch norms."""

_INFERENCE_CODE = inspect.unwrap(BasicGNN.inference).__code__


def in_place_writes(value: object) -> int:
    """Return a number that grows when torch writes to a tensor in place, or 0 if it keeps none."""
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return int(value._version)  # noqa: SLF001
    return 0


def uncompiled(model: Any) -> Any:
    """Return the module that ``torch.compile`` has wrapped, or None if this is no such wrapper."""
    return getattr(model, "_orig_mod", None) if isinstance(model, torch.nn.Module) else None


def device_of_calling_inference() -> Any:
    """Return where ``BasicGNN.inference`` keeps its features, or None if it is not a caller."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _INFERENCE_CODE:
            return frame.f_locals["embedding_device"] or "cpu"
        frame = frame.f_back
    return None
