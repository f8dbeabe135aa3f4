"""Computes floats, text, logic and dates on a GPU. host.py has the same functions for a CPU.

Each function returns the result's data, to which the caller adds the mask.
"""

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

# As in kernels.cu.
_THREADS = 256
_DATE_PARTS = ("year", "month", "day")
_WILDCARDS = {ord("%"): -1, ord("_"): -2}


def float_arithmetic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, width: int
) -> BufferOffset:
    operands = describe(work, a), describe(work, b)
    block = work.allocate(rows * width)
    KERNELS.run(work, "float_arithmetic", rows, op, *operands, block.address, width, tile=TILE)
    return work.make_spillable(block), 0


def compare_floats(
    work: Work, true_for: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    operands = describe(work, a), describe(work, b)
    return _run(work, "compare_floats", rows, true_for, *operands, tile=TILE)


def compare_text(
    work: Work, true_for: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    return _run(work, "compare_text", rows, true_for, describe(work, a), describe(work, b))


def logic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, nullable: bool
) -> BufferOffset:
    """Compute three-valued logic. If ``nullable``, the result's mask follows its data."""
    operands = describe(work, a), describe(work, b)
    block = work.allocate(rows * (1 + nullable))
    mask = block.address + rows if nullable else 0
    KERNELS.run(work, "logic", rows, op, *operands, block.address, mask, tile=TILE)
    return work.make_spillable(block), 0


def like(work: Work, text: FlatColumn, pattern: str) -> BufferOffset:
    steps = []
    letters = iter(pattern.encode())
    for letter in letters:
        if letter == ord("\\"):
            steps.append(next(letters))
        else:
            steps.append(_WILDCARDS.get(letter, letter))
    uploaded = upload_words(work, [steps])
    is_utf8 = types.is_string(text.type)
    return _run(work, "like", text.rows, text.descriptor(work), uploaded, len(steps), is_utf8)


def date_part(work: Work, times: FlatColumn, part: str) -> BufferOffset:
    if pa.types.is_date32(times.type):
        units_per_day = 1
    else:
        units_per_day = types.DAY // types.nanoseconds_per_unit(times.type)
    arguments = times.descriptor(work), units_per_day, _DATE_PARTS.index(part)
    return _run(work, "date_part", times.rows, *arguments, width=8)


def _run(
    work: Work, name: str, rows: int, *arguments: Argument, width: int = 1, tile: int = _THREADS
) -> BufferOffset:
    """Run a kernel whose last argument is its result, of ``width`` bytes a row."""
    block = work.allocate(rows * width)
    KERNELS.run(work, name, rows, *arguments, block.address, tile=tile)
    return work.make_spillable(block), 0
