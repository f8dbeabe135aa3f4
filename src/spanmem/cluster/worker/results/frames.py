"""A result with device memory or tables, on its way to another worker or to a client."""

import pickle
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from spanmem.cluster.worker.results import byte_ranges
from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.array_layout import ArrayLayout
from spanmem.cluster.worker.results.pickling import FrozenResult, ResultPart, ResultPickle
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access, current
from spanmem.runtime.runtime import Runtime

_WORTH_SENDING_WHOLE = 0.9


@dataclass(frozen=True)
class ResultFrames:
    """``places`` has a frame's number, an offset and a layout for each part of the recipe.

    A worker's store keeps it as it is, as if spilled. Anyone else receives the real object.
    """

    skeleton: ResultPickle
    places: list[tuple[int, int, ArrayLayout | None]]
    frames: list[Array]
    for_a_worker: bool

    @classmethod
    def of(
        cls, recipe: FrozenResult, runtime: Runtime, for_a_worker: bool, from_device: bool
    ) -> Self:
        shares = byte_ranges.shares_used(recipe.parts)
        numbers: dict[Buffer, int] = {}
        places: list[tuple[int, int, ArrayLayout | None]] = []
        frames: list[Array] = []
        for part in recipe.parts:
            if shares[part.buffer] < _WORTH_SENDING_WHOLE:
                data, offset, layout = byte_ranges.excerpt(runtime, part, from_device)
                places.append((len(frames), offset, layout))
                frames.append(data)
                continue
            if part.buffer not in numbers:
                numbers[part.buffer] = len(frames)
                frames.append(byte_ranges.whole(runtime, part.buffer, from_device))
            places.append((numbers[part.buffer], part.offset, part.layout))
        return cls(recipe.skeleton, places, frames, for_a_worker)

    def recipe(self, allocations: AllocationIndex) -> FrozenResult:
        buffers = [allocations.wrap_bytes(frame) for frame in self.frames]
        parts = (
            ResultPart(buffers[frame], offset, layout) for frame, offset, layout in self.places
        )
        return FrozenResult(self.skeleton, tuple(parts))

    def open(self) -> Any:
        """The real object, in the libraries' own memory."""
        moved: dict[tuple[int, str | None], Any] = {}
        pieces = []
        for frame, offset, layout in self.places:
            key = frame, layout.library if layout else None
            if key not in moved:
                moved[key] = _bring_home(self.frames[frame], layout)
            pieces.append(layout.build(moved[key], offset) if layout else moved[key])
        return self.skeleton.load(pieces)


def _bring_home(frame: Array, layout: ArrayLayout | None) -> Any:
    if not layout:
        return buffer_access.copy_in(current.current_runtime(), frame)
    if arrays.on_device(frame):
        return frame
    if not layout.on_device:
        return frame.copy()  # aligned, and writable
    if layout.library == "torch":
        import torch

        return torch.from_numpy(np.require(frame, requirements="W")).cuda()
    import cupy

    return cupy.asarray(frame)


@sizeof.register(ResultFrames)  # type: ignore[untyped-decorator]
def _sizeof(shipment: ResultFrames) -> int:
    return sum(frame.nbytes for frame in shipment.frames)


@cuda_serialize.register(ResultFrames)  # type: ignore[untyped-decorator]
@dask_serialize.register(ResultFrames)  # type: ignore[untyped-decorator]
def _serialise(shipment: ResultFrames) -> tuple[dict[str, Any], list[Any]]:
    contents = pickle.dumps((shipment.skeleton, shipment.places, shipment.for_a_worker))
    return {}, [contents, *(f if arrays.on_device(f) else f.data for f in shipment.frames)]


@cuda_deserialize.register(ResultFrames)  # type: ignore[untyped-decorator]
@dask_deserialize.register(ResultFrames)  # type: ignore[untyped-decorator]
def _deserialise(header: object, frames: list[Any]) -> Any:
    skeleton, places, for_a_worker = pickle.loads(frames[0])
    shipment = ResultFrames(skeleton, places, [_as_bytes(f) for f in frames[1:]], for_a_worker)
    runtime = current.installed()
    if for_a_worker and runtime and runtime.memory.reclaimer:
        needs_gpu = any(layout and layout.on_device for _, _, layout in places)
        if runtime.gpu or not (needs_gpu or any(map(arrays.on_device, shipment.frames))):
            return shipment
    return shipment.open()


def _as_bytes(frame: Any) -> Array:
    if hasattr(frame, "__cuda_array_interface__"):
        return arrays.as_array(frame)
    return np.frombuffer(frame, np.uint8)
