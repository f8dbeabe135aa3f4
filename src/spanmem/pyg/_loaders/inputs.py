"""The checks that apply both to a loader's input nodes and to its input links."""

from typing import Any

import torch

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._conversion.tensors import as_times, digest, one_per_item


def check_inputs_agree(
    ctx: Context, what: str, kind: GraphType, *columns: torch.Tensor | None, replicated: bool
) -> None:
    """Check that the ranks' inputs are copies, or else shards of one form. All ranks call this."""
    if ctx.size == 1:
        return
    if replicated:
        summary: object = digest(*columns)
        fault = (
            f"give different {what}, or labels or times for them; give every rank all of them in "
            "the same order, or pass replicated=False if each rank gives its own share"
        )
    else:
        summary = [column is None for column in columns]
        fault = f"give {what} of different types, or only one of them gives labels or times"
    summaries = all_gather((kind, summary), ctx)
    for rank, theirs in enumerate(summaries):
        if theirs != summaries[0]:
            raise ValueError(f"ranks 0 and {rank} {fault}")


def check_given(inputs: Any, what: str, *, replicated: bool) -> None:
    """Refuse a share that is not named, since it would be all the inputs on every rank."""
    if inputs is None and not replicated:
        raise ValueError(
            f"replicated=False needs this rank's own {what}; leave it out to have all of them "
            "shared among the ranks"
        )


def read_input_times(given: Any, what: str, count: int, is_temporal: bool) -> torch.Tensor | None:
    """Return a host copy of the time of each input, or None if none is given."""
    if given is None:
        return None
    if not is_temporal:
        raise ValueError(f"{what} needs time_attr, the name of the nodes' or the edges' times")
    times = one_per_item(as_times(given, what), what, count, "inputs")
    if times.is_complex() or times.dtype is torch.bool:
        raise TypeError(f"{what} must be real numbers, not {times.dtype}")
    if times.isnan().any():
        raise ValueError(f"{what} has a NaN; give every input a time")
    return times
