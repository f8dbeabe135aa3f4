"""Floats, text, logic and dates on a GPU. Each gives data, to which the caller adds the mask."""

import pyarrow as pa

from spanmem.device.kernels.arguments import Argument
from spanmem.runtime.scalars import upload_words
from spanmem.runtime.work import Work
from spanmem.table import types
from spanmem.table.flat_column import BufferOffset, FlatColumn
from spanmem.table.kernels.compute.operands import (
    KERNELS,
    TILE,
    CompareFlags,
    Operand,
    ScalarOp,
    describe,
)

_PARTS = ("year", "month", "day")
_RUN, _ONE = -1, -2


def real_arithmetic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, width: int
) -> BufferOffset:
    operands, block = (describe(work, a), describe(work, b)), work.allocate(rows * width)
    KERNELS.run(work, "real_arithmetic", rows, op, *operands, block.address, width, tile=TILE)
    return work.make_spillable(block), 0


def compare_real(
    work: Work, outcomes: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    return _run(work, "compare_real", rows, 1, TILE, outcomes, describe(work, a), describe(work, b))


def compare_text(
    work: Work, outcomes: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    return _run(work, "compare_text", rows, 1, 256, outcomes, describe(work, a), describe(work, b))


def logic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, nullable: bool
) -> BufferOffset:
    """If ``nullable``, the mask follows the data."""
    operands, block = (describe(work, a), describe(work, b)), work.allocate(rows * (1 + nullable))
    valid = (block.address + rows) * nullable
    KERNELS.run(work, "logic", rows, op, *operands, block.address, valid, tile=TILE)
    return work.make_spillable(block), 0


def like(work: Work, text: FlatColumn, pattern: str) -> BufferOffset:
    steps, letters = list[int](), iter(pattern.encode())
    for letter in letters:
        wild = {ord("%"): _RUN, ord("_"): _ONE}.get(letter, letter)
        steps.append(next(letters) if letter == ord("\\") else wild)
    table = upload_words(work, [steps]), len(steps), types.is_string(text.type)
    return _run(work, "like", text.rows, 1, 256, text.descriptor(work), *table)


def date_part(work: Work, moments: FlatColumn, part: str) -> BufferOffset:
    ticks = (
        1
        if pa.types.is_date32(moments.type)
        else types.DAY // types.nanoseconds_per_unit(moments.type)
    )
    arguments = moments.descriptor(work), ticks, _PARTS.index(part)
    return _run(work, "date_part", moments.rows, 8, 256, *arguments)


def _run(
    work: Work, name: str, rows: int, width: int, tile: int, *arguments: Argument
) -> BufferOffset:
    block = work.allocate(rows * width)
    KERNELS.run(work, name, rows, *arguments, block.address, tile=tile)
    return work.make_spillable(block), 0
