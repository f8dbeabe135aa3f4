"""Finds the memory in a result, quickly enough for the event loop, and without changing it."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed.protocol.cuda import cuda_serialize
from distributed.sizeof import safe_sizeof

from spanmem.cluster.worker.results import tables, tensors
from spanmem.cluster.worker.results.array_layout import ArrayRegion, loaded_class, locate
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime.runtime import Runtime

_PATIENCE = 500  # objects in a row that are not arrays
_ATOMS = frozenset({int, float, complex, bool, str, bytes, bytearray, type(None)})
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
_END: Any = object()


@dataclass
class ResultContents:
    """``other_bytes`` is the host memory in neither arrays nor tables, though an ``opaque`` result
    may have more than it says. Arrays may lie hidden in one that was not searched ``whole``, and
    cuDF spills one that is ``left_to_cudf``.
    """

    regions: list[ArrayRegion] = field(default_factory=list)
    tables: list[Buffer] = field(default_factory=list)
    other_bytes: int = 0
    whole: bool = True
    opaque: bool = False
    left_to_cudf: bool = False


def search_result(value: object, runtime: Runtime) -> ResultContents:
    found, others, table_bytes = ResultContents(), [], 0
    stack: list[Iterator[Any]] = [iter([value])]
    seen, patience = set(), _PATIENCE
    kept: list[object] = []
    while stack and patience:
        if (item := next(stack[-1], _END)) is _END:
            stack.pop()
            continue
        patience -= 1
        if type(item) in _ATOMS:
            found.other_bytes += sys.getsizeof(item)
        elif id(item) in seen or isinstance(item, _SHARED):
            continue
        elif type(item) in _CONTAINERS:
            found.other_bytes += sys.getsizeof(item)
            stack.append(iter(item.values() if type(item) is dict else item))
        elif region := locate(item, runtime.gpu):
            found.regions.append(region)
            patience = _PATIENCE
            if region.layout.library == "torch" and item.is_leaf:
                stack.append(iter([item.grad]))
        elif tensors.is_tensor(item) and (parts := tensors.sparse_parts(item)):
            kept += parts  # so that no other object takes their ids
            stack.append(iter(parts))
        elif tables.is_table(item, runtime):
            found.tables += tables.buffers_of(item)
            table_bytes += safe_sizeof(item)
            patience = _PATIENCE
        elif _spills_itself(item):
            return ResultContents(left_to_cudf=True)
        else:
            others.append(item)
            stack.append(iter(gc.get_referents(item)))
        seen.add(id(item))
    found.whole = not stack
    if runtime.gpu and not (found.whole and any(r.layout.on_device for r in found.regions)):
        found.regions += _ask_a_serialiser(others, runtime)
    if others or not found.whole:
        known = table_bytes + sum(region.layout.nbytes for region in found.regions)
        found.other_bytes = max(safe_sizeof(value) - known, found.other_bytes)
        found.opaque = True
    return found


def plain_size(value: Any, runtime: Runtime) -> tuple[Tier, int] | None:
    """The tier and the size of a lone array's allocation, where those are known at a glance."""
    if type(value) is np.ndarray:
        plain = value.base is None and not value.dtype.hasobject
        return (Tier.HOST, value.nbytes) if plain else None
    if runtime.gpu and type(value) is runtime.gpu.cupy.ndarray:
        allocation = value.data.mem
        if runtime.memory.pools[Tier.DEVICE].owns(allocation.ptr):
            return Tier.DEVICE, allocation.size
    return None


def cuda_serialiser(value: object) -> Callable[[Any], tuple[Any, list[Any]]] | None:
    """What Dask's "cuda" family has for a value, CuPy's arrays and RMM's buffers aside."""
    if isinstance(value, (loaded_class("cupy", "ndarray"), loaded_class("rmm", "DeviceBuffer"))):
        return None
    try:
        found: Callable[[Any], tuple[Any, list[Any]]] = cuda_serialize.dispatch(type(value))
    except (TypeError, ImportError):
        return None
    return found


def as_frame(frame: Any, runtime: Runtime) -> Any:
    """A serialiser's frame as what `locate` knows, or else as a memoryview."""
    if isinstance(frame, loaded_class("rmm", "DeviceBuffer")):
        return frame
    if runtime.gpu and hasattr(frame, "__cuda_array_interface__"):
        return runtime.gpu.cupy.asarray(frame)
    return memoryview(frame)


def _ask_a_serialiser(others: list[object], runtime: Runtime) -> list[ArrayRegion]:
    """Only where the search failed, because a serialiser may copy."""
    for item in others:
        if dump := cuda_serialiser(item):
            frames = (as_frame(frame, runtime) for frame in dump(item)[1])
            return list(filter(None, map(functools.partial(locate, gpu=runtime.gpu), frames)))
    return []


def _spills_itself(item: object) -> bool:
    cudf = sys.modules.get("cudf")
    return bool(cudf and type(item).__module__.startswith("cudf.") and cudf.get_option("spill"))
