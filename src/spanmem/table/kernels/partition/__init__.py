"""The kernels of the stable hash partition, which write straight into packed pieces.

ops/partition.py calls them for a batch. plan.py says where rows go and how the output is arranged,
and cpu.py and cuda.py each have a ``scatter`` that does it.
"""

from collections.abc import Sequence

from spanmem.memory.block import MemoryBlock
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor
from spanmem.table.kernels.partition import cuda
from spanmem.table.kernels.partition.plan import PartitionRoute
from spanmem.table.layout import Ints, PhysicalLayout


def scatter(
    work: Work,
    layout: PhysicalLayout,
    counts: Ints,
    widths: Ints,
    sources: Ints,
    keys: Sequence[ColumnDescriptor],
    route: PartitionRoute,
) -> tuple[MemoryBlock, Ints]:
    """Move the rows of a batch, whose column buffers lie at ``sources``, to a piece for each slot.

    Returns the block that holds the pieces, at `piece_bounds`, and each slot's level counts.
    """
    on_device = cuda.scatter if work.gpu else cuda.KERNELS.cpu.scatter
    return on_device(work, layout, counts, widths, sources, keys, route)
