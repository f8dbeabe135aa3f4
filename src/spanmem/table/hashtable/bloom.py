"""A Bloom filter of keys, as an array of words that ranks can OR together."""

from collections.abc import Sequence

from spanmem.device.arrays import Array, address_of, view
from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.hashtable import TILE, TWINS, key_table
from spanmem.table.twins import filled
from spanmem.table.vector import BOOL, Vector


def empty(memory: Manager, words: int) -> Array:
    """It holds its memory, since it is written to."""

    def operation(work: Work) -> Array:
        block = filled(work, 8 * words)
        return view(block.address, block.nbytes, block, work.gpu).view("i8")

    return perform(memory, operation)


def add(memory: Manager, words: Array, keys: Sequence[Vector]) -> None:
    """One thread at a time."""

    def operation(work: Work) -> None:
        arguments = key_table(work, keys), len(keys), address_of(words), len(words), 0
        TWINS.run(work, "bloom", keys[0].rows, *arguments, tile=TILE)

    perform(memory, operation)


def may_have(memory: Manager, words: Buffer, keys: Sequence[Vector]) -> Vector:
    def operation(work: Work) -> Vector:
        rows = keys[0].rows
        arguments = key_table(work, keys), len(keys), work.read(words), words.nbytes // 8
        flags = work.allocate(rows)
        TWINS.run(work, "bloom", rows, *arguments, flags.address, tile=TILE)
        return Vector(BOOL, rows, (work.publish(flags), 0))

    return perform(memory, operation)
