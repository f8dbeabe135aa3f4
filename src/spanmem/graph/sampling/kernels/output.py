"""The output of both samplers: a whole sample in one array of the caller's library."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.scratch import ScratchSpace


class PackedSample(NamedTuple):
    """A sample as one int64 array, with the counts that are needed to split it."""

    words: Any
    """First each type's nodes, each followed by their batch if the seeds are disjoint. Then, for
    each of `SamplePlan.edge_groups`: its rows, its columns and, if asked for, its edge ids."""
    node_counts: list[list[int]]
    """The number of each type's nodes, before the first hop and after each."""
    edge_counts: list[list[int]]
    """The number of edges, by hop and then by edge type."""


def write_output(
    scratch: ScratchSpace, like: InputArray, count: int, write: Callable[[int], object]
) -> Any:
    """Return a new array of ``count`` int64s, of the library of ``like`` and on its device.

    ``write`` fills it, given an address that kernels can reach. This waits for the GPU only if the
    result lies on the host.
    """
    if like.library == "torch":
        words = like.value.new_empty(count, dtype=sys.modules["torch"].int64)
        address = words.data_ptr()
    else:
        words = arrays.namespace(scratch.gpu if like.on_device else None).empty(count, np.int64)
        address = arrays.address_of(words)
    if count and scratch.gpu and not like.on_device:
        on_device = scratch.take(8 * count)
        write(on_device)
        scratch.gpu.copy(address, on_device, 8 * count, scratch.stream)
        scratch.wait()
    elif count:
        write(address)
    return words
