"""The form in which a result with device memory or tables travels to a worker or a client."""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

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
"""A buffer is sent whole if the result uses this much of it. Otherwise each array goes alone."""


class FramePart(NamedTuple):
    """A `ResultPart` that lies in the frame with this number, rather than in a buffer."""

    frame: int
    offset: int
    layout: ArrayLayout | None


@dataclass(frozen=True)
class ResultFrames:
    """A frozen result whose buffers have been read into frames, for Dask to send.

    A worker's store keeps it as it arrives, as if it had spilled. Any other receiver gets the real
    object.
    """

    pickle: ResultPickle
    parts: list[FramePart]
    frames: list[Array]
    for_a_worker: bool

    @classmethod
    def from_frozen(
        cls, frozen: FrozenResult, runtime: Runtime, for_a_worker: bool, from_device: bool
    ) -> Self:
        """Read a result's buffers where they lie. ``from_device`` lets frames stay on the GPU."""
        used = byte_ranges.used_fractions(frozen.parts)
        frame_of_buffer: dict[Buffer, int] = {}
        parts: list[FramePart] = []
        frames: list[Array] = []
        for part in frozen.parts:
            if used[part.buffer] < _WORTH_SENDING_WHOLE:
                data, offset, layout = byte_ranges.read_array(runtime, part, from_device)
                parts.append(FramePart(len(frames), offset, layout))
                frames.append(data)
                continue
            if part.buffer not in frame_of_buffer:
                frame_of_buffer[part.buffer] = len(frames)
                frames.append(byte_ranges.read_buffer(runtime, part.buffer, from_device))
            parts.append(FramePart(frame_of_buffer[part.buffer], part.offset, part.layout))
        return cls(frozen.pickle, parts, frames, for_a_worker)

    def to_frozen(self, allocations: AllocationIndex) -> FrozenResult:
        """Make each frame a spillable buffer, with no copy."""
        buffers = [allocations.wrap_bytes(frame) for frame in self.frames]
        parts = (ResultPart(buffers[part.frame], part.offset, part.layout) for part in self.parts)
        return FrozenResult(self.pickle, tuple(parts))

    def load(self) -> Any:
        """Return the real object, with its arrays in their libraries' own memory."""
        copies: dict[tuple[int, str | None], Any] = {}
        values = []
        for frame, offset, layout in self.parts:
            key = frame, layout.library if layout else None
            if key not in copies:
                copies[key] = _copy_to_home_tier(self.frames[frame], layout)
            values.append(layout.build(copies[key], offset) if layout else copies[key])
        return self.pickle.load(values)

    def needs_gpu(self) -> bool:
        has_device_array = any(part.layout and part.layout.on_device for part in self.parts)
        return has_device_array or any(map(arrays.on_device, self.frames))


def _copy_to_home_tier(frame: Array, layout: ArrayLayout | None) -> Any:
    """Return a frame's bytes where its array belongs, or for a table's frame, as a buffer."""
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
def _sizeof(result: ResultFrames) -> int:
    return sum(frame.nbytes for frame in result.frames)


@cuda_serialize.register(ResultFrames)  # type: ignore[untyped-decorator]
@dask_serialize.register(ResultFrames)  # type: ignore[untyped-decorator]
def _serialise(result: ResultFrames) -> tuple[dict[str, Any], list[Any]]:
    description = pickle.dumps((result.pickle, result.parts, result.for_a_worker))
    frames = [frame if arrays.on_device(frame) else frame.data for frame in result.frames]
    return {}, [description, *frames]


@cuda_deserialize.register(ResultFrames)  # type: ignore[untyped-decorator]
@dask_deserialize.register(ResultFrames)  # type: ignore[untyped-decorator]
def _deserialise(header: object, frames: list[Any]) -> Any:
    """Return the `ResultFrames` if this process's store can keep them, or else the real object."""
    result_pickle, parts, for_a_worker = pickle.loads(frames[0])
    data = [_as_bytes(frame) for frame in frames[1:]]
    result = ResultFrames(result_pickle, parts, data, for_a_worker)
    runtime = current.installed()
    if for_a_worker and runtime and runtime.memory.reclaimer:
        store_can_keep_it = runtime.gpu or not result.needs_gpu()
        if store_can_keep_it:
            return result
    return result.load()


def _as_bytes(frame: Any) -> Array:
    if hasattr(frame, "__cuda_array_interface__"):
        return arrays.as_array(frame)
    return np.frombuffer(frame, np.uint8)
