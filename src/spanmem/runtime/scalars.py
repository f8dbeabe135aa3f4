"""Moves a few words between the host and kernels, without using a copy engine."""

import threading
from collections.abc import Sequence

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.work import Work

_KERNELS = KernelModule(__file__, cuda_file="scalars.cu")
_PARAMETER_WORDS = 64  # as in scalars.cu
_SCALAR_WORDS = 128
_per_thread = threading.local()


class DeviceScalars:
    """A few words, zeros at first, that kernels write and the host then reads.

    On a GPU they lie in page-locked memory of the thread's, so a thread may use only one at a time.
    """

    def __init__(self, work: Work, count: int = 1) -> None:
        self._work = work
        if work.gpu and count <= _SCALAR_WORDS:
            self._words = _thread_scalars(work.gpu)[:count]
        else:
            self._words = work.host_array(count, np.int64) if work.gpu else np.empty(count, "i8")
        self._words[:] = 0
        self.address = arrays.address_of(self._words)

    def read(self) -> list[int]:
        """Wait for the queued kernels, and return the words."""
        if self._work.gpu:
            self._work.stream.synchronize()
        words: list[int] = self._words.tolist()
        return words


def _thread_scalars(gpu: Gpu) -> Array:
    if not hasattr(_per_thread, "scalars"):
        pinned = gpu.cupy.cuda.alloc_pinned_memory(8 * _SCALAR_WORDS)
        _per_thread.scalars = np.frombuffer(pinned, np.int64, _SCALAR_WORDS)
    return _per_thread.scalars


def read_words(work: Work, address: int, count: int) -> list[int]:
    """Return words from the compute tier, once the queued kernels have run."""
    if work.gpu is None:
        words: list[int] = arrays.view(address, 8 * count).view(np.int64).tolist()
        return words
    scalars = DeviceScalars(work, count)
    _KERNELS.launch(work, "copy_words", address, scalars.address, grid=(1, 1), threads=count)
    return scalars.read()


def upload_words(work: Work, rows: Sequence[Sequence[int]]) -> int:
    """Return the address of a table of words, which kernels can read during ``work``."""
    words = [word for row in rows for word in row]
    if work.gpu is None:
        return arrays.address_of(work.keep(np.array(words, np.int64)))
    # They go as kernel parameters, since a copy would queue behind spilled data on its way back.
    words += [0] * (-len(words) % _PARAMETER_WORDS)
    target = work.allocate(8 * len(words)).address
    for at in range(0, len(words), _PARAMETER_WORDS):
        arguments = tuple(words[at : at + _PARAMETER_WORDS]), target + 8 * at
        _KERNELS.launch(work, "put_words", *arguments, grid=(1, 1), threads=_PARAMETER_WORDS)
    return target


def allocate_filled(work: Work, nbytes: int, byte: int = 0) -> MemoryBlock:
    """Return scratch space in which every byte is ``byte``."""
    block = work.allocate(nbytes)
    if work.gpu is None:
        arrays.view(block.address, nbytes).fill(byte)
    elif nbytes:
        work.gpu.cupy.cuda.runtime.memsetAsync(block.address, byte, nbytes, work.stream.ptr)
    return block
