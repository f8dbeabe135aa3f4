"""Turns any value into a short header and spillable frames, and back.

The header travels as a control message. The frames are `Buffer`s, which travel over the lanes in
*bundles* of about one batch, so a value may be larger than the memory budget.
"""

import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from spanmem.comm import pickling
from spanmem.comm.transfers.receive_queue import Bundle, Label
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array, ArrayDescription
from spanmem.memory.buffer import Buffer
from spanmem.runtime import array_buffers
from spanmem.runtime.runtime import Runtime

if TYPE_CHECKING:  # tables import Numba and pyarrow, which a job may never need
    from spanmem.table.record_batch import RecordBatch

_MAX_FRAMES_PER_BUNDLE = 1024


@dataclass(frozen=True)
class ValueHeader:
    """The part of a serialized value that is small enough for a control message."""

    label: Label
    """Names the value's bundles in the receiver's `ReceiveQueue`."""
    bundle_count: int
    body: bytes | range | ArrayDescription
    """The pickle, or the indices of the frames that hold it, or for a lone array its type."""
    out_of_band: tuple[range, ...]
    """For each piece of host memory that the pickle refers to, the indices of its frames."""

    @property
    def inline_bytes(self) -> int:
        """The size of the pickle if the header holds it, which lies outside the memory budget."""
        return len(self.body) if isinstance(self.body, bytes) else 0


@dataclass(frozen=True)
class ValueFrames:
    """A serialized value: its header, and its frames in bundles."""

    header: ValueHeader
    bundles: Sequence[Bundle]

    def deserialize(self, runtime: Runtime, *, copied: bool = False) -> Any:
        """Rebuild the value. Unless ``copied``, its arrays take the frames over: call it once."""
        frames = [frame for bundle in self.bundles for frame in bundle]
        body = self.header.body
        if isinstance(body, ArrayDescription):
            return array_buffers.join_on_device(runtime, frames, body, copied)
        reader = _FrameReader(runtime, frames, copied)
        pickled = body if isinstance(body, bytes) else reader.host_memory(body)
        out_of_band = map(reader.host_memory, self.header.out_of_band)
        return pickling.loads(pickled, reader.resolve, out_of_band)


def serialize(
    ctx: Context, value: Any, max_inline_bytes: int, *, snapshot: bool = False
) -> ValueFrames:
    """Serialize a value, with at most ``max_inline_bytes`` of it in the header.

    Large arrays are sent from where they lie, so they must not change until they are delivered,
    unless this takes a ``snapshot`` of them.
    """
    runtime = ctx.runtime
    writer = _FrameWriter(runtime, max_inline_bytes, snapshot)
    body: bytes | range | ArrayDescription
    is_large_gpu_array = _is_on_our_gpu(runtime, value) and value.nbytes > max_inline_bytes
    if is_large_gpu_array and not _requires_grad(value):
        data, body = arrays.flatten(value)  # a pickler would take as long as moving 256 MiB
        writer.add_frames(data)
    else:
        body = pickling.dumps(
            value, writer.reduce, keep_in_band=writer.keep_in_band, share_script_classes=True
        )
        if len(body) > max_inline_bytes:
            body = writer.add_frames(np.frombuffer(body, np.uint8))
    bundles = _into_bundles(writer.frames, runtime.batch_bytes)
    header = ValueHeader(
        label=ctx.comm_runtime.receive_queue.new_label(),
        bundle_count=len(bundles),
        body=body,
        out_of_band=tuple(writer.out_of_band),
    )
    return ValueFrames(header, bundles)


def owned_batches(rows: Any) -> "list[RecordBatch]":
    """Return a table's or a column's batches, with copies of those that view a caller's array."""
    from spanmem.table.ops.borrowed_buffers import copy_if_borrowed

    return [copy_if_borrowed(batch) for batch in rows.record_batches()]


