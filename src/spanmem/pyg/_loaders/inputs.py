"""Checks that a loader's nodes and its links both go through."""

from typing import Any

import torch

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.pyg._conversion.tensors import as_times, digest, one_each
from spanmem.pyg._data.graph_data import GraphType


def agreed(
    ctx: Context, what: str, kind: GraphType, *columns: torch.Tensor | None, replicated: bool
) -> None:
    """Check that the ranks' inputs are copies, or else shares of one form. All ranks call this."""
    if ctx.size == 1:
        return
    if replicated:
        gist: object = digest(*columns)
        fault = (
            f"give different {what}, or labels or times for them; give every rank all of them in "
            "the same order, or pass replicated=False if each rank gives its own share"
        )
    else:
        gist = [column is None for column in columns]
        fault = f"give {what} of different types, or only one of them gives labels or times"
    gists = all_gather((kind, gist), ctx)
    for rank, theirs in enumerate(gists):
        if theirs != gists[0]:
            raise ValueError(f"ranks 0 and {rank} {fault}")


def check_given(inputs: Any, what: str, *, replicated: bool) -> None:
    """Refuse a share that is not named, since it would be all the inputs on every rank."""
    if inputs is None and not replicated:
        raise ValueError(
            f"replicated=False needs this rank's own {what}; leave it out to have all of them "
            "shared among the ranks"
        )


def times_of(given: Any, what: str, count: int, temporal: bool) -> torch.Tensor | None:
    if given is None:
        return None
    if not temporal:
        raise ValueError(f"{what} needs time_attr, the name of the nodes' or the edges' times")
    times = one_each(as_times(given, what), what, count, "inputs")
    if times.is_complex() or times.dtype is torch.bool:
        raise TypeError(f"{what} must be real numbers, not {times.dtype}")
    if times.isnan().any():
        raise ValueError(f"{what} has a NaN; give every input a time")
    return times
