"""Computes floats, text, logic and dates on a CPU, with NumPy and Arrow. It mirrors cuda.py.

Each function returns the result's data, to which the caller adds the mask.
"""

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

_ARITHMETIC = {
    ScalarOp.ADD: np.add,
    ScalarOp.SUBTRACT: np.subtract,
    ScalarOp.MULTIPLY: np.multiply,
    ScalarOp.DIVIDE: np.divide,
}
# NumPy and Arrow have the same names for these. Any other comparison is "not_equal".
_COMPARISONS = {
    CompareFlags.LESS: "less",
    CompareFlags.EQUAL: "equal",
    CompareFlags.GREATER: "greater",
    CompareFlags.LESS | CompareFlags.EQUAL: "less_equal",
    CompareFlags.GREATER | CompareFlags.EQUAL: "greater_equal",
}
_WILDCARDS = {"%": ".*", "_": "."}


def _floats(work: Work, operand: Operand) -> Any:
    if isinstance(operand, ScalarOperand):
        return np.float64(operand.raw)
    return operand.on_host(work, np.dtype(f"f{operand.type.byte_width}").type)


def float_arithmetic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, width: int
) -> BufferOffset:
    x, y = _floats(work, a), _floats(work, b)
    block = work.allocate(rows * width)
    result = arrays.view(block.address, block.nbytes).view(f"f{width}")
    with np.errstate(all="ignore"):
        if op is ScalarOp.COPY:
            result[:] = x
        elif op is ScalarOp.ROOT:
            np.sqrt(x, out=result)
        else:
            _ARITHMETIC[op](x, y, out=result, dtype=result.dtype)
    return work.make_spillable(block), 0


def compare_floats(
    work: Work, true_for: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    x, y = _floats(work, a), _floats(work, b)
    block = work.allocate(rows)
    function = getattr(np, _COMPARISONS.get(true_for, "not_equal"))
    function(x, y, out=arrays.view(block.address, rows).view(bool))
    return work.make_spillable(block), 0


def compare_text(
    work: Work, true_for: CompareFlags, a: Operand, b: Operand, rows: int
) -> BufferOffset:
    def as_arrow(operand: Operand) -> pa.Scalar | pa.Array:
        if isinstance(operand, ScalarOperand):
            return pa.scalar(operand.raw, pa.binary())
        return to_arrow(work, operand.with_mask(None))

    function = _COMPARISONS.get(true_for, "not_equal")
    return data_of(work, pc.call_function(function, [as_arrow(a), as_arrow(b)]))


def logic(
    work: Work, op: ScalarOp, a: Operand, b: Operand, rows: int, nullable: bool
) -> BufferOffset:
    """Compute three-valued logic. If ``nullable``, the result's mask follows its data."""

    def values_and_validity(operand: Operand) -> tuple[Any, Any]:
        if isinstance(operand, ScalarOperand):
            return np.bool_(operand.raw), np.bool_(operand.raw is not None)
        valid = operand.validity()
        return operand.on_host(work, np.bool_), valid.on_host(work, np.bool_) if valid else np.True_

    x, x_known = values_and_validity(a)
    y, y_known = values_and_validity(b)
    block = work.allocate(rows * (1 + nullable))
    result = arrays.view(block.address, block.nbytes).view(bool)
    if op is ScalarOp.NOT:
        np.logical_not(x, out=result)
    elif not nullable:
        function = np.logical_or if op is ScalarOp.OR else np.logical_and
        function(x, y, out=result)
    else:
        # One true operand decides an OR, and one false operand an AND, whatever the other is.
        decisive = op is ScalarOp.OR
        decided = (x_known & (x == decisive)) | (y_known & (y == decisive))
        result[:rows] = decided == decisive
        result[rows:] = decided | (x_known & y_known)
    return work.make_spillable(block), 0


def like(work: Work, text: FlatColumn, pattern: str) -> BufferOffset:
    values = to_arrow(work, text.with_mask(None))
    if types.is_string(text.type):
        values = values.view(pa.string() if text.offset_width == 4 else pa.large_string())
    else:
        pattern = pattern.encode().decode("latin-1")  # a character for each byte
    return data_of(work, pc.match_substring_regex(values, _as_regex(pattern)))


def _as_regex(pattern: str) -> str:
    """Translate a pattern of LIKE, since Arrow's own translation misreads some escapes."""
    steps = []
    letters = iter(pattern)
    for letter in letters:
        if letter in _WILDCARDS:
            steps.append(_WILDCARDS[letter])
        else:
            literal = next(letters) if letter == "\\" else letter
            steps.append(f"\\x{{{ord(literal):x}}}")
    return f"(?s)^{''.join(steps)}$"


def date_part(work: Work, times: FlatColumn, part: str) -> BufferOffset:
    return data_of(work, pc.call_function(part, [to_arrow(work, times.with_mask(None))]))
