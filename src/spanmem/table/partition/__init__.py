"""Stable hash partition, written straight into the layout that is sent and spilled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.batch import Batch
from spanmem.table.form import Form, Ints
from spanmem.table.hash import describe_keys
from spanmem.table.partition.plan import Route, piece_bounds
from spanmem.table.vector import Vector


@dataclass(frozen=True, eq=False)
class Partitioned:
    """A piece for each slot, packed as `Form.pack` says, with its rows in their input order.

    ``counts`` has a row of level counts for each slot. Piece s is bytes ``bounds[s:s + 2]`` of the
    buffers taken end to end. A buffer that would be empty is None.
    """

    counts: Ints
    bounds: Ints
    buffers: list[Buffer | None]


def partition(
    memory: Manager,
    form: Form,
    batch: Batch,
    keys: Sequence[int] | Vector,
    route: Route,
    cuts: Sequence[int] | None = None,
) -> Partitioned:
    """Partition a batch that has rows, by some of its columns or by a vector beside it.

    Buffer i takes the slots ``cuts[i:i + 2]``; by default one takes all. On a GPU this waits for
    the counts, and returns while the rows are still moving.
    """
    if memory.gpu:
        from spanmem.table.partition.cuda import scatter
    else:
        from spanmem.table.partition.cpu import scatter

    def operation(work: Work) -> Partitioned:
        if isinstance(keys, Vector):
            described = np.array([keys.key(work)], np.int64)
        else:
            described = describe_keys(work, form, batch, keys)
        block, counts = scatter(work, form, batch, described, route)
        bounds = piece_bounds(form, counts, batch.widths)
        buffers = work.publish_parts(block, bounds[list(cuts or (0, route.slots))].tolist())
        return Partitioned(counts, bounds, buffers)

    return perform(memory, operation)
