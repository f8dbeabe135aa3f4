"""The CPU kernel that makes the copies of a `copy_table`."""

from spanmem.device.kernels.intrinsics import copy_bytes, kernel, store_i8
from spanmem.table.kernels.copies import ADDEND, NBYTES, SOURCE, TARGET, WIDTH
from spanmem.table.kernels.offsets import Offsets
from spanmem.table.kernels.offsets_cpu import offset_at, store_offset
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
            width = copies[i, WIDTH]
            old, new = Offsets(data=source, width=width), Offsets(data=target, width=width)
            for item in range(nbytes // width):
                store_offset(new, item, offset_at(old, item) + addend)
        else:
            copy_bytes(target, source, nbytes)
