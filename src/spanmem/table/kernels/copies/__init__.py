"""Makes any number of copies at once, from whichever tier their sources lie in."""

from collections.abc import Callable
from functools import partial

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

CopyFunction = Callable[[Ints, bool], None]
"""Takes a `copy_table`, and whether any of its sources is across the bus."""

_KERNELS = KernelModule(__file__)
_TASK_WORDS = 5
SOURCE, TARGET, NBYTES, ADDEND, WIDTH = range(_TASK_WORDS)  # the words of a Task in kernels.cu
_TASK_BYTES = 128 << 10
_BLOCKS_TO_FILL_THE_BUS = 64


def copy_table(
    sources: Ints, targets: Ints, sizes: Ints, addends: Ints | int = 0, widths: Ints | int = 0
) -> Ints:
    """List the copies that are not empty, from arrays of one shape.

    A source address of 0 fills the target with ones, as a mask of no nulls. An addend is added to
    each offset on the way. Offsets have ``widths`` bytes, and must stay within their range.
    """
    copies = np.empty((*sizes.shape, _TASK_WORDS), np.int64)
    copies[..., SOURCE] = sources
    copies[..., TARGET] = targets
    copies[..., NBYTES] = sizes
    copies[..., ADDEND] = addends
    copies[..., WIDTH] = widths
    return copies[sizes > 0]


def copier(work: Work, max_copies: int, nbytes: int) -> CopyFunction:
    """Prepare for one call that copies ``nbytes`` in all.

    This takes the memory for it now, because the sources may later hold the rest of the budget.
    """
    if work.gpu is None:
        return partial(_copy_on_cpu, work, nbytes)
    max_tasks = 2 * max_copies + nbytes // _TASK_BYTES
    task_memory = work.host_array(_TASK_WORDS * max_tasks, np.int64).reshape(-1, _TASK_WORDS)
    return partial(_copy_on_gpu, work, task_memory)


def _copy_on_cpu(work: Work, nbytes: int, copies: Ints, across_bus: bool) -> None:
    cores = work.runtime.cores
    copy_share = _KERNELS.cpu.copy_share
    shares = [partial(copy_share, copies, first, cores.count) for first in range(cores.count)]
    cores.run(shares, nbytes)


def _copy_on_gpu(work: Work, task_memory: Ints, copies: Ints, across_bus: bool) -> None:
    """Cut the copies into tasks for one block each, and queue them all in one launch."""
    task_counts = -(-copies[:, NBYTES] // _TASK_BYTES)
    tasks = task_memory[: task_counts.sum()]
    if not len(tasks):
        return
    tasks[:] = copies.repeat(task_counts, 0)
    first_task_of_copy = (task_counts.cumsum() - task_counts).repeat(task_counts)
    bytes_before = (np.arange(len(tasks)) - first_task_of_copy) * _TASK_BYTES
    tasks[:, SOURCE] += bytes_before * (tasks[:, SOURCE] > 0)
    tasks[:, TARGET] += bytes_before
    tasks[:, NBYTES] = np.minimum(tasks[:, NBYTES] - bytes_before, _TASK_BYTES)
    blocks = min(len(tasks), _BLOCKS_TO_FILL_THE_BUS) if across_bus else len(tasks)
    arguments = arrays.address_of(task_memory), len(tasks)
    _KERNELS.launch(work, "copy_tasks", *arguments, grid=(blocks, 1))
