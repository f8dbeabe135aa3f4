"""The hash of keys. It is a stored format: docs/formats.md defines it, and tests pin it.

Each value of a key becomes a 64-bit *digest*, and a row's digests are folded into its hash. The
functions are in keys.cuh and cpu.py, from where other operators' kernels call them.
"""

from typing import Any  # OLD FORM

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor
from spanmem.table.flat_column import ValueKind as ValueKind  # OLD FORM
from spanmem.table.schemas import find_keys as find_keys  # OLD FORM

HASH_VERSION = 1
_KERNELS = KernelModule(__file__)


def digests_of(work: Work, column: ColumnDescriptor, rows: int) -> int:
    """Compute the digest of each value, and return their address, valid during ``work``."""
    digests = work.allocate(8 * rows).address
    _KERNELS.run(work, "write_digests", rows, column, digests)
    return digests


# OLD FORM begins
def describe_keys(work: Work, layout: Any, batch: Any, keys: Any) -> Any:
    from spanmem.table.ops import partition

    return partition.describe_keys(work, batch.with_layout(layout), keys)


# OLD FORM ends
