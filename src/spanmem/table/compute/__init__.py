"""Column's operations on one batch. The types are settled here, alike for both devices.

A result is null where an operand is, and shares that operand's mask.
"""

from fractions import Fraction
from types import ModuleType

import numpy as np
import pyarrow as pa

from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table import types
from spanmem.table.compute import exact
from spanmem.table.compute.operands import TILE, TWINS, Constant, Op, Operand, Outcome, describe
from spanmem.table.twins import filled
from spanmem.table.vector import BOOL, FLOAT64, INT32, INT64, Span, Vector, shape_of

_is = pa.types
_ZERO = Constant(INT64, 0)


def _twin(memory: Manager) -> ModuleType:
    from spanmem.table.compute import cuda, host

    return cuda if memory.gpu else host


def _rows(a: Operand, b: Operand) -> int:
    return next(side.rows for side in (a, b) if isinstance(side, Vector))


def _is_null(operand: Operand) -> bool:
    return _is.is_null(operand.type) or (isinstance(operand, Constant) and operand.raw is None)


def _mask(memory: Manager, a: Operand, b: Operand) -> Span | None:
    if not (a.mask and b.mask) or a.mask == b.mask:
        return a.mask or b.mask
    rows = _rows(a, b)
    return logic(memory, Op.AND, Vector(BOOL, rows, a.mask), Vector(BOOL, rows, b.mask)).data


def nulls(memory: Manager, type: pa.DataType, rows: int) -> Vector:
    """Of any flat type but binary of a fixed size."""
    nbytes = (rows + 1) * shape_of(type)[1]
    zeros = perform(memory, lambda work: work.publish(filled(work, nbytes))), 0
    return Vector(type, rows, zeros, zeros, zeros if types.is_text(type) else None)