class _FrameWriter:
    """Sets a value's large parts aside as frames while it is pickled. `_FrameReader` undoes it."""

    def __init__(self, runtime: Runtime, max_inline_bytes: int, snapshot: bool) -> None:
        self._runtime = runtime
        self._max_inline_bytes = max_inline_bytes
        self._snapshot = snapshot
        self.frames: list[Buffer] = []
        self.out_of_band: list[range] = []

    def add_frames(self, data: Array) -> range:
        """Cut an array of bytes into frames, and return their indices."""
        first = len(self.frames)
        self.frames += array_buffers.split_into_buffers(
            self._runtime, data, snapshot=self._snapshot
        )
        return range(first, len(self.frames))

    def keep_in_band(self, exported: pickle.PickleBuffer) -> bool:
        """Take the memory that NumPy, Arrow and pandas hand over by themselves, if it is large."""
        if exported.raw().nbytes <= self._max_inline_bytes:
            return True
        self.out_of_band.append(self.add_frames(np.frombuffer(exported.raw(), np.uint8)))
        return False

    def reduce(self, value: Any) -> pickling.Reduced | None:
        if isinstance(value, Buffer):
            self.frames.append(value)
            return pickling.by_reference("frame", len(self.frames) - 1)
        if _is_exactly(value, "spanmem.table.table", "Table"):
            return pickling.by_reference("rows", value.schema, self._batches_of(value))
        if _is_exactly(value, "spanmem.table.column", "Column"):
            return pickling.by_reference("rows", value.field, self._batches_of(value))
        if _is_on_our_gpu(self._runtime, value) or (_is_plain_tensor(value) and value.is_cpu):
            return self._reduce_array(value)
        return None

    def _reduce_array(self, value: Any) -> pickling.Reduced:
        data, description = arrays.flatten(value)
        contents: range | pickle.PickleBuffer
        if not description.on_device:
            contents = pickle.PickleBuffer(data)
        elif data.nbytes > self._max_inline_bytes:
            contents = self.add_frames(data)
        else:
            contents = pickle.PickleBuffer(data.get())
        return pickling.by_reference("array", contents, description, _requires_grad(value))

    def _batches_of(self, rows: Any) -> "list[RecordBatch]":
        rows = rows.in_runtime(self._runtime)
        return owned_batches(rows) if self._snapshot else rows.record_batches()


class _FrameReader:
    """Rebuilds from frames what a `_FrameWriter` set aside."""

    def __init__(self, runtime: Runtime, frames: list[Buffer], copied: bool) -> None:
        self._runtime = runtime
        self._frames = frames
        self._copied = copied

    def host_memory(self, indices: range) -> Array:
        frames = self._frames[indices.start : indices.stop]
        return array_buffers.join_on_host(self._runtime, frames, self._copied)

    def resolve(self, kind: str, *key: Any) -> Any:
        if kind == "frame":
            return self._frames[key[0]]
        return self._array(*key) if kind == "array" else self._rows(*key)

    def _array(self, contents: Any, description: ArrayDescription, requires_grad: bool) -> Any:
        if isinstance(contents, range):
            frames = self._frames[contents.start : contents.stop]
            array = array_buffers.join_on_device(self._runtime, frames, description, self._copied)
        else:
            data = np.require(np.frombuffer(contents, np.uint8), requirements="W")
            if description.on_device:
                data = arrays.namespace(self._runtime.gpu).asarray(data)
            array = description.rebuild(data)
        return array.requires_grad_() if requires_grad else array

    def _rows(self, schema_or_field: Any, batches: "list[RecordBatch]") -> object:
        from spanmem.table.serialization import rebuild

        # What a rank sends itself in a collective call may still be a view of the caller's array.
        maybe_a_view = rebuild(self._runtime, schema_or_field, batches)
        return rebuild(self._runtime, schema_or_field, owned_batches(maybe_a_view))


def _into_bundles(frames: list[Buffer], max_bytes: int) -> list[Bundle]:
    """Group consecutive frames into bundles of at most ``max_bytes``, or of a single frame."""
    bundles: list[list[Buffer]] = []
    bytes_left = -1
    for frame in frames:
        if frame.nbytes > bytes_left or len(bundles[-1]) == _MAX_FRAMES_PER_BUNDLE:
            bundles.append([])
            bytes_left = max_bytes
        bundles[-1].append(frame)
        bytes_left -= frame.nbytes
    return [tuple(bundle) for bundle in bundles]


def _is_exactly(value: object, module: str, name: str) -> bool:
    """Return whether a value's type is ``module.name``, without importing that module."""
    return type(value) is getattr(sys.modules.get(module), name, None)


def _is_plain_tensor(value: Any) -> bool:
    """Return whether a value is a torch tensor that its dtype, shape and bytes describe in full."""
    if not _is_exactly(value, "torch", "Tensor") or value.is_quantized or value.is_nested:
        return False
    return bool(value.layout == sys.modules["torch"].strided and not vars(value))


def _is_on_our_gpu(runtime: Runtime, value: Any) -> bool:
    if runtime.gpu and _is_exactly(value, "cupy", "ndarray"):
        return bool(value.device.id == runtime.gpu.ordinal)
    if runtime.gpu and _is_plain_tensor(value):
        return bool(value.is_cuda and value.device.index == runtime.gpu.ordinal)
    return False


def _requires_grad(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False))
