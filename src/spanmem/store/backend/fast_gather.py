"""The fast path of `DistTensor.gather`: one kernel launch, with no `StoreCall`."""

import sys
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Gpu
from spanmem.store.backend.operands import past_the_end
from spanmem.store.backend.streams import torch_stream_getter
from spanmem.store.backend.tensor import TensorBackend
from spanmem.store.backend.window import TensorWindow
from spanmem.store.kernels.dtypes import INT32, INT64, TYPE_CODES, to_torch
from spanmem.store.kernels.rows import KERNELS, THREADS, TILE, StridedRows, access_width
from spanmem.store.sources.local import MemoryRowSource

_ID_TYPE_CODES = {4: TYPE_CODES[INT32], 8: TYPE_CODES[INT64]}
# The parameters of the kernels gather_N and find_past_end that change from call to call.
# The third is the ids' bytes for the one, and their type code for the other.
_COUNT, _IDS, _ID_TYPE, _OUT = range(4)


class FastGather:
    """A FastGather serves int32 or int64 ids on the GPU, from rows that a kernel can reach.

    A million rows take 110 µs, so all that can be is worked out beforehand.
    """

    @classmethod
    def of(cls, backend: TensorBackend, window: TensorWindow) -> "FastGather | None":
        """Return the fast path for a window, or None if a gather takes more than one kernel."""
        source = backend.columns[window.column].reader
        if not (backend.gpu and isinstance(source, MemoryRowSource) and window.row_type.nbytes):
            return None
        if source.prefers_bucketed_ids or (source.rows.chunks and window.rows.start):
            return None
        rows = source.rows.shifted(window.rows.start * source.rows.stride + window.offset)
        return cls(backend, backend.gpu, window, rows._replace(length=len(window.rows)))

    def __init__(
        self, backend: TensorBackend, gpu: Gpu, window: TensorWindow, rows: StridedRows
    ) -> None:
        self._backend = backend
        self._gpu = gpu
        self._row_type = window.row_type
        self._length = rows.length
        self._is_read_alone = {
            check: backend.is_read_alone(window, check) for check in (False, True)
        }
        self._process_group = backend.ctx.process_group if backend.ctx.size > 1 else None

        unit = access_width(rows.origin, rows.stride, window.row_type.nbytes)
        self._units_per_row = window.row_type.nbytes // unit
        count = ids = id_type = out = 0  # Each call writes these into the kernels' words.
        arguments = count, ids, id_type, out, rows, self._units_per_row
        self._gather = KERNELS.bind(gpu, f"gather_{unit}", *arguments, threads=THREADS)

        # The check writes two words of pinned memory: whether an id is past the end, and that id.
        self._check_result = np.frombuffer(gpu.cupy.cuda.alloc_pinned_memory(16), np.int64, 2)
        check_result = arrays.address_of(self._check_result)
        arguments_of_check = count, ids, id_type, rows.length, check_result
        self._check = KERNELS.bind(gpu, "find_past_end", *arguments_of_check, threads=THREADS)
        self._check_done = gpu.record(gpu.default_stream)

    def __call__(self, ids: Any, check: bool) -> Any:
        """Return the rows, or None if these ids need the general path."""
        if not self._is_read_alone[check]:
            return None
        gpu = self._gpu
        row_type = self._row_type
        torch = sys.modules.get("torch")
        if torch and type(ids) is torch.Tensor:
            if ids.dtype is not torch.int64 and ids.dtype is not torch.int32:
                return None
            if not (ids.is_cuda and ids.get_device() == gpu.ordinal and ids.is_contiguous()):
                return None
            out = ids.new_empty((*ids.shape, *row_type.shape), dtype=to_torch(row_type.dtype))
            count = ids.numel()
            id_bytes = ids.element_size()
            ids_address = ids.data_ptr()
            out_address = out.data_ptr()
            stream = torch_stream_getter()(gpu.ordinal)
            gpu.activate()
        elif type(ids) is gpu.cupy.ndarray:
            if ids.dtype.kind != "i" or ids.itemsize not in _ID_TYPE_CODES:
                return None
            if not (ids.device.id == gpu.ordinal and ids.flags.c_contiguous):
                return None
            gpu.activate()
            out = gpu.cupy.empty((*ids.shape, *row_type.shape), row_type.dtype)
            count = ids.size
            id_bytes = ids.itemsize
            ids_address = ids.data.ptr
            out_address = out.data.ptr
            stream = gpu.current_stream().ptr
        else:
            return None

        backend = self._backend
        with backend.lock:
            if backend.closed or not count:
                return None
            backend.wait_for_last_call(stream)
            if check:
                self._start_check(count, ids_address, id_bytes, stream)
            words = self._gather.words
            words[_COUNT] = count
            words[_IDS] = ids_address
            words[_ID_TYPE] = id_bytes
            words[_OUT] = out_address
            self._gather.launch(-(-count * self._units_per_row // TILE), stream)
            backend.record_call(stream)
            if check:
                self._check_done.synchronize()
                if self._check_result[0]:
                    raise past_the_end(int(self._check_result[1]), self._length)
        if self._process_group:
            self._process_group.check()
        return out

    def _start_check(self, count: int, ids: int, id_bytes: int, stream: int) -> None:
        """Queue the check ahead of the gather, so that the host waits only for the check."""
        self._check_result[0] = 0
        words = self._check.words
        words[_COUNT] = count
        words[_IDS] = ids
        words[_ID_TYPE] = _ID_TYPE_CODES[id_bytes]
        self._check.launch(-(-count // THREADS), stream)
        self._gpu.cupy.cuda.runtime.eventRecord(self._check_done.ptr, stream)
