"""Stable hash partition, written straight into the layout that is sent and spilled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.hash import describe_keys
from spanmem.table.kernels.partition.plan import PartitionRoute, piece_bounds
from spanmem.table.layout import Ints, PhysicalLayout


@dataclass(frozen=True, eq=False)
class PartitionOutput:
    """A piece for each slot, packed as `PhysicalLayout.pack` says, with its rows in their input order.

    ``counts`` has a row of level counts for each slot. Piece s is bytes ``bounds[s:s + 2]`` of the
    buffers taken end to end. A buffer that would be empty is None.
    """

    counts: Ints
    bounds: Ints
    buffers: list[Buffer | None]


def partition(
    runtime: Runtime,
    form: PhysicalLayout,
    batch: BatchData,
    keys: Sequence[int] | FlatColumn,
    route: PartitionRoute,
    cuts: Sequence[int] | None = None,
) -> PartitionOutput:
    """Partition a batch that has rows, by some of its columns or by a vector beside it.

    Buffer i takes the slots ``cuts[i:i + 2]``; by default one takes all. On a GPU this waits for
    the counts, and returns while the rows are still moving.
    """
    if runtime.gpu:
        from spanmem.table.kernels.partition.cuda import scatter
    else:
        from spanmem.table.kernels.partition.cpu import scatter

    def operation(work: Work) -> PartitionOutput:
        if isinstance(keys, FlatColumn):
            described = np.array([keys.descriptor(work)], np.int64)
        else:
            described = describe_keys(work, form, batch, keys)
        block, counts = scatter(work, form, batch, described, route)
        bounds = piece_bounds(form, counts, batch.widths)
        buffers = work.make_parts_spillable(block, bounds[list(cuts or (0, route.slots))].tolist())
        return PartitionOutput(counts, bounds, buffers)

    return run_operator(runtime, operation)
