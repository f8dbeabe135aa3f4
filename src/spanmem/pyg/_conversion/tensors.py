"""Converts callers' arrays to torch's tensors, checks them, and hashes them.

``what`` is always the name that an error message gives to the argument.
"""

from typing import Any

import numpy as np
import torch
import xxhash
from torch_geometric import EdgeIndex, HashTensor, Index

from spanmem.device.arrays import Array

_DIGEST_PIECE_BYTES = 32 << 20


def as_tensor(given: Any, what: str) -> torch.Tensor:
    """Return a plain, dense tensor with no gradient, on the device where the values lie."""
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
    """Return a tensor of times, in which Python's floats become float64.

    torch's default of float32 would round a Unix time by a minute.
    """
    times = as_tensor(given, what)
    if times.is_floating_point() and not isinstance(given, torch.Tensor | np.ndarray):
        return torch.as_tensor(given, dtype=torch.float64)
    return times


def as_ids(given: Any, what: str, count: int | None = None) -> torch.Tensor:
    """Return int64 ids in one dimension, checked to lie below ``count`` if that is given."""
    ids = as_tensor(given, what)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise TypeError(f"{what} must be integers, not {ids.dtype}")
    if ids.dim() != 1:
        raise ValueError(f"{what} must have one dimension, not shape {tuple(ids.shape)}")
    ids = ids.long()
    if count is not None and len(ids):
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= count:
            raise IndexError(
                f"{what} has node {lowest if lowest < 0 else highest:,}, but there are {count:,} "
                "nodes, numbered from 0"
            )
    return ids


def as_input_indices(given: Any, what: str, count: int) -> Array:
    """Return host indices into a loader's ``count`` inputs. Negative ones count from the end."""
    indices = as_ids(given, what).cpu().numpy()
    outside = indices[(indices < -count) | (indices >= count)]
    if len(outside):
        raise IndexError(f"{what} include {outside[0]:,}, but the loader has {count:,} inputs")
    return indices % max(count, 1)


def one_per_item(
    given: Any, what: str, count: int, items: str, *, flat: bool = True
) -> torch.Tensor:
    """Return a host copy of a tensor that must have a value for each of ``count`` ``items``.

    With ``flat``, the values must be scalars, in one dimension or in a single column.
    """
    values = as_tensor(given, what)
    if flat and values.shape == (count, 1):
        values = values[:, 0]
    checked_shape = values.shape if flat else values.shape[:1]
    if checked_shape != (count,):
        raise ValueError(
            f"{what} has shape {tuple(values.shape)}, but there are {count:,} {items}; "
            "give one for each"
        )
    return values.to("cpu", copy=True)


def host_copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.to("cpu", copy=True)


def digest(*tensors: torch.Tensor | None) -> str:
    """Return a hash of the tensors' dtypes, shapes and values, whichever device they are on."""
    state = xxhash.xxh3_64()
    for tensor in tensors:
        header = None if tensor is None else (tensor.dtype, tuple(tensor.shape))
        state.update(str(header).encode())
        if tensor is None or not tensor.numel():
            continue
        rows_per_piece = max(_DIGEST_PIECE_BYTES * len(tensor) // tensor.nbytes, 1)
        for piece in tensor.split(rows_per_piece):
            flat = piece.cpu().contiguous().view(-1)
            state.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())
    return state.hexdigest()
