"""Arithmetic, comparison, logic and casts on flat columns and scalars: what `Column` computes.

This file settles the types and the null masks, alike for both devices. A result is null where an
operand is, and shares that operand's mask. The values come from:

- fixed_point.py: integers, decimals and times, by the kernels of kernels.cu and cpu.py.
- cuda.py and host.py: floats, text, logic and dates, on a GPU and on a CPU.

operands.py describes the operands to kernels, and result_types.py has the type rules.
int_float.py builds on this file, to compare integers with floats exactly.
"""

from fractions import Fraction
from types import ModuleType

import numpy as np
import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table import types
from spanmem.table.flat_column import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    BufferOffset,
    FlatColumn,
    width_of,
)
from spanmem.table.kernels.compute import cuda, fixed_point, host
from spanmem.table.kernels.compute.operands import (
    KERNELS,
    TILE,
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    describe,
)
from spanmem.table.kernels.compute.result_types import arithmetic_type, cast_ratio

_ZERO = ScalarOperand(INT64, 0)


def nulls(runtime: Runtime, type: pa.DataType, rows: int) -> FlatColumn:
    """Make a column of nulls, of any flat type but fixed-size binary. Its data is all zeros."""
    nbytes = (rows + 1) * width_of(type)
    buffer = run_operator(runtime, lambda work: work.make_spillable(allocate_filled(work, nbytes)))
    zeros = buffer, 0
    return FlatColumn(type, rows, zeros, mask=zeros, text=zeros if types.is_text(type) else None)


def all_false(runtime: Runtime, rows: int) -> FlatColumn:
    """Make a boolean column that is false in every row."""
    return nulls(runtime, BOOL, rows).with_mask(None)


def sequence(
    runtime: Runtime, rows: int, first: int, step: int, type: pa.DataType = INT32
) -> FlatColumn:
    """Make the integer column ``first + step * row``."""
    unused, start = ScalarOperand(type, 0), ScalarOperand(type, first)
    return choose(runtime, all_false(runtime, rows), unused, start, steps=(0, step))


