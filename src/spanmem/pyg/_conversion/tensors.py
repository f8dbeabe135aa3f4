"""Callers' arrays as torch's tensors, and ways to tell if they are the same or have changed."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch_geometric import EdgeIndex, HashTensor, Index

from spanmem.device.arrays import Array

_PIECE_BYTES = 32 << 20


def as_tensor(given: Any, what: str) -> torch.Tensor:
    """A plain, dense tensor, where the values lie."""
    if isinstance(given, np.ndarray):
        given = np.require(given, requirements=("C", "W"))
    try:
        tensor = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{what} must be a tensor of numbers, not {given!r:.80}") from None
    if tensor.layout != torch.strided:
        raise TypeError(f"{what} must be a dense tensor, not one of layout {tensor.layout}")
    if isinstance(tensor, Index | EdgeIndex | HashTensor):
        tensor = tensor.as_tensor()
    return tensor.detach()


def as_times(given: Any, what: str) -> torch.Tensor:
    """Read Python's floats as float64. torch's float32 would round a Unix time by a minute."""
    times = as_tensor(given, what)
    if times.is_floating_point() and not isinstance(given, torch.Tensor | np.ndarray):
        return torch.as_tensor(given, dtype=torch.float64)
    return times


def as_ids(given: Any, what: str, count: int | None = None) -> torch.Tensor:
    """int64 in one dimension, and below ``count`` if that is given."""
    ids = as_tensor(given, what)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise TypeError(f"{what} must be integers, not {ids.dtype}")
    if ids.dim() != 1:
        raise ValueError(f"{what} must have one dimension, not shape {tuple(ids.shape)}")
    ids = ids.long()
    if count is not None and len(ids):
        least, most = map(int, ids.aminmax())
        if least < 0 or most >= count:
            raise IndexError(
                f"{what} has node {least if least < 0 else most:,}, but there are {count:,} "
                "nodes, numbered from 0"
            )
    return ids


def as_places(given: Any, what: str, count: int) -> Array:
    """Return places among ``count`` inputs, on the host. Negative ones count from the end."""
    places = as_ids(given, what).cpu().numpy()
    outside = places[(places < -count) | (places >= count)]
    if len(outside):
        raise IndexError(f"{what} include {outside[0]:,}, but the loader has {count:,} inputs")
    return places % max(count, 1)


def one_each(given: Any, what: str, count: int, of: str, *, flat: bool = True) -> torch.Tensor:
    """A copy on the host of an item for each of ``count``. A column counts as ``flat``."""
    values = as_tensor(given, what)
    if flat and values.shape == (count, 1):
        values = values[:, 0]
    if values.shape[: None if flat else 1] != (count,):
        raise ValueError(
            f"{what} has shape {tuple(values.shape)}, but there are {count:,} {of}; "
            "give one for each"
        )
    return values.to("cpu", copy=True)


def host_copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.to("cpu", copy=True)


def digest(*tensors: torch.Tensor | None) -> str:
    """Of their types, shapes and values, wherever they lie."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        state.update(str(None if tensor is None else (tensor.dtype, tuple(tensor.shape))).encode())
        if tensor is not None and tensor.numel():
            for piece in tensor.split(max(_PIECE_BYTES * len(tensor) // tensor.nbytes, 1)):
                flat = piece.cpu().contiguous().view(-1)
                state.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())
    return state.hexdigest()


def edits(value: object) -> int:
    """Grows when torch writes to a tensor in place. It has no public name for that."""
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return int(value._version)
    return 0
