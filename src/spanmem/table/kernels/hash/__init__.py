"""The hash of keys. It is a stored format: docs/formats.md defines it, and tests pin it.

Each value of a key becomes a 64-bit *digest*, and a row's digests are folded into its hash. The
functions are in keys.cuh and cpu.py, from where other operators' kernels call them.
"""

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT64, ColumnDescriptor, FlatColumn

HASH_VERSION = 1
_KERNELS = KernelModule(__file__)


def digests_of(work: Work, column: ColumnDescriptor, rows: int) -> int:
    """Compute the digest of each value, and return their address, valid during ``work``."""
    digests = work.allocate(8 * rows).address
    _KERNELS.run(work, "write_digests", rows, column, digests)
    return digests


def digest_column(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    """Return each value's digest as an int64, which is its own digest and so hashes alike."""

    def operation(work: Work) -> FlatColumn:
        descriptor = values.descriptor(work)
        block = work.allocate(8 * values.rows)
        _KERNELS.run(work, "write_digests", values.rows, descriptor, block.address)
        return FlatColumn(INT64, values.rows, (work.make_spillable(block), 0))

    return run_operator(runtime, operation)
