"""Small operations on plain arrays of nodes and edges. No other rank takes part."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from spanmem.context import Context, resolve
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.request import flat_ids
from spanmem.graph.sampling.kernels.unique import appended
from spanmem.runtime.runtime import Runtime
from spanmem.store.backend.operands import InputArray, as_library
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.dtypes import RowType, to_torch
from spanmem.store.kernels.scratch import ScratchSpace


def append_unique(targets: Any, neighbours: Any, ctx: Context | None = None) -> tuple[Any, Any]:
    """The ``targets`` unchanged and then each new neighbour once, and each neighbour's place there.

    New ones come in order of first appearance. Both results are of the targets' library and on
    their device; the nodes have the wider of the two dtypes, and the places are int64.
    """
    runtime = resolve(ctx).runtime
    with _on_their_stream(runtime, targets, neighbours) as step:
        known = flat_ids(targets, runtime.gpu, "targets")
        more = flat_ids(neighbours, runtime.gpu, "neighbours")
        nodes, places = appended(step, known, more)
        dtype = np.promote_types(known.dtype, more.dtype) if more.size else known.dtype
        if dtype.kind == "f" or dtype == np.int64:
            return nodes, places
        nodes = nodes.to(to_torch(dtype)) if known.library == "torch" else nodes.astype(dtype)
        return nodes, places


def add_self_loops(offsets: Any, neighbours: Any, ctx: Context | None = None) -> tuple[Any, Any]:
    """CSR arrays in which row i starts with i. Loops that are there already are not noticed.

    Each result has its argument's library, device and dtype.
    """
    runtime = resolve(ctx).runtime
    with _on_their_stream(runtime, offsets, neighbours) as step:
        starts = flat_ids(offsets, runtime.gpu, "offsets")
        sources = flat_ids(neighbours, runtime.gpu, "neighbours")
        if starts.on_device != sources.on_device:
            raise ValueError("offsets and neighbours must both lie on the GPU, or both on the host")
        gpu = step.gpu if starts.on_device else None
        xp, rows = arrays.namespace(gpu), starts.size - 1
        ends, given = (
            arrays.view(each.address, each.size * each.dtype.itemsize, each, gpu).view(each.dtype)
            for each in (starts, sources)
        )
        if rows < 0 or ends[0] != 0 or ends[-1] != len(given) or (ends[1:] < ends[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to {len(given):,}, the neighbours' number")
        for each, most in (starts, len(given) + rows), (sources, rows - 1):
            if most > np.iinfo(each.dtype).max:
                raise ValueError(f"{most:,} does not fit {each.dtype}; cast the arrays to int64")
        numbers = xp.arange(rows + 1, dtype=starts.dtype)
        ends, others = ends + numbers, xp.ones(len(given) + rows, bool)
        joined = xp.empty(len(others), sources.dtype)
        others[ends[:-1]], joined[ends[:-1]] = False, numbers[:-1]
        joined[others] = given
        return _like(starts, ends), _like(sources, joined)


def _like(given: InputArray, values: Array) -> Any:
    return as_library(values.view(np.uint8), RowType(given.dtype, ()), len(values), given.library)


@contextlib.contextmanager
def _on_their_stream(runtime: Runtime, first: object, second: object) -> Iterator[ScratchSpace]:
    runtime.activate()
    with contextlib.ExitStack() as stack:
        stream = None
        if gpu := runtime.gpu:
            stream = stack.enter_context(streams_of(gpu, (first,))[0])
            for other in streams_of(gpu, (first, second)):
                stream.wait_event(gpu.record(other))
        yield stack.enter_context(ScratchSpace(runtime, stream))
