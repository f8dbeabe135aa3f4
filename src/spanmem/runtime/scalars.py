"""Calls a CUDA kernel or its Numba twin, which take the same arguments."""

import threading
from collections.abc import Sequence

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import Block
from spanmem.runtime.work import Work

_KERNELS = KernelModule(__file__, cuda_file="scalars.cu")
_LETTER_WORDS = 64  # as in scalars.cu
_ANSWER_WORDS = 128
_threads = threading.local()


class DeviceScalars:
    """A few words, zeros at first, that kernels write and the host reads. A thread has one."""

    def __init__(self, work: Work, count: int = 1) -> None:
        self._work = work
        if work.gpu and count <= _ANSWER_WORDS:
            self._words = _mailbox(work.gpu)[:count]
        else:
            self._words = work.host_array(count, np.int64) if work.gpu else np.empty(count, "i8")
        self._words[:] = 0
        self.address = arrays.address_of(self._words)

    def read(self) -> list[int]:
        """Waits for what is queued."""
        if self._work.gpu:
            self._work.stream.synchronize()
        words: list[int] = self._words.tolist()
        return words


def _mailbox(gpu: Gpu) -> Array:
    if not hasattr(_threads, "mailbox"):
        pinned = gpu.cupy.cuda.alloc_pinned_memory(8 * _ANSWER_WORDS)
        _threads.mailbox = np.frombuffer(pinned, np.int64, _ANSWER_WORDS)
    return _threads.mailbox


def read_words(work: Work, address: int, count: int) -> list[int]:
    """Words of the compute tier, once what is queued has run."""
    if work.gpu is None:
        words: list[int] = arrays.view(address, 8 * count).view(np.int64).tolist()
        return words
    answer = DeviceScalars(work, count)
    _KERNELS.launch(work, "copy_words", address, answer.address, grid=(1, 1), threads=count)
    return answer.read()


def upload_words(work: Work, rows: Sequence[Sequence[int]]) -> int:
    """The address of a table of words, for kernels during ``work``."""
    words = [word for row in rows for word in row]
    if work.gpu is None:
        return arrays.address_of(work.keep(np.array(words, np.int64)))
    # As parameters, since a copy would queue behind any spilled data that is coming back.
    words += [0] * (-len(words) % _LETTER_WORDS)
    target = work.allocate(8 * len(words)).address
    for at in range(0, len(words), _LETTER_WORDS):
        letter = tuple(words[at : at + _LETTER_WORDS]), target + 8 * at
        _KERNELS.launch(work, "put_words", *letter, grid=(1, 1), threads=_LETTER_WORDS)
    return target


def allocate_filled(work: Work, nbytes: int, byte: int = 0) -> Block:
    block = work.allocate(nbytes)
    if work.gpu is None:
        arrays.view(block.address, nbytes).fill(byte)
    elif nbytes:
        work.gpu.cupy.cuda.runtime.memsetAsync(block.address, byte, nbytes, work.stream.ptr)
    return block
