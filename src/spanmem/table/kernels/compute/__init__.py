"""Column's operations on one batch. The types are settled here, alike for both devices.

A result is null where an operand is, and shares that operand's mask.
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
    kind_and_width,
)
from spanmem.table.kernels.compute import fixed_point
from spanmem.table.kernels.compute.operands import (
    KERNELS,
    TILE,
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    describe,
)

_is = pa.types
_ZERO = ScalarOperand(INT64, 0)


def _twin(runtime: Runtime) -> ModuleType:
    from spanmem.table.kernels.compute import cuda, host

    return cuda if runtime.gpu else host


def _rows(a: Operand, b: Operand) -> int:
    return next(side.rows for side in (a, b) if isinstance(side, FlatColumn))


def _is_null(operand: Operand) -> bool:
    return _is.is_null(operand.type) or (isinstance(operand, ScalarOperand) and operand.raw is None)


def _mask(runtime: Runtime, a: Operand, b: Operand) -> BufferOffset | None:
    if not (a.mask and b.mask) or a.mask == b.mask:
        return a.mask or b.mask
    rows = _rows(a, b)
    return logic(
        runtime, ScalarOp.AND, FlatColumn(BOOL, rows, a.mask), FlatColumn(BOOL, rows, b.mask)
    ).data


def nulls(runtime: Runtime, type: pa.DataType, rows: int) -> FlatColumn:
    """Of any flat type but binary of a fixed size."""
    nbytes = (rows + 1) * kind_and_width(type)[1]
    zeros = (
        run_operator(runtime, lambda work: work.make_spillable(allocate_filled(work, nbytes))),
        0,
    )
    return FlatColumn(type, rows, zeros, zeros, zeros if types.is_text(type) else None)


def arithmetic(runtime: Runtime, op: ScalarOp, a: Operand, b: Operand) -> FlatColumn | None:
    """None if the types do not go together."""
    rows = _rows(a, b)
    if op is ScalarOp.ADD and types.is_date_or_timestamp(b.type):
        a, b = b, a
    x, y = (b.type if _is.is_null(a.type) else a.type), (a.type if _is.is_null(b.type) else b.type)
    if not (type := _result_type(op, x, y)):
        return None
    if _is_null(a) or _is_null(b):
        return nulls(runtime, type, rows)
    mask = _mask(runtime, a, b)
    if _is.is_floating(type):
        return _of_reals(runtime, op, a, b, type).with_mask(mask)
    if _is.is_date(x) and isinstance(b, ScalarOperand) and _is.is_duration(y):
        days, rest = divmod(b.raw * types.nanoseconds_per_unit(y), types.DAY)
        if not rest:
            b, y, type = ScalarOperand(x, days * types.DAY // types.nanoseconds_per_unit(x)), x, x
    factors = (1, 1) if op is ScalarOp.MULTIPLY else (types.factor(x, type), types.factor(y, type))
    return fixed_point.arithmetic(runtime, op, (a, factors[0]), (b, factors[1]), rows, type, mask)


def _result_type(op: ScalarOp, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if types.is_number(a) and types.is_number(b):
        if (
            op is ScalarOp.MULTIPLY
            and all(map(types.is_fixed_point, (a, b)))
            and any(map(_is.is_decimal, (a, b)))
        ):
            digits = types.digits_of(a) + types.digits_of(b)
            return types.decimal(digits, types.scale_of(a) + types.scale_of(b))
        if op is ScalarOp.DIVIDE and not (_is.is_floating(a) and _is.is_floating(b)):
            return FLOAT64
        both = types.common(a, b)
        assert both is not None
        if _is.is_floating(both):
            return pa.float32() if both.bit_width < 64 else both
        if _is.is_decimal(both):
            digits = types.MAX_DIGITS if op is ScalarOp.MULTIPLY else both.precision + 1
            return types.decimal(digits, both.scale)
        return both
    if op is ScalarOp.MULTIPLY and {True} == {
        _is.is_duration(x) or _is.is_integer(x) for x in (a, b)
    }:
        return None if _is.is_duration(a) == _is.is_duration(b) else a if _is.is_duration(a) else b
    if op not in (ScalarOp.ADD, ScalarOp.SUBTRACT):
        return None
    if not all(types.is_date_or_timestamp(x) or _is.is_duration(x) for x in (a, b)):
        return None
    unit = min(types.nanoseconds_per_unit(a), types.nanoseconds_per_unit(b), 10**9)
    name = {10**9: "s", 10**6: "ms", 10**3: "us", 1: "ns"}[unit]
    if types.is_date_or_timestamp(a) and _is.is_duration(b):
        return pa.timestamp(name, types.zone_of(a))
    return (
        pa.duration(name)
        if types.common(a, b) and (op is ScalarOp.SUBTRACT or _is.is_duration(a))
        else None
    )


def square_root(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    return _of_reals(runtime, ScalarOp.ROOT, values, _ZERO, FLOAT64).with_mask(values.mask)


def _of_reals(
    runtime: Runtime, op: ScalarOp, a: Operand, b: Operand, type: pa.DataType
) -> FlatColumn:
    rows = _rows(a, b)
    operands = op, _real(runtime, a), _real(runtime, b), rows, type.byte_width
    return FlatColumn(
        type, rows, run_operator(runtime, lambda w: _twin(runtime).real_arithmetic(w, *operands))
    )


def _real(runtime: Runtime, operand: Operand) -> Operand:
    if _is.is_floating(operand.type):
        return operand
    if isinstance(operand, FlatColumn):
        return fixed_point.to_real(runtime, operand)
    return ScalarOperand(FLOAT64, float(operand.raw / Fraction(10) ** types.scale_of(operand.type)))


def compare(runtime: Runtime, outcomes: CompareFlags, a: Operand, b: Operand) -> FlatColumn | None:
    """None if the types do not go together. As in IEEE 754, a NaN is unequal to everything."""
    rows, type = _rows(a, b), types.common(a.type, b.type)
    in_order = bool(outcomes & CompareFlags.LESS) != bool(outcomes & CompareFlags.GREATER)
    if type is None or (in_order and not types.is_ordered(type)):
        return None
    if _is_null(a) or _is_null(b):
        return nulls(runtime, BOOL, rows)
    mask, twin = _mask(runtime, a, b), _twin(runtime)
    if _is.is_floating(type):
        a, b = _real(runtime, a), _real(runtime, b)

    def operation(work: Work) -> FlatColumn:
        if _is.is_floating(type) or types.is_text(type):
            function = twin.compare_text if types.is_text(type) else twin.compare_real
            return FlatColumn(BOOL, rows, function(work, outcomes, a, b, rows), mask)
        sides = (a, types.factor(a.type, type)), (b, types.factor(b.type, type))
        return fixed_point.compare(work, outcomes, *sides, rows).with_mask(mask)

    return run_operator(runtime, operation)


def logic(runtime: Runtime, op: ScalarOp, a: Operand, b: Operand) -> FlatColumn:
    """Of booleans, where a null is unknown."""
    rows, nullable = _rows(a, b), bool(a.mask or b.mask or _is_null(a) or _is_null(b))
    data = run_operator(runtime, lambda work: _twin(runtime).logic(work, op, a, b, rows, nullable))
    return FlatColumn(BOOL, rows, data, (data[0], rows) if nullable else None)


def negation(runtime: Runtime, flags: FlatColumn) -> FlatColumn:
    return logic(runtime, ScalarOp.NOT, flags.with_mask(None), ScalarOperand(BOOL, 0)).with_mask(
        flags.mask
    )


def is_null(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    valid = values.validity()
    return negation(runtime, valid) if valid else nulls(runtime, BOOL, values.rows).with_mask(None)


def like(runtime: Runtime, text: FlatColumn, pattern: str) -> FlatColumn:
    data = run_operator(runtime, lambda work: _twin(runtime).like(work, text, pattern))
    return FlatColumn(BOOL, text.rows, data, text.mask)


def date_part(runtime: Runtime, moments: FlatColumn, part: str) -> FlatColumn:
    """In UTC."""
    data = run_operator(runtime, lambda work: _twin(runtime).date_part(work, moments, part))
    return FlatColumn(INT64, moments.rows, data, moments.mask)


def choose(
    runtime: Runtime,
    condition: FlatColumn,
    yes: Operand,
    no: Operand,
    steps: tuple[int, int] = (0, 0),
) -> FlatColumn:
    """Both have one type, of one width. A constant grows by its step with each row."""
    rows, width = condition.rows, kind_and_width(yes.type)[1]
    nullable = any(side.mask or _is_null(side) for side in (yes, no))

    def stored(side: Operand) -> Operand:
        if not (isinstance(side, ScalarOperand) and isinstance(side.raw, float)):
            return side
        return ScalarOperand(side.type, int(np.array(side.raw, f"f{width}").view(f"i{width}")))

    def operation(work: Work) -> FlatColumn:
        sides = describe(work, stored(yes), steps[0]), describe(work, stored(no), steps[1])
        key, block = condition.descriptor(work), work.allocate(rows * (width + nullable))
        valid = (block.address + rows * width) * nullable
        KERNELS.run(work, "choose", rows, key, *sides, block.address, width, valid, tile=TILE)
        buffer = work.make_spillable(block)
        return FlatColumn(yes.type, rows, (buffer, 0), (buffer, rows * width) if nullable else None)

    return run_operator(runtime, operation)


def sequence(
    runtime: Runtime, rows: int, first: int, step: int, type: pa.DataType = INT32
) -> FlatColumn:
    """``first + step * row``, as integers."""
    never = nulls(runtime, BOOL, rows).with_mask(None)
    return choose(runtime, never, ScalarOperand(type, 0), ScalarOperand(type, first), (0, step))


def cast(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn | None:
    """To a plain type; None where there is no kernel for that. What does not fit is an error.

    Digits are cut off toward zero, and times are rounded down.
    """
    old, rows = values.type, values.rows
    if old == type:
        return values
    if _is.is_fixed_size_binary(type) or not types.is_ordered(type):
        return None
    if _is.is_null(old):
        return nulls(runtime, type, rows)
    if types.is_text(old) and types.is_text(type):
        return values.with_type(type) if types.is_string(old) or not types.is_string(type) else None
    if types.is_number(old) and type == BOOL:
        return compare(runtime, ~CompareFlags.EQUAL, values, _ZERO)
    if (types.is_number(old) or old == BOOL) and _is.is_floating(type) and type.bit_width > 16:
        real = _real(runtime, values)
        if isinstance(real, FlatColumn) and real.type == type:
            return real
        return _of_reals(runtime, ScalarOp.COPY, real, _ZERO, type).with_mask(values.mask)
    if _is.is_floating(old) and _is.is_integer(type):
        return fixed_point.from_real(runtime, values, type)
    if not (ratio := _ratio(old, type)) or max(ratio.as_integer_ratio()) > 10**types.MAX_DIGITS:
        return None
    op = ScalarOp.COPY if ratio.denominator == 1 else ScalarOp.DIVIDE
    sides = (values, ratio.numerator), (ScalarOperand(INT64, ratio.denominator), 1)
    return fixed_point.arithmetic(runtime, op, *sides, rows, type, values.mask)


def null_beyond(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn:
    """With nulls for the integers, decimals or times that a finer type cannot hold."""
    factor, (least, greatest) = types.factor(values.type, type), types.range_of(type)

    def test(outcomes: CompareFlags, bound: int) -> FlatColumn:
        sides = (values, 1), (ScalarOperand(values.type, bound), 1)
        return run_operator(
            runtime, lambda work: fixed_point.compare(work, outcomes, *sides, values.rows)
        )

    above, below = (
        test(~CompareFlags.LESS, -(-least // factor)),
        test(~CompareFlags.GREATER, greatest // factor),
    )
    fits = logic(runtime, ScalarOp.AND, above, below)
    return values.with_mask(_mask(runtime, values, fits.with_mask(fits.data)))


def _ratio(old: pa.DataType, new: pa.DataType) -> Fraction | None:
    """What stored integers are multiplied by, if a cast does no more than that."""
    if (types.is_fixed_point(old) or old == BOOL) and types.is_fixed_point(new):
        return Fraction(10) ** (types.scale_of(new) - types.scale_of(old))
    if not all(_is.is_temporal(type) and types.is_ordered(type) for type in (old, new)):
        return None
    if _is.is_timestamp(old) and _is.is_date(new) and (old.tz or _is.is_date64(new)):
        return None
    stamps = _is.is_timestamp(old) and _is.is_timestamp(new)
    return (
        Fraction(types.nanoseconds_per_unit(old), types.nanoseconds_per_unit(new))
        if stamps or types.common(old, new)
        else None
    )


def all_false(runtime: Runtime, rows: int) -> FlatColumn:
    return nulls(runtime, BOOL, rows).with_mask(None)