def arithmetic(runtime: Runtime, op: ScalarOp, a: Operand, b: Operand) -> FlatColumn | None:
    """Add, subtract, multiply or divide. Gives None if the types do not go together.

    A fixed-point result that does not fit its type raises `OverflowError`.
    """
    rows = _rows(a, b)
    if op is ScalarOp.ADD and types.is_date_or_timestamp(b.type):
        a, b = b, a
    # The null type takes the other operand's.
    a_type = b.type if pa.types.is_null(a.type) else a.type
    b_type = a.type if pa.types.is_null(b.type) else b.type
    type = arithmetic_type(op, a_type, b_type)
    if type is None:
        return None
    if _is_all_null(a) or _is_all_null(b):
        return nulls(runtime, type, rows)
    mask = _combined_mask(runtime, a, b)
    if pa.types.is_floating(type):
        return _float_arithmetic(runtime, op, a, b, type).with_mask(mask)

    if pa.types.is_date(a_type) and isinstance(b, ScalarOperand) and pa.types.is_duration(b_type):
        days, rest = divmod(b.raw * types.nanoseconds_per_unit(b_type), types.DAY)
        if not rest:  # A date that moves by whole days stays a date.
            b = ScalarOperand(a_type, days * types.DAY // types.nanoseconds_per_unit(a_type))
            b_type = type = a_type
    if op is ScalarOp.MULTIPLY:
        a_factor = b_factor = 1
    else:
        a_factor, b_factor = types.factor(a_type, type), types.factor(b_type, type)
    return fixed_point.arithmetic(runtime, op, (a, a_factor), (b, b_factor), rows, type, mask)


def square_root(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    """Return the square roots of any numbers, as float64."""
    roots = _float_arithmetic(runtime, ScalarOp.ROOT, values, _ZERO, FLOAT64)
    return roots.with_mask(values.mask)


def compare(runtime: Runtime, true_for: CompareFlags, a: Operand, b: Operand) -> FlatColumn | None:
    """Compare two operands. Gives None if the types do not go together.

    As in IEEE 754, a NaN is unequal to everything.
    """
    rows = _rows(a, b)
    type = types.common(a.type, b.type)
    if type is None or (true_for.needs_order and not types.is_ordered(type)):
        return None
    if _is_all_null(a) or _is_all_null(b):
        return nulls(runtime, BOOL, rows)
    mask = _combined_mask(runtime, a, b)
    if pa.types.is_floating(type):
        a, b = _as_float(runtime, a), _as_float(runtime, b)

    def operation(work: Work) -> FlatColumn:
        if pa.types.is_floating(type):
            data = _device(runtime).compare_floats(work, true_for, a, b, rows)
        elif types.is_text(type):
            data = _device(runtime).compare_text(work, true_for, a, b, rows)
        else:
            scaled_a = a, types.factor(a.type, type)
            scaled_b = b, types.factor(b.type, type)
            data = fixed_point.compare(work, true_for, scaled_a, scaled_b, rows)
        return FlatColumn(BOOL, rows, data, mask)

    return run_operator(runtime, operation)


def logic(runtime: Runtime, op: ScalarOp, a: Operand, b: Operand) -> FlatColumn:
    """Compute AND, OR or NOT of booleans in three-valued logic, where a null is unknown."""
    rows = _rows(a, b)
    nullable = bool(a.mask or b.mask or _is_all_null(a) or _is_all_null(b))
    data = run_operator(
        runtime, lambda work: _device(runtime).logic(work, op, a, b, rows, nullable)
    )
    buffer, _ = data
    return FlatColumn(BOOL, rows, data, (buffer, rows) if nullable else None)


def negation(runtime: Runtime, flags: FlatColumn) -> FlatColumn:
    """Invert a boolean column."""
    unused = ScalarOperand(BOOL, 0)
    return logic(runtime, ScalarOp.NOT, flags.with_mask(None), unused).with_mask(flags.mask)


def is_null(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    """Say of each row whether it is null."""
    valid = values.validity()
    return negation(runtime, valid) if valid else all_false(runtime, values.rows)


def like(runtime: Runtime, text: FlatColumn, pattern: str) -> FlatColumn:
    """Match text against a pattern of SQL's LIKE."""
    data = run_operator(runtime, lambda work: _device(runtime).like(work, text, pattern))
    return FlatColumn(BOOL, text.rows, data, text.mask)


def date_part(runtime: Runtime, times: FlatColumn, part: str) -> FlatColumn:
    """Return the "year", "month" or "day" of dates or timestamps, in UTC."""
    data = run_operator(runtime, lambda work: _device(runtime).date_part(work, times, part))
    return FlatColumn(INT64, times.rows, data, times.mask)


def choose(
    runtime: Runtime,
    condition: FlatColumn,
    yes: Operand,
    no: Operand,
    steps: tuple[int, int] = (0, 0),
) -> FlatColumn:
    """Take ``yes`` where the condition is true, and else ``no``. Both have one fixed-width type.

    A scalar operand grows by its entry in ``steps`` with each row.
    """
    rows, width = condition.rows, width_of(yes.type)
    nullable = any(side.mask or _is_all_null(side) for side in (yes, no))
    yes_step, no_step = steps

    def as_stored(side: Operand) -> Operand:
        """Turn a scalar float into its bits at the result's width, which the kernel copies."""
        if not (isinstance(side, ScalarOperand) and isinstance(side.raw, float)):
            return side
        return ScalarOperand(side.type, int(np.array(side.raw, f"f{width}").view(f"i{width}")))

    def operation(work: Work) -> FlatColumn:
        sides = describe(work, as_stored(yes), yes_step), describe(work, as_stored(no), no_step)
        flags = condition.descriptor(work)
        block = work.allocate(rows * (width + nullable))
        mask = block.address + rows * width if nullable else 0
        KERNELS.run(work, "choose", rows, flags, *sides, block.address, width, mask, tile=TILE)
        buffer = work.make_spillable(block)
        return FlatColumn(yes.type, rows, (buffer, 0), (buffer, rows * width) if nullable else None)

    return run_operator(runtime, operation)


def cast(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn | None:
    """Cast to a plain type, or give None where there is no kernel for that.

    What does not fit is an error. Digits are cut off toward zero, and times are rounded down.
    """
    old = values.type
    if old == type:
        return values
    if pa.types.is_fixed_size_binary(type) or not types.is_ordered(type):
        return None
    if pa.types.is_null(old):
        return nulls(runtime, type, values.rows)
    if types.is_text(old) and types.is_text(type):
        needs_validation = types.is_string(type) and not types.is_string(old)
        return None if needs_validation else values.with_type(type)
    if types.is_number(old) and type == BOOL:
        return compare(runtime, ~CompareFlags.EQUAL, values, _ZERO)
    if (types.is_number(old) or old == BOOL) and pa.types.is_floating(type) and type.bit_width > 16:
        floats = _as_float(runtime, values)
        if isinstance(floats, FlatColumn) and floats.type == type:
            return floats
        return _float_arithmetic(runtime, ScalarOp.COPY, floats, _ZERO, type).with_mask(values.mask)
    if pa.types.is_floating(old) and pa.types.is_integer(type):
        return fixed_point.from_float(runtime, values, type)

    ratio = cast_ratio(old, type)
    if ratio is None or max(ratio.as_integer_ratio()) > 10**types.MAX_DIGITS:
        return None
    op = ScalarOp.COPY if ratio.denominator == 1 else ScalarOp.DIVIDE
    scaled = values, ratio.numerator
    divisor = ScalarOperand(INT64, ratio.denominator), 1
    return fixed_point.arithmetic(runtime, op, scaled, divisor, values.rows, type, values.mask)


def null_beyond(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn:
    """Make nulls of the integers, decimals or times that a finer type cannot hold."""
    factor = types.factor(values.type, type)
    least, greatest = types.range_of(type)

    def test(true_for: CompareFlags, bound: int) -> FlatColumn:
        sides = (values, 1), (ScalarOperand(values.type, bound), 1)
        data = run_operator(
            runtime, lambda work: fixed_point.compare(work, true_for, *sides, values.rows)
        )
        return FlatColumn(BOOL, values.rows, data)

    not_too_small = test(~CompareFlags.LESS, -(-least // factor))
    not_too_large = test(~CompareFlags.GREATER, greatest // factor)
    fits = logic(runtime, ScalarOp.AND, not_too_small, not_too_large)
    return values.with_mask(_combined_mask(runtime, values, fits.with_mask(fits.data)))


def _device(runtime: Runtime) -> ModuleType:
    """Return the module that computes floats, text, logic and dates on the rank's device."""
    return cuda if runtime.gpu else host


def _rows(a: Operand, b: Operand) -> int:
    column = a if isinstance(a, FlatColumn) else b
    assert isinstance(column, FlatColumn)
    return column.rows


def _is_all_null(operand: Operand) -> bool:
    """Say whether an operand is a null scalar or has the null type."""
    is_null_scalar = isinstance(operand, ScalarOperand) and operand.raw is None
    return is_null_scalar or pa.types.is_null(operand.type)


def _combined_mask(runtime: Runtime, a: Operand, b: Operand) -> BufferOffset | None:
    """Return the mask of the rows where neither operand is null, without a copy if possible."""
    if not (a.mask and b.mask) or a.mask == b.mask:
        return a.mask or b.mask
    rows = _rows(a, b)
    a_valid, b_valid = FlatColumn(BOOL, rows, a.mask), FlatColumn(BOOL, rows, b.mask)
    return logic(runtime, ScalarOp.AND, a_valid, b_valid).data


def _float_arithmetic(
    runtime: Runtime, op: ScalarOp, a: Operand, b: Operand, type: pa.DataType
) -> FlatColumn:
    """Compute in floating point. The result has no mask."""
    rows = _rows(a, b)
    arguments = op, _as_float(runtime, a), _as_float(runtime, b), rows, type.byte_width
    data = run_operator(runtime, lambda work: _device(runtime).float_arithmetic(work, *arguments))
    return FlatColumn(type, rows, data)


def _as_float(runtime: Runtime, operand: Operand) -> Operand:
    if pa.types.is_floating(operand.type):
        return operand
    if isinstance(operand, FlatColumn):
        return fixed_point.to_float(runtime, operand)
    return ScalarOperand(FLOAT64, float(operand.raw / Fraction(10) ** types.scale_of(operand.type)))
