"""The CPU kernel that makes the copies of a `copy_table`."""

from spanmem.device.kernels.intrinsics import copy_bytes, kernel, load_i64, store_i8, store_i64
from spanmem.table.kernels.copies import ADDEND, NBYTES, SOURCE, TARGET
from spanmem.table.layout import Ints


@kernel
def copy_share(copies: Ints, first: int, step: int) -> None:
    """Make one thread's share of the copies: every ``step``-th, from ``first`` on."""
    for i in range(first, len(copies), step):
        source, target = copies[i, SOURCE], copies[i, TARGET]
        nbytes, addend = copies[i, NBYTES], copies[i, ADDEND]
        if source == 0:
            for at in range(nbytes):
                store_i8(target + at, 1)
        elif addend:
            for at in range(0, nbytes, 8):
                store_i64(target + at, load_i64(source + at) + addend)
        else:
            copy_bytes(target, source, nbytes)
