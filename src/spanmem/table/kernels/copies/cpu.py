"""The Numba twin of kernels.cu."""

from collections.abc import Callable
from functools import partial

from spanmem.device.kernels.intrinsics import copy_bytes, kernel, load_i64, store_i8, store_i64
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints


def prepare(work: Work, most_copies: int, nbytes: int) -> Callable[[Ints, bool], None]:
    def run(copies: Ints, across_bus: bool) -> None:
        cores = work.runtime.cores
        shares = [partial(_copy, copies, first, cores.count) for first in range(cores.count)]
        cores.run(shares, nbytes)

    return run


@kernel
def _copy(copies: Ints, first: int, step: int) -> None:
    for i in range(first, len(copies), step):
        source, target, nbytes, addend = copies[i, 0], copies[i, 1], copies[i, 2], copies[i, 3]
        if source == 0:
            for at in range(nbytes):
                store_i8(target + at, 1)
        elif addend:
            for at in range(0, nbytes, 8):
                store_i64(target + at, load_i64(source + at) + addend)
        else:
            copy_bytes(target, source, nbytes)
