"""A sample as one array of the caller's kind, whichever way it was drawn."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.scratch import ScratchSpace


class PackedSample(NamedTuple):
    """``nodes`` counts each type's, before the first hop and after each, and ``edges`` is by hop
    and edge type.

    ``words`` has each type's nodes and perhaps their batch; then for each of the plan's runs, the
    rows, the columns and perhaps the edge ids.
    """

    words: Any
    nodes: list[list[int]]
    edges: list[list[int]]


def words_like(
    step: ScratchSpace, like: InputArray, count: int, write: Callable[[int], object]
) -> Any:
    """A new int64 array of its library and on its device. ``write`` fills it at an address."""
    if like.library == "torch":
        words = like.value.new_empty(count, dtype=sys.modules["torch"].int64)
        address = words.data_ptr()
    else:
        words = arrays.namespace(step.gpu if like.on_device else None).empty(count, np.int64)
        address = arrays.address_of(words)
    if count and step.gpu and not like.on_device:
        write(staged := step.take(8 * count))
        step.gpu.copy(address, staged, 8 * count, step.stream)
        step.wait()
    elif count:
        write(address)
    return words
