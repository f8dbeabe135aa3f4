"""Checks that a loader's nodes and its links both go through."""

from typing import Any

import torch

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.pyg._contents import Kind
from spanmem.pyg._tensors import digest, one_each


def agreed(ctx: Context, what: str, kind: Kind, *columns: torch.Tensor | None) -> None:
    """All ranks call this together."""
    gists = all_gather((kind, digest(*columns)), ctx) if ctx.size > 1 else []
    for rank, gist in enumerate(gists):
        if gist != gists[0]:
            raise ValueError(
                f"ranks 0 and {rank} give different {what}, or labels or times for them; give "
                "every rank all of them in the same order, and the loader will share them out"
            )


def times_of(given: Any, what: str, count: int, temporal: bool) -> torch.Tensor | None:
    if given is None:
        return None
    if not temporal:
        raise ValueError(f"{what} needs time_attr, the name of the nodes' or the edges' times")
    times = one_each(given, what, count, "inputs")
    if times.is_complex() or times.dtype is torch.bool:
        raise TypeError(f"{what} must be real numbers, not {times.dtype}")
    if times.isnan().any():
        raise ValueError(f"{what} has a NaN; give every input a time")
    return times
