"""Any value as a short envelope and spillable buffers, and back."""

import io
import pickle
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from spanmem.comm.pickling import PeerPickler
from spanmem.comm.transfers.receive_queue import Bundle, Label
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array, ArrayDescription
from spanmem.memory.buffer import Buffer
from spanmem.runtime import array_buffers
from spanmem.runtime.runtime import Runtime

if TYPE_CHECKING:  # tables import Numba and pyarrow, which a job may never need
    from spanmem.table.batch_data import BatchData

_MOST_IN_A_BUNDLE = 1024
_opening: ContextVar[tuple[Runtime, Sequence[Buffer], bool]] = ContextVar("spanmem freight")


@dataclass(frozen=True)
class ValueHeader:
    """``body`` is a pickle, or the places of its pieces among the buffers, or the kind of the one
    array that they are. ``attachments`` are the places of the host memory that a pickle refers to.
    """

    label: Label
    bundles: int
    body: bytes | range | ArrayDescription
    attachments: tuple[range, ...]

    @property
    def loose_bytes(self) -> int:
        return len(self.body) if isinstance(self.body, bytes) else 0


@dataclass(frozen=True)
class ValueFrames:
    header: ValueHeader
    bundles: Sequence[Bundle]

    def deserialize(self, runtime: Runtime, *, copied: bool = False) -> Any:
        """Once, since arrays may take the buffers over unless they are to be ``copied``."""
        buffers = [buffer for bundle in self.bundles for buffer in bundle]

        def joined(places: range) -> Array:
            return array_buffers.join_on_host(runtime, buffers[places.start : places.stop], copied)

        if isinstance(body := self.header.body, ArrayDescription):
            return array_buffers.join_on_device(runtime, buffers, body, copied)
        token = _opening.set((runtime, buffers, copied))
        try:
            return pickle.loads(
                body if isinstance(body, bytes) else joined(body),
                buffers=map(joined, self.header.attachments),
            )
        finally:
            _opening.reset(token)


def serialize(
    ctx: Context, value: Any, most_loose_bytes: int, *, snapshot: bool = False
) -> ValueFrames:
    """The envelope holds no more than ``most_loose_bytes``. Large arrays are sent from where they
    lie, so they must not change meanwhile, unless this takes a ``snapshot``.
    """
    runtime, attachments = ctx.runtime, list[range]()
    body: bytes | range | ArrayDescription
    if _is_on_our_gpu(runtime, value) and value.nbytes > most_loose_bytes and not _trains(value):
        data, body = arrays.flatten(value)  # a pickler would take as long as moving 256 MiB
        buffers = array_buffers.split_into_buffers(runtime, data, snapshot=snapshot)
    else:
        packer = _Packer(runtime, most_loose_bytes, snapshot)
        packer.dump(value)
        buffers, attachments, body = packer.buffers, packer.attachments, packer.file.getvalue()
        if len(body) > most_loose_bytes:
            body = packer.add(np.frombuffer(body, np.uint8))
    bundles, label = (
        _bundled(buffers, runtime.batch_bytes),
        ctx.comm_runtime.receive_queue.new_label(),
    )
    return ValueFrames(ValueHeader(label, len(bundles), body, tuple(attachments)), bundles)


def _bundled(buffers: list[Buffer], most_bytes: int) -> list[Bundle]:
    bundles: list[list[Buffer]] = []
    room = -1
    for buffer in buffers:
        if buffer.nbytes > room or len(bundles[-1]) == _MOST_IN_A_BUNDLE:
            bundles.append([])
            room = most_bytes
        bundles[-1].append(buffer)
        room -= buffer.nbytes
    return [tuple(bundle) for bundle in bundles]


def _is_exactly(value: object, module: str, name: str) -> bool:
    return type(value) is getattr(sys.modules.get(module), name, None)


def _is_plain_tensor(value: Any) -> bool:
    if not _is_exactly(value, "torch", "Tensor") or value.is_quantized or value.is_nested:
        return False
    return bool(value.layout == sys.modules["torch"].strided and not vars(value))


def _is_on_our_gpu(runtime: Runtime, value: Any) -> bool:
    if runtime.gpu and _is_exactly(value, "cupy", "ndarray"):
        return bool(value.device.id == runtime.gpu.ordinal)
    if runtime.gpu and _is_plain_tensor(value):
        return bool(value.is_cuda and value.device.index == runtime.gpu.ordinal)
    return False


def _trains(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False))


class _Packer(PeerPickler):
    """NumPy, Arrow and pandas hand their memory over by themselves, as pickle's protocol 5 lets."""

    def __init__(self, runtime: Runtime, most_loose_bytes: int, snapshot: bool) -> None:
        # Not a method: that cycle would keep the caller's arrays until the collector ran.
        def attach(exported: pickle.PickleBuffer) -> bool:
            if not (loose := exported.raw().nbytes <= most_loose_bytes):
                attachments.append(add(np.frombuffer(exported.raw(), np.uint8)))
            return loose

        def add(data: Array) -> range:
            first = len(buffers)
            buffers.extend(array_buffers.split_into_buffers(runtime, data, snapshot=snapshot))
            return range(first, len(buffers))

        buffers, attachments = list[Buffer](), list[range]()
        self.file, self.buffers, self.attachments = io.BytesIO(), buffers, attachments
        self.add, self._snapshot = add, snapshot
        self._runtime, self._most_loose_bytes = runtime, most_loose_bytes
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL, attach)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            self.buffers.append(value)
            return _buffer, (len(self.buffers) - 1,)
        if _is_exactly(value, "spanmem.table.table", "Table"):
            return _rebuilt, (value.schema, self._batches_of(value))
        if _is_exactly(value, "spanmem.table.column", "Column"):
            return _rebuilt, (value._field, self._batches_of(value))
        if _is_on_our_gpu(self._runtime, value) or (_is_plain_tensor(value) and value.is_cpu):
            data, kind = arrays.flatten(value)
            trains = _trains(value)
            if kind.on_device and data.nbytes > self._most_loose_bytes:
                return _array, (self.add(data), kind, trains)
            return _array, (
                pickle.PickleBuffer(data.get() if kind.on_device else data),
                kind,
                trains,
            )
        return super().reducer_override(value)

    def _batches_of(self, rows: Any) -> "list[BatchData]":
        rows = rows._under(self._runtime)
        return owned_batches(rows) if self._snapshot else list(rows._batches)


def owned_batches(rows: Any) -> "list[BatchData]":
    """Give a table's or a column's batches, with copies of those that view a caller's array."""
    from spanmem.table.ops.ownership import owned

    return [owned(rows._runtime, rows.layout, batch) for batch in rows._batches]


def _buffer(place: int) -> Buffer:
    return _opening.get()[1][place]


def _array(data: Any, kind: ArrayDescription, trains: bool) -> Any:
    runtime, buffers, copied = _opening.get()
    if isinstance(data, range):
        array = array_buffers.join_on_device(runtime, buffers[data.start : data.stop], kind, copied)
    else:
        data = np.require(np.frombuffer(data, np.uint8), requirements="W")
        array = kind.rebuild(
            arrays.namespace(runtime.gpu).asarray(data) if kind.on_device else data
        )
    return array.requires_grad_() if trains else array


def _rebuilt(described: Any, batches: "list[BatchData]") -> object:
    from spanmem.table.serialization import rebuild

    runtime = _opening.get()[0]
    # What a rank sends itself in a collective call may still be a view of the caller's array.
    return rebuild(runtime, described, owned_batches(rebuild(runtime, described, batches)))
