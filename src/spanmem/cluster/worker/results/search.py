"""Finds the memory in a result, quickly enough for the event loop, and without changing it."""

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
from spanmem.cluster.worker.results.array_layout import ArrayRegion, locate
from spanmem.device.arrays import loaded_class
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime.runtime import Runtime

_MAX_OBJECTS_WITHOUT_ARRAY = 500
"""The search gives up after so many objects in a row that are neither arrays nor tables."""
_ATOMS = frozenset({int, float, complex, bool, str, bytes, bytearray, type(None)})
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)
"""Objects that belong to the whole program. The search does not follow them."""
_END: Any = object()


@dataclass
class ResultContents:
    """What a search found in a result."""

    regions: list[ArrayRegion] = field(default_factory=list)
    table_buffers: list[Buffer] = field(default_factory=list)
    other_bytes: int = 0
    """The host memory that is in neither arrays nor tables."""
    fully_searched: bool = True
    """If False, the search gave up, and more arrays may lie hidden in the result."""
    opaque: bool = False
    """Whether the result has objects of unknown classes, which may be larger than they say."""
    left_to_cudf: bool = False
    """Whether cuDF's own spilling is responsible for the result."""


def search_result(value: object, runtime: Runtime) -> ResultContents:
    """Walk the objects that a value refers to, depth first, and collect its arrays and tables."""
    found = ResultContents()
    unknown_objects = []
    table_bytes = 0
    stack: list[Iterator[Any]] = [iter([value])]
    seen_ids = set()
    keep_alive: list[object] = []
    steps_left = _MAX_OBJECTS_WITHOUT_ARRAY
    while stack and steps_left:
        item = next(stack[-1], _END)
        if item is _END:
            stack.pop()
            continue
        steps_left -= 1
        if type(item) in _ATOMS:
            found.other_bytes += sys.getsizeof(item)
        elif id(item) in seen_ids or isinstance(item, _SHARED):
            continue
        elif type(item) in _CONTAINERS:
            found.other_bytes += sys.getsizeof(item)
            stack.append(iter(item.values() if type(item) is dict else item))
        elif region := locate(item, runtime.gpu):
            found.regions.append(region)
            steps_left = _MAX_OBJECTS_WITHOUT_ARRAY
            if region.layout.library == "torch" and item.is_leaf:
                stack.append(iter([item.grad]))
        elif tensors.is_tensor(item) and (parts := tensors.sparse_parts(item)):
            keep_alive += parts  # so that no other object takes their ids
            stack.append(iter(parts))
        elif tables.is_table(item, runtime):
            found.table_buffers += tables.buffers_of(item)
            table_bytes += safe_sizeof(item)
            steps_left = _MAX_OBJECTS_WITHOUT_ARRAY
        elif _is_spilled_by_cudf(item):
            return ResultContents(left_to_cudf=True)
        else:
            unknown_objects.append(item)
            stack.append(iter(gc.get_referents(item)))
        seen_ids.add(id(item))
    found.fully_searched = not stack

    if runtime.gpu:
        has_device_array = any(region.layout.on_device for region in found.regions)
        if not (found.fully_searched and has_device_array):
            found.regions += _locate_through_serialiser(unknown_objects, runtime)
    if unknown_objects or not found.fully_searched:
        known_bytes = table_bytes + sum(region.layout.nbytes for region in found.regions)
        found.other_bytes = max(safe_sizeof(value) - known_bytes, found.other_bytes)
        found.opaque = True
    return found


def lone_array_size(value: Any, runtime: Runtime) -> tuple[Tier, int] | None:
    """Return the tier and the size of a lone array's allocation, if those are plain to see."""
    if type(value) is np.ndarray:
        owns_plain_data = value.base is None and not value.dtype.hasobject
        return (Tier.HOST, value.nbytes) if owns_plain_data else None
    if runtime.gpu and type(value) is runtime.gpu.cupy.ndarray:
        allocation = value.data.mem
        if runtime.memory.pools[Tier.DEVICE].owns(allocation.ptr):
            return Tier.DEVICE, allocation.size
    return None


def cuda_serialiser(value: object) -> Callable[[Any], tuple[Any, list[Any]]] | None:
    """Return Dask's "cuda" serialiser for a value that is no plain CuPy array or RMM buffer."""
    if isinstance(value, (loaded_class("cupy", "ndarray"), loaded_class("rmm", "DeviceBuffer"))):
        return None
    try:
        found: Callable[[Any], tuple[Any, list[Any]]] = cuda_serialize.dispatch(type(value))
    except (TypeError, ImportError):
        return None
    return found


def as_frame(frame: Any, runtime: Runtime) -> Any:
    """Return a serialiser's frame as a device array that `locate` knows, or as a memoryview."""
    if isinstance(frame, loaded_class("rmm", "DeviceBuffer")):
        return frame
    if runtime.gpu and hasattr(frame, "__cuda_array_interface__"):
        return runtime.gpu.cupy.asarray(frame)
    return memoryview(frame)


def _locate_through_serialiser(objects: list[object], runtime: Runtime) -> list[ArrayRegion]:
    """Return the arrays that Dask's CUDA serialiser finds in the first object that has one.

    This is only for where the search failed, because a serialiser may copy.
    """
    for item in objects:
        if serialise := cuda_serialiser(item):
            _, frames = serialise(item)
            regions = (locate(as_frame(frame, runtime), runtime.gpu) for frame in frames)
            return [region for region in regions if region]
    return []


def _is_spilled_by_cudf(item: object) -> bool:
    cudf = sys.modules.get("cudf")
    return bool(cudf and type(item).__module__.startswith("cudf.") and cudf.get_option("spill"))
