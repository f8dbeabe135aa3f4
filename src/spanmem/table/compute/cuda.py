"""Floats, text, logic and dates on a GPU. Each gives data, to which the caller adds the mask."""

import pyarrow as pa

from spanmem.memory.work import Work
from spanmem.table import types
from spanmem.table.compute.operands import TILE, TWINS, Op, Operand, Outcome, describe
from spanmem.table.twins import Argument, upload
from spanmem.table.vector import Span, Vector

_PARTS = ("year", "month", "day")
_RUN, _ONE = -1, -2


def real_arithmetic(work: Work, op: Op, a: Operand, b: Operand, rows: int, width: int) -> Span:
    operands, block = (describe(work, a), describe(work, b)), work.allocate(rows * width)
    TWINS.run(work, "real_arithmetic", rows, op, *operands, block.address, width, tile=TILE)
    return work.publish(block), 0


def compare_real(work: Work, outcomes: Outcome, a: Operand, b: Operand, rows: int) -> Span:
    return _run(work, "compare_real", rows, 1, TILE, outcomes, describe(work, a), describe(work, b))


def compare_text(work: Work, outcomes: Outcome, a: Operand, b: Operand, rows: int) -> Span:
    return _run(work, "compare_text", rows, 1, 256, outcomes, describe(work, a), describe(work, b))


def logic(work: Work, op: Op, a: Operand, b: Operand, rows: int, nullable: bool) -> Span:
    """If ``nullable``, the mask follows the data."""
    operands, block = (describe(work, a), describe(work, b)), work.allocate(rows * (1 + nullable))
    valid = (block.address + rows) * nullable
    TWINS.run(work, "logic", rows, op, *operands, block.address, valid, tile=TILE)
    return work.publish(block), 0


def like(work: Work, text: Vector, pattern: str) -> Span:
    steps, letters = list[int](), iter(pattern.encode())
    for letter in letters:
        wild = {ord("%"): _RUN, ord("_"): _ONE}.get(letter, letter)
        steps.append(next(letters) if letter == ord("\\") else wild)
    table = upload(work, [steps]), len(steps), types.is_string(text.type)
    return _run(work, "like", text.rows, 1, 256, text.key(work), *table)


def date_part(work: Work, moments: Vector, part: str) -> Span:
    ticks = 1 if pa.types.is_date32(moments.type) else types.DAY // types.tick(moments.type)
    arguments = moments.key(work), ticks, _PARTS.index(part)
    return _run(work, "date_part", moments.rows, 8, 256, *arguments)


def _run(work: Work, name: str, rows: int, width: int, tile: int, *arguments: Argument) -> Span:
    block = work.allocate(rows * width)
    TWINS.run(work, name, rows, *arguments, block.address, tile=tile)
    return work.publish(block), 0
