"""The twins of cuda.py: Arrow's functions, and NumPy's where bytes or floats need no more."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device import arrays
from spanmem.runtime.work import Work
from spanmem.table import types
from spanmem.table.flat_column import BufferOffset, FlatColumn
from spanmem.table.kernels.arrow_views import data_of, to_arrow
from spanmem.table.kernels.compute.operands import CompareFlags, Operand, ScalarOp, ScalarOperand

_ARITHMETIC = {ScalarOp.ADD: np.add, ScalarOp.SUBTRACT: np.subtract, ScalarOp.MULTIPLY: np.multiply}
_ARITHMETIC[ScalarOp.DIVIDE] = np.divide
_COMPARISONS = {1: "less", 2: "equal", 3: "less_equal", 4: "greater", 6: "greater_equal"}


def _reals(work: Work, operand: Operand) -> Any:
    if isinstance(operand, ScalarOperand):
        return np.float64(operand.raw)
    return operand.on_host(work, np.dtype(f"f{operand.type.byte_width}").type)


def real_arithmetic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, width: int
) -> BufferOffset:
    x, y, block = _reals(work, a), _reals(work, b), work.allocate(rows * width)
    target = arrays.view(block.address, block.nbytes).view(f"f{width}")
    with np.errstate(all="ignore"):
        if op is ScalarOp.COPY:
            target[:] = x
        elif op is ScalarOp.ROOT:
            np.sqrt(x, out=target)
        else:
            _ARITHMETIC[op](x, y, out=target, dtype=target.dtype)
    return work.make_spillable(block), 0


def compare_real(
    work: Work, outcomes: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    x, y, block = _reals(work, a), _reals(work, b), work.allocate(rows)
    function = getattr(np, _COMPARISONS.get(outcomes, "not_equal"))
    function(x, y, out=arrays.view(block.address, rows).view(bool))
    return work.make_spillable(block), 0


def compare_text(
    work: Work, outcomes: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    sides = [
        pa.scalar(side.raw, pa.large_binary())
        if isinstance(side, ScalarOperand)
        else to_arrow(work, side.with_mask(None))
        for side in (a, b)
    ]
    return data_of(work, pc.call_function(_COMPARISONS.get(outcomes, "not_equal"), sides))


def logic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, nullable: bool
) -> BufferOffset:
    def parts(side: Operand) -> tuple[Any, Any]:
        if isinstance(side, ScalarOperand):
            return np.bool_(side.raw), np.bool_(side.raw is not None)
        valid = side.validity()
        return side.on_host(work, np.bool_), valid.on_host(work, np.bool_) if valid else np.True_

    (x, x_known), (y, y_known) = parts(a), parts(b)
    block = work.allocate(rows * (1 + nullable))
    target = arrays.view(block.address, block.nbytes).view(bool)
    if op is ScalarOp.NOT:
        np.logical_not(x, out=target)
    elif not nullable:
        (np.logical_or if op is ScalarOp.OR else np.logical_and)(x, y, out=target)
    else:
        decisive = op is ScalarOp.OR
        decided = (x_known & (x == decisive)) | (y_known & (y == decisive))
        target[:rows], target[rows:] = decided == decisive, decided | (x_known & y_known)
    return work.make_spillable(block), 0


def like(work: Work, text: FlatColumn, pattern: str) -> BufferOffset:
    values = to_arrow(work, text.with_mask(None))
    values = values.view(pa.large_string()) if types.is_string(text.type) else values
    # As a regular expression, since Arrow's own translation misreads some escapes.
    steps, letters = [], iter(pattern if values.type == pa.large_string() else _bytewise(pattern))
    for letter in letters:
        wild = {"%": ".*", "_": "."}.get(letter)
        steps.append(wild or f"\\x{{{ord(next(letters) if letter == chr(92) else letter):x}}}")
    return data_of(work, pc.match_substring_regex(values, f"(?s)^{''.join(steps)}$"))


def _bytewise(pattern: str) -> str:
    return pattern.encode().decode("latin-1")


def date_part(work: Work, moments: FlatColumn, part: str) -> BufferOffset:
    return data_of(work, pc.call_function(part, [to_arrow(work, moments.with_mask(None))]))
