"""Any number of copies in one launch, from device or pinned memory."""

from collections.abc import Callable

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

_KERNELS = KernelModule(__file__)
_THREADS = 256
_TASK_BYTES = 128 << 10
_BLOCKS_TO_FILL_THE_BUS = 64


def prepare(work: Work, most_copies: int, nbytes: int) -> Callable[[Ints, bool], None]:
    gpu = work.gpu
    assert gpu is not None
    table = work.host_array(4 * (2 * most_copies + nbytes // _TASK_BYTES), np.int64).reshape(-1, 4)

    def run(copies: Ints, across_bus: bool) -> None:
        counts = -(-copies[:, 2] // _TASK_BYTES)
        tasks = table[: counts.sum()]
        if not len(tasks):
            return
        tasks[:] = copies.repeat(counts, 0)
        done = (np.arange(len(tasks)) - (counts.cumsum() - counts).repeat(counts)) * _TASK_BYTES
        tasks[:, 0] += done * (tasks[:, 0] > 0)
        tasks[:, 1] += done
        tasks[:, 2] = np.minimum(tasks[:, 2] - done, _TASK_BYTES)
        blocks = min(len(tasks), _BLOCKS_TO_FILL_THE_BUS) if across_bus else len(tasks)
        arguments = (arrays.address_of(table), len(tasks))
        _KERNELS.launch(work, "copy_tasks", *arguments, grid=(blocks, 1), threads=_THREADS)

    return run
