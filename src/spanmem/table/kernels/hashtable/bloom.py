"""A Bloom filter of keys, as an array of words that ranks can OR together."""

from collections.abc import Sequence

from spanmem.device.arrays import Array, address_of, view
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import BOOL, FlatColumn
from spanmem.table.kernels.hashtable import KERNELS, TILE, upload_descriptors


def empty(runtime: Runtime, words: int) -> Array:
    """Make a filter with no keys. It cannot spill, since it is written to."""

    def operation(work: Work) -> Array:
        block = allocate_filled(work, 8 * words)
        return view(block.address, block.nbytes, block, work.gpu).view("i8")

    return run_operator(runtime, operation)


def add(runtime: Runtime, words: Array, keys: Sequence[FlatColumn]) -> None:
    """Add each row's keys to a filter. Only one thread at a time may do so."""

    def operation(work: Work) -> None:
        descriptors = upload_descriptors(work, keys)
        no_flags = 0
        arguments = descriptors, len(keys), address_of(words), len(words), no_flags
        KERNELS.run(work, "bloom", keys[0].rows, *arguments, tile=TILE)

    run_operator(runtime, operation)


def may_have(runtime: Runtime, words: Buffer, keys: Sequence[FlatColumn]) -> FlatColumn:
    """Say of each row whether its keys may have been added. False is certain."""

    def operation(work: Work) -> FlatColumn:
        rows = keys[0].rows
        arguments = upload_descriptors(work, keys), len(keys), work.read(words), words.nbytes // 8
        flags = work.allocate(rows)
        KERNELS.run(work, "bloom", rows, *arguments, flags.address, tile=TILE)
        return FlatColumn(BOOL, rows, (work.make_spillable(flags), 0))

    return run_operator(runtime, operation)
