"""The shortest way from a caller's ids on the GPU to rows that a kernel can reach."""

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

_KINDS = {4: TYPE_CODES[INT32], 8: TYPE_CODES[INT64]}


def quick_gather(store: TensorBackend, window: TensorWindow) -> "FastGather | None":
    """None where a gather takes more than one kernel."""
    source = store.columns[window.column].reader
    if not (store.gpu and isinstance(source, MemoryRowSource) and window.form.nbytes) or source.far:
        return None
    if source.rows.chunks and window.rows.start:
        return None
    rows = source.rows.shifted(window.rows.start * source.rows.stride + window.offset)
    return FastGather(store, store.gpu, window, rows._replace(length=len(window.rows)))


class FastGather:
    """A million rows take 110 µs, so all that can be is worked out beforehand."""

    def __init__(
        self, store: TensorBackend, gpu: Gpu, window: TensorWindow, rows: StridedRows
    ) -> None:
        self._store, self._gpu, self._form, self._length = store, gpu, window.form, rows.length
        self._alone = store.is_read_alone(window, False), store.is_read_alone(window, True)
        unit = access_width(*rows[:2], window.form.nbytes)
        self._units = window.form.nbytes // unit
        arguments = 0, 0, 0, 0, rows, self._units
        self._gather = KERNELS.bind(gpu, f"gather_{unit}", *arguments, threads=THREADS)
        self._answer = np.frombuffer(gpu.cupy.cuda.alloc_pinned_memory(16), np.int64, 2)
        checks = 0, 0, 0, rows.length, arrays.address_of(self._answer)
        self._check = KERNELS.bind(gpu, "find_beyond", *checks, threads=THREADS)
        self._checked = gpu.record(gpu.default_stream)
        self._comm = store.ctx.process_group if store.ctx.size > 1 else None

    def __call__(self, ids: Any, check: bool) -> Any:
        """None if these ids need the long way."""
        gpu, store, torch = self._gpu, self._store, sys.modules.get("torch")
        if not self._alone[check]:
            return None
        if torch and type(ids) is torch.Tensor:
            plain = ids.dtype is torch.int64 or ids.dtype is torch.int32
            if not (
                plain and ids.is_cuda and ids.get_device() == gpu.ordinal and ids.is_contiguous()
            ):
                return None
            out = ids.new_empty((*ids.shape, *self._form.shape), dtype=to_torch(self._form.dtype))
            count, size, stream = (
                ids.numel(),
                ids.element_size(),
                torch_stream_getter()(gpu.ordinal),
            )
            source, target = ids.data_ptr(), out.data_ptr()
            gpu.activate()
        elif type(ids) is gpu.cupy.ndarray:
            plain = ids.dtype.kind == "i" and ids.itemsize in _KINDS
            if not (plain and ids.device.id == gpu.ordinal and ids.flags.c_contiguous):
                return None
            gpu.activate()
            out = gpu.cupy.empty((*ids.shape, *self._form.shape), self._form.dtype)
            count, size, stream = ids.size, ids.itemsize, gpu.current_stream().ptr
            source, target = ids.data.ptr, out.data.ptr
        else:
            return None
        with store.lock:
            if store.closed or not count:
                return None
            store.follow(stream)
            if check:
                self._start_check(count, source, size, stream)
            words = self._gather.words
            words[0], words[1], words[2], words[3] = count, source, size, target
            self._gather.launch(-(-count * self._units // TILE), stream)
            store.mark(stream)
            if check:
                self._checked.synchronize()
                if self._answer[0]:
                    raise past_the_end(int(self._answer[1]), self._length)
        if self._comm:
            self._comm.check()
        return out

    def _start_check(self, count: int, ids: int, size: int, stream: int) -> None:
        words, self._answer[0] = self._check.words, 0
        words[0], words[1], words[2] = count, ids, _KINDS[size]
        self._check.launch(-(-count // THREADS), stream)
        self._gpu.cupy.cuda.runtime.eventRecord(self._checked.ptr, stream)
