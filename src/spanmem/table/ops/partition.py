"""Partitions a batch by the hash of its keys, straight into the pieces that a shuffle sends."""

from collections.abc import Sequence
from dataclasses import dataclass

from spanmem.memory.buffer import Buffer
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import ColumnDescriptor, FlatColumn, ValueKind, kind_of
from spanmem.table.kernels.hash import digests_of
from spanmem.table.kernels.partition import scatter
from spanmem.table.kernels.partition.plan import PartitionRoute, piece_bounds
from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, Ints
from spanmem.table.record_batch import RecordBatch


@dataclass(frozen=True, eq=False)
class PartitionOutput:
    """A PartitionOutput has a packed piece for each slot, with its rows in their input order.

    ``counts`` has a row of level counts for each slot. Piece s is bytes ``bounds[s:s + 2]`` of the
    buffers taken end to end. A buffer that would be empty is None.
    """

    counts: Ints
    bounds: Ints
    buffers: list[Buffer | None]


def partition_batch(
    batch: RecordBatch,
    keys: Sequence[int] | FlatColumn,
    route: PartitionRoute,
    cuts: Sequence[int] | None = None,
) -> PartitionOutput:
    """Partition a batch that has rows, by some of its columns or by a column beside it.

    Buffer i takes the slots ``cuts[i:i + 2]``; by default one takes all. On a GPU this waits for
    the counts, and returns while the rows are still moving.
    """
    layout, widths = batch.layout, batch.widths

    def operation(work: Work) -> PartitionOutput:
        if isinstance(keys, FlatColumn):
            descriptors = [keys.descriptor(work)]
        else:
            descriptors = describe_keys(work, batch, keys)
        sources = batch.addresses(work)
        block, counts = scatter(work, layout, batch.counts, widths, sources, descriptors, route)
        bounds = piece_bounds(layout, counts, widths)
        buffer_bounds = bounds[list(cuts or (0, route.slots))].tolist()
        return PartitionOutput(counts, bounds, work.make_parts_spillable(block, buffer_bounds))

    return run_operator(batch.runtime, operation)


def describe_keys(work: Work, batch: RecordBatch, keys: Sequence[int]) -> list[ColumnDescriptor]:
    """Describe some columns, so that kernels can hash them during ``work``.

    A dictionary is not decoded. Its values are digested once, and its codes look the digests up.
    """
    addresses = batch.addresses(work).tolist()
    descriptors = []
    for key in keys:
        node = batch.layout.columns[key].without_run_ends()
        if node.arrow_layout is ArrowLayout.NULL:
            descriptors.append(ColumnDescriptor(kind=int(ValueKind.NULL)))
            continue
        if node.arrow_layout in BYTE_LAYOUTS:
            kind, extra = ValueKind.BYTES, addresses[node.children[0].data]
        elif node.arrow_layout is ArrowLayout.DICTIONARY:
            values = batch.dictionaries[node.dictionary]
            (descriptor,) = describe_keys(work, values, [0])
            kind, extra = ValueKind.CODES, digests_of(work, descriptor, values.rows)
        else:
            kind, extra = kind_of(node.type), 0
        descriptors.append(
            ColumnDescriptor(
                kind=int(kind),
                width=int(batch.widths[node.data]),
                data=addresses[node.data],
                mask=addresses[node.mask],
                extra=extra,
            )
        )
    return descriptors
