"""The structs of kernels.cu and lookup.cuh, which describe them."""

from typing import NamedTuple

from spanmem.table.flat_column import ColumnDescriptor


class Digits(NamedTuple):
    column: ColumnDescriptor
    low: int
    span: int


class HashedWords(NamedTuple):
    entries: int = 0
    capacity: int = 0
    bloom: int = 0
    bloom_blocks: int = 0


class Slots(NamedTuple):
    bitmap: int
    hashed: HashedWords