def arithmetic(memory: Manager, op: Op, a: Operand, b: Operand) -> Vector | None:
    """None if the types do not go together."""
    rows = _rows(a, b)
    if op is Op.ADD and types.is_moment(b.type):
        a, b = b, a
    x, y = (b.type if _is.is_null(a.type) else a.type), (a.type if _is.is_null(b.type) else b.type)
    if not (type := _result_type(op, x, y)):
        return None
    if _is_null(a) or _is_null(b):
        return nulls(memory, type, rows)
    mask = _mask(memory, a, b)
    if _is.is_floating(type):
        return _of_reals(memory, op, a, b, type).masked(mask)
    if _is.is_date(x) and isinstance(b, Constant) and _is.is_duration(y):
        days, rest = divmod(b.raw * types.tick(y), types.DAY)
        if not rest:
            b, y, type = Constant(x, days * types.DAY // types.tick(x)), x, x
    factors = (1, 1) if op is Op.MULTIPLY else (types.factor(x, type), types.factor(y, type))
    return exact.arithmetic(memory, op, (a, factors[0]), (b, factors[1]), rows, type, mask)


def _result_type(op: Op, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if types.is_number(a) and types.is_number(b):
        if (
            op is Op.MULTIPLY
            and all(map(types.is_exact, (a, b)))
            and any(map(_is.is_decimal, (a, b)))
        ):
            digits = types.digits_of(a) + types.digits_of(b)
            return types.decimal(digits, types.scale_of(a) + types.scale_of(b))
        if op is Op.DIVIDE and not (_is.is_floating(a) and _is.is_floating(b)):
            return FLOAT64
        both = types.common(a, b)
        assert both is not None
        if _is.is_floating(both):
            return pa.float32() if both.bit_width < 64 else both
        if _is.is_decimal(both):
            digits = types.MOST_DIGITS if op is Op.MULTIPLY else both.precision + 1
            return types.decimal(digits, both.scale)
        return both
    if op is Op.MULTIPLY and {True} == {_is.is_duration(x) or _is.is_integer(x) for x in (a, b)}:
        return None if _is.is_duration(a) == _is.is_duration(b) else a if _is.is_duration(a) else b
    if op not in (Op.ADD, Op.SUBTRACT):
        return None
    if not all(types.is_moment(x) or _is.is_duration(x) for x in (a, b)):
        return None
    unit = min(types.tick(a), types.tick(b), 10**9)
    name = {10**9: "s", 10**6: "ms", 10**3: "us", 1: "ns"}[unit]
    if types.is_moment(a) and _is.is_duration(b):
        return pa.timestamp(name, types.zone_of(a))
    return (
        pa.duration(name)
        if types.common(a, b) and (op is Op.SUBTRACT or _is.is_duration(a))
        else None
    )


def root(memory: Manager, values: Vector) -> Vector:
    return _of_reals(memory, Op.ROOT, values, _ZERO, FLOAT64).masked(values.mask)


def _of_reals(memory: Manager, op: Op, a: Operand, b: Operand, type: pa.DataType) -> Vector:
    rows = _rows(a, b)
    operands = op, _real(memory, a), _real(memory, b), rows, type.byte_width
    return Vector(
        type, rows, perform(memory, lambda w: _twin(memory).real_arithmetic(w, *operands))
    )


def _real(memory: Manager, operand: Operand) -> Operand:
    if _is.is_floating(operand.type):
        return operand
    if isinstance(operand, Vector):
        return exact.to_real(memory, operand)
    return Constant(FLOAT64, float(operand.raw / Fraction(10) ** types.scale_of(operand.type)))


def compare(memory: Manager, outcomes: Outcome, a: Operand, b: Operand) -> Vector | None:
    """None if the types do not go together. As in IEEE 754, a NaN is unequal to everything."""
    rows, type = _rows(a, b), types.common(a.type, b.type)
    in_order = bool(outcomes & Outcome.LESS) != bool(outcomes & Outcome.GREATER)
    if type is None or (in_order and not types.is_ordered(type)):
        return None
    if _is_null(a) or _is_null(b):
        return nulls(memory, BOOL, rows)
    mask, twin = _mask(memory, a, b), _twin(memory)
    if _is.is_floating(type):
        a, b = _real(memory, a), _real(memory, b)

    def operation(work: Work) -> Vector:
        if _is.is_floating(type) or types.is_text(type):
            function = twin.compare_text if types.is_text(type) else twin.compare_real
            return Vector(BOOL, rows, function(work, outcomes, a, b, rows), mask)
        sides = (a, types.factor(a.type, type)), (b, types.factor(b.type, type))
        return exact.compare(work, outcomes, *sides, rows).masked(mask)

    return perform(memory, operation)


def logic(memory: Manager, op: Op, a: Operand, b: Operand) -> Vector:
    """Of booleans, where a null is unknown."""
    rows, nullable = _rows(a, b), bool(a.mask or b.mask or _is_null(a) or _is_null(b))
    data = perform(memory, lambda work: _twin(memory).logic(work, op, a, b, rows, nullable))
    return Vector(BOOL, rows, data, (data[0], rows) if nullable else None)


def negation(memory: Manager, flags: Vector) -> Vector:
    return logic(memory, Op.NOT, flags.masked(None), Constant(BOOL, 0)).masked(flags.mask)


def is_null(memory: Manager, values: Vector) -> Vector:
    valid = values.validity()
    return negation(memory, valid) if valid else nulls(memory, BOOL, values.rows).masked(None)


def like(memory: Manager, text: Vector, pattern: str) -> Vector:
    data = perform(memory, lambda work: _twin(memory).like(work, text, pattern))
    return Vector(BOOL, text.rows, data, text.mask)


def date_part(memory: Manager, moments: Vector, part: str) -> Vector:
    """In UTC."""
    data = perform(memory, lambda work: _twin(memory).date_part(work, moments, part))
    return Vector(INT64, moments.rows, data, moments.mask)


def choose(
    memory: Manager, condition: Vector, yes: Operand, no: Operand, steps: tuple[int, int] = (0, 0)
) -> Vector:
    """Both have one type, of one width. A constant grows by its step with each row."""
    rows, width = condition.rows, shape_of(yes.type)[1]
    nullable = any(side.mask or _is_null(side) for side in (yes, no))

    def stored(side: Operand) -> Operand:
        if not (isinstance(side, Constant) and isinstance(side.raw, float)):
            return side
        return Constant(side.type, int(np.array(side.raw, f"f{width}").view(f"i{width}")))

    def operation(work: Work) -> Vector:
        sides = describe(work, stored(yes), steps[0]), describe(work, stored(no), steps[1])
        key, block = condition.key(work), work.allocate(rows * (width + nullable))
        valid = (block.address + rows * width) * nullable
        TWINS.run(work, "choose", rows, key, *sides, block.address, width, valid, tile=TILE)
        buffer = work.publish(block)
        return Vector(yes.type, rows, (buffer, 0), (buffer, rows * width) if nullable else None)

    return perform(memory, operation)


def sequence(
    memory: Manager, rows: int, first: int, step: int, type: pa.DataType = INT32
) -> Vector:
    """``first + step * row``, as integers."""
    never = nulls(memory, BOOL, rows).masked(None)
    return choose(memory, never, Constant(type, 0), Constant(type, first), (0, step))


def cast(memory: Manager, values: Vector, type: pa.DataType) -> Vector | None:
    """To a plain type; None where there is no kernel for that. What does not fit is an error.

    Digits are cut off toward zero, and times are rounded down.
    """
    old, rows = values.type, values.rows
    if old == type:
        return values
    if _is.is_fixed_size_binary(type) or not types.is_ordered(type):
        return None
    if _is.is_null(old):
        return nulls(memory, type, rows)
    if types.is_text(old) and types.is_text(type):
        return values.retyped(type) if types.is_string(old) or not types.is_string(type) else None
    if types.is_number(old) and type == BOOL:
        return compare(memory, ~Outcome.EQUAL, values, _ZERO)
    if (types.is_number(old) or old == BOOL) and _is.is_floating(type) and type.bit_width > 16:
        real = _real(memory, values)
        if isinstance(real, Vector) and real.type == type:
            return real
        return _of_reals(memory, Op.COPY, real, _ZERO, type).masked(values.mask)
    if _is.is_floating(old) and _is.is_integer(type):
        return exact.from_real(memory, values, type)
    if not (ratio := _ratio(old, type)) or max(ratio.as_integer_ratio()) > 10**types.MOST_DIGITS:
        return None
    op = Op.COPY if ratio.denominator == 1 else Op.DIVIDE
    sides = (values, ratio.numerator), (Constant(INT64, ratio.denominator), 1)
    return exact.arithmetic(memory, op, *sides, rows, type, values.mask)


def null_beyond(memory: Manager, values: Vector, type: pa.DataType) -> Vector:
    """With nulls for the integers, decimals or times that a finer type cannot hold."""
    factor, (least, greatest) = types.factor(values.type, type), types.range_of(type)

    def test(outcomes: Outcome, bound: int) -> Vector:
        sides = (values, 1), (Constant(values.type, bound), 1)
        return perform(memory, lambda work: exact.compare(work, outcomes, *sides, values.rows))

    above, below = (
        test(~Outcome.LESS, -(-least // factor)),
        test(~Outcome.GREATER, greatest // factor),
    )
    fits = logic(memory, Op.AND, above, below)
    return values.masked(_mask(memory, values, fits.masked(fits.data)))


def _ratio(old: pa.DataType, new: pa.DataType) -> Fraction | None:
    """What stored integers are multiplied by, if a cast does no more than that."""
    if (types.is_exact(old) or old == BOOL) and types.is_exact(new):
        return Fraction(10) ** (types.scale_of(new) - types.scale_of(old))
    if not all(_is.is_temporal(type) and types.is_ordered(type) for type in (old, new)):
        return None
    if _is.is_timestamp(old) and _is.is_date(new) and (old.tz or _is.is_date64(new)):
        return None
    stamps = _is.is_timestamp(old) and _is.is_timestamp(new)
    return Fraction(types.tick(old), types.tick(new)) if stamps or types.common(old, new) else None
