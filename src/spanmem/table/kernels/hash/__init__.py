"""The hash of keys. It is a stored format: docs/formats.md defines it, and tests pin it.

Each value of a key becomes a 64-bit *digest*, and a row's digests are folded into its hash. The
functions are in keys.cuh and cpu.py, from where other operators' kernels call them.
"""

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor

HASH_VERSION = 1
_KERNELS = KernelModule(__file__)


def digests_of(work: Work, column: ColumnDescriptor, rows: int) -> int:
    """Compute the digest of each value, and return their address, valid during ``work``."""
    digests = work.allocate(8 * rows).address
    _KERNELS.run(work, "write_digests", rows, column, digests)
    return digests
