"""The public `Column`, and `where`.

This file checks the operands, and applies a function to each batch. The functions themselves are in
kernels/compute and functions/.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.reservation import refuse_pickling
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, INT32, FlatColumn
from spanmem.table.functions import coded, columns, ordered, ordered_operands
from spanmem.table.interop.importing import import_table
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.kernels import compute, hashtable
from spanmem.table.kernels.compute import int_float
from spanmem.table.kernels.compute.operands import (
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    literal,
)
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.pack import pack_batches
from spanmem.table.record_batch import RecordBatch

_LESS = CompareFlags.LESS
_EQUAL = CompareFlags.EQUAL
_GREATER = CompareFlags.GREATER

_Operator = Callable[["Column", Any], "Column"]
_BinaryFunction = Callable[[Runtime, Operand, Operand], FlatColumn | None]
"""Computes an operator for one batch. Gives None if the operands' types do not go together."""


def _operator(function: _BinaryFunction, sign: str, *, reflected: bool = False) -> _Operator:
    """Make the method for a binary operator, whose other operand is a column or a Python value."""

    def method(self: "Column", other: Any) -> "Column":
        left, right = (other, self) if reflected else (self, other)

        def refuse() -> NoReturn:
            raise TypeError(f"cannot compute {_describe(left)} {sign} {_describe(right)}")

        def apply(a: Operand, b: Operand) -> FlatColumn:
            return function(self.runtime, a, b) or refuse()

        if not all(types.is_flat(side.type) for side in (left, right) if isinstance(side, Column)):
            refuse()
        if isinstance(other, Column):
            return _map_batches(self, apply, left, right)
        scalar = ScalarOperand.of(literal(other, types.plain(self.type)))
        if reflected:
            return _map_batches(self, lambda values: apply(scalar, values), self)
        return _map_batches(self, lambda values: apply(values, scalar), self)

    return method


def _arithmetic(op: ScalarOp, sign: str) -> tuple[_Operator, _Operator]:
    """Make an arithmetic operator, and its reflected form."""

    def function(runtime: Runtime, a: Operand, b: Operand) -> FlatColumn | None:
        return compute.arithmetic(runtime, op, a, b)

    return _operator(function, sign), _operator(function, sign, reflected=True)


def _logic(op: ScalarOp, sign: str) -> _Operator:
    def function(runtime: Runtime, a: Operand, b: Operand) -> FlatColumn | None:
        are_booleans = {a.type, b.type} <= {BOOL, pa.null()}
        return compute.logic(runtime, op, a, b) if are_booleans else None

    return _operator(function, sign)


def _comparison(true_for: CompareFlags, sign: str) -> _Operator:
    return _operator(lambda runtime, a, b: int_float.compare(runtime, true_for, a, b), sign)


def _inequality(true_for: CompareFlags, sign: str) -> _Operator:
    """Make ``<`` or one of its kind, which compares ordered dictionaries by their order."""
    by_value = _comparison(true_for, sign)

    def method(self: "Column", other: Any) -> "Column":
        given = [side for side in (self, other) if isinstance(side, Column)]
        if any(types.has_category_order(side.type) for side in given):
            return by_value(*_as_positions(self, other, sign))
        return by_value(self, other)

    return method


class Column:
    """One column of a table, as ``table[name]`` gives it. It shares the table's memory.

    Its operators and methods compute at once, on the rank's device, and take another column of
    the same length or a Python value. A result is null where an operand is.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to us

    def __init__(
        self,
        memory: Runtime,
        field: pa.Field,
        batches: list[RecordBatch],
        _in_expression: bool = False,
    ) -> None:
        self.runtime = memory
        """Internal: the runtime that holds the column's buffers."""
        self.field = field
        """Internal: the column's name, type and metadata."""
        self.layout = physical_layout_of([field.type])
        """Internal: how the column is stored."""
        self._batches = [batch.with_layout(self.layout) for batch in batches]
        # True for a computed column or a Dataset's, where ``and`` for & would drop a condition.
        self._in_expression = _in_expression

    @property
    def type(self) -> pa.DataType:
        return self.field.type

    def __len__(self) -> int:
        return sum(batch.rows for batch in self._batches)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + sum(batch.stored_bytes for batch in self._batches)

    def __repr__(self) -> str:
        return f"<spanmem.Column {self.field.name!r}: {len(self):,} of {self.type}>"

    def __bool__(self) -> bool:
        if not (self._in_expression or self.type == BOOL):
            return len(self) > 0
        raise TypeError(
            "a Column is neither true nor false; combine conditions with &, | and ~, "
            "each in parentheses"
        )

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    __add__, __radd__ = _arithmetic(ScalarOp.ADD, "+")
    __sub__, __rsub__ = _arithmetic(ScalarOp.SUBTRACT, "-")
    __mul__, __rmul__ = _arithmetic(ScalarOp.MULTIPLY, "*")
    __truediv__, __rtruediv__ = _arithmetic(ScalarOp.DIVIDE, "/")
    __and__ = __rand__ = _logic(ScalarOp.AND, "&")
    __or__ = __ror__ = _logic(ScalarOp.OR, "|")
    __lt__ = _inequality(_LESS, "<")
    __le__ = _inequality(_LESS | _EQUAL, "<=")
    __gt__ = _inequality(_GREATER, ">")
    __ge__ = _inequality(_GREATER | _EQUAL, ">=")
    __eq__ = _comparison(_EQUAL, "==")  # type: ignore[assignment]
    __ne__ = _comparison(~_EQUAL, "!=")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Column":
        return self * -1

    def __invert__(self) -> "Column":
        _require(self, lambda type: type == BOOL, "~", "booleans")
        return _map_batches(self, partial(compute.negation, self.runtime), self)

    def is_null(self) -> "Column":
        """Say of each row whether it is null. The result has no nulls, and a NaN is not null."""
        return _result(self, map(columns.is_null, self.operand_batches()))

    def fill_null(self, value: Any) -> "Column":
        """Replace each null by a Python value, or by that row of another column."""
        return where(self.is_null(), value, self)

    def is_in(self, values: Iterable[Any]) -> "Column":
        """Say of each row whether it is among ``values``.

        The result has no nulls: a null is among them if None is. As in a join, all NaNs are equal.
        """
        _require(self, types.is_flat, "is_in", "flat values")
        if isinstance(values, str | bytes) or not isinstance(values, Iterable | Column):
            raise TypeError(f"is_in takes a list of values, not {values!r}")
        listed = values.to_arrow() if isinstance(values, Column) else values
        return _map_batches(self, columns.membership(self.runtime, self.field, listed), self)

    def cast(self, type: pa.DataType | str) -> "Column":
        """Convert the values to another type.

        What does not fit is an error. Digits are cut off toward zero, and times rounded down.
        """
        type = pa.type_for_alias(type) if isinstance(type, str) else type
        if not isinstance(type, pa.DataType):
            raise TypeError(f"cast takes a pyarrow type or its name, not {type!r}")
        if type == self.type:
            return self
        if types.has_category_order(type) and not types.has_category_order(self.type):
            raise TypeError(
                f"cannot cast {_describe(self)} to an ordered dictionary, since nothing says what "
                "its order is; build it from its categories with pyarrow or pandas"
            )
        parts: list[RecordBatch | FlatColumn] = []
        for batch in self.operand_batches():
            parts += columns.cast(batch, self.field, type)
        result = _result(self, parts, type)
        if _may_become_infinite(types.plain(self.type), type):
            # A number less itself is 0 only if it is finite.
            is_infinite = (result - result) != 0
            if _any(is_infinite) and _any(is_infinite & ((self - self) == 0)):
                raise OverflowError(f"a value of {_describe(self)} does not fit {type}")
        return result

    def like(self, pattern: str) -> "Column":
        """Match as in SQL: % is any run of characters, _ is any one, and a backslash escapes."""
        _require(self, types.is_text, "like", "text")
        if not isinstance(pattern, str) or _ends_in_lone_backslash(pattern):
            raise ValueError(f"like takes text that ends in no lone backslash, not {pattern!r}")
        return _map_batches(self, lambda text: compute.like(self.runtime, text, pattern), self)

    def year(self) -> "Column":
        return _date_part(self, "year")

    def month(self) -> "Column":
        return _date_part(self, "month")

    def day(self) -> "Column":
        return _date_part(self, "day")

    def hash(self) -> "Column":
        """Return the uint64 hash that a shuffle gives each value as a key. It is never null."""
        _require(self, types.is_flat, "hash", "flat values")
        return _map_batches(self, lambda key: hashtable.hashes(self.runtime, [key]), self)

    def to_arrow(self) -> pa.ChunkedArray:
        """Return the values in host memory, for the caller to keep."""
        return pa.chunked_array([batch[0] for batch in self.arrow_batches()], self.type)

    @property
    def values(self) -> Array:
        """A NumPy or CuPy view, on the current stream, which must not be written to.

        It holds its memory against the budget until it is collected. Dates and times come as the
        integers that Arrow stores. Raises where nulls or a type's meaning would be lost. A column
        that lies in several batches is copied into one first. So is a `Dataset`'s, because CuPy
        and torch have no read-only arrays, and writing to one would change the dataset.
        """
        dtype = _array_dtype(self.field)
        if not self._batches:
            return arrays.namespace(self.runtime.gpu).empty(0, dtype)
        if len(self._batches) > 1 or self._in_expression:
            batch = pack_batches(self._batches)
        else:
            batch = self._batches[0]
        (node,) = self.layout.columns
        if batch.widths[node.mask] and not _view_bytes(batch, node.mask).all():
            raise ValueError(
                f"column {self.field.name!r} has nulls, which an array would lose; use to_arrow()"
            )
        values = _view_bytes(batch, node.data).view(dtype)
        if not self.runtime.gpu:
            values.flags.writeable = False
        return values

    def choose(self, then: Any, otherwise: Any) -> "Column":
        """Internal: compute `where` with this condition. As a method, it can be traced."""
        return _where(self, then, otherwise)

    def record_batches(self) -> list[RecordBatch]:
        """Internal: return a new list of the column's batches, which may be empty."""
        return list(self._batches)

    def operand_batches(self) -> list[RecordBatch]:
        """Internal: return one batch at least, so that an empty column's results have types too."""
        return self.record_batches() or [RecordBatch.empty(self.runtime, [self.type])]

    def as_one_batch(self) -> RecordBatch:
        """Internal: return all rows as one batch, which is a copy if they lie in several."""
        return ordered.concatenate_ordered(self.operand_batches())

    def arrow_batches(self, lending: bool = True) -> Iterator[pa.RecordBatch]:
        """Internal: yield the rows as pyarrow's batches, each made when it is asked for."""
        return arrow_batches(self._batches, pa.schema([self.field]), lending=lending)

    def in_runtime(self, runtime: Runtime) -> "Column":
        """Internal: return this column, or a copy if another runtime holds it.

        Two runtimes must never spill the same buffer.
        """
        if self.runtime is runtime:
            return self
        reader = pa.RecordBatchReader.from_batches(pa.schema([self.field]), self.arrow_batches())
        return Column(runtime, self.field, list(import_table(runtime, reader).batches))


def where(condition: Column, then: Any, otherwise: Any) -> Column:
    """Take ``then`` where the condition is true, and ``otherwise`` where it is false or null.

    Each is a column or a Python value, which takes the other's type if it fits.
    """
    if not isinstance(condition, Column):
        raise TypeError(f"the condition must be a Column of booleans, not {condition!r}")
    return condition.choose(then, otherwise)


def _where(condition: Column, then: Any, otherwise: Any) -> Column:
    _require(condition, lambda type: type == BOOL, "where", "booleans first")
    sides = [
        side.in_runtime(condition.runtime) if isinstance(side, Column) else side
        for side in (then, otherwise)
    ]
    given = [side for side in sides if isinstance(side, Column)]
    if given and all(types.has_category_order(side.type) for side in given):
        return _where_ordered(condition, sides, given)

    beside = given[0].type if given else None
    yes, no = (
        side if isinstance(side, Column) else columns.scalar_for(side, beside) for side in sides
    )
    type = yes.type
    if type != no.type:
        type = types.common(types.plain(yes.type), types.plain(no.type))
        if not type:
            raise TypeError(f"{_describe(then)} and {_describe(otherwise)} have no type in common")
    for side in given:
        if int_float.may_round(types.plain(side.type), type) and _any(side != side.cast(type)):
            raise OverflowError(
                f"{_describe(side)} has integers that {type} would round; give an integer beside "
                "it, or cast it first"
            )
    operands = _aligned_operands([condition, yes.cast(type), no.cast(type)])
    parts = (columns.choose(*batches) for batches in operands)
    return _result(given[-1] if given else condition, parts, type)


def _where_ordered(condition: Column, sides: list[Any], given: list[Column]) -> Column:
    """Compute `where` for ordered dictionaries. The result is one too, with the wider codes."""
    type = max((side.type for side in given), key=lambda type: type.bit_width)
    plain = types.plain(type)
    typed = [side if isinstance(side, Column) else literal(side, plain) for side in sides]
    if not all(types.common(plain, types.plain(side.type)) for side in typed):
        raise TypeError(f"{' and '.join(map(_describe, sides))} have no type in common")
    typed = [side.cast(type) if isinstance(side, Column) else side for side in typed]
    name = given[-1].field.name
    parts = (
        ordered_operands.choose(flags, yes, no, name)
        for flags, yes, no in _aligned_operands([condition, *typed])
    )
    return _result(given[-1], parts, type)


def _aligned_operands(operands: Sequence[Column | pa.Scalar]) -> Iterator[list[Any]]:
    """Yield the operands for each run of rows: a batch for a column, and a scalar as it is."""
    given = [operand for operand in operands if isinstance(operand, Column)]
    for batches in columns.aligned([column.operand_batches() for column in given]):
        remaining = iter(batches)
        yield [next(remaining) if isinstance(operand, Column) else operand for operand in operands]


def _map_batches(named: Column, function: Callable[..., FlatColumn], *operands: Column) -> Column:
    """Apply a function of flat columns to each run of rows, and name the result as ``named``."""
    lists = [operand.in_runtime(named.runtime).operand_batches() for operand in operands]

    def apply(batches: list[RecordBatch]) -> FlatColumn:
        if len(batches) == 1:
            return coded.map_values(batches[0], 0, function)
        return function(*(batch.column(0) for batch in batches))

    return _result(named, map(apply, columns.aligned(lists)))


def _result(
    named: Column, parts: Iterable[RecordBatch | FlatColumn], type: pa.DataType | None = None
) -> Column:
    """Make a computed column with the name of ``named``, and by default the type of its parts."""
    batches = [RecordBatch.from_column(named.runtime, part) for part in parts]
    field = pa.field(named.field.name, batches[0].layout.types[0] if type is None else type)
    return Column(named.runtime, field, batches, _in_expression=True)


def _as_positions(column: Column, other: Any, sign: str) -> tuple[Column, Any]:
    """Replace an ordered dictionary, and what it is compared with, by positions in its order."""
    is_column = isinstance(other, Column)
    operand = other if is_column else literal(other, types.plain(column.type))
    value_type = types.common(types.plain(column.type), types.plain(operand.type))
    fault = f"cannot compute {_describe(column)} {sign} {_describe(other)}"
    if value_type is None:
        raise TypeError(fault)
    if not is_column:
        batches = ordered.unified(column.operand_batches(), keys=[0])
        codes = _result(column, (ordered.sort_key(batch, 0) for batch in batches))
        if not operand.is_valid:
            return codes, None
        return codes, ordered_operands.position_of(operand, batches[0], column.field.name)
    if not (types.has_category_order(column.type) and types.has_category_order(other.type)):
        raise TypeError(
            f"{fault}, since only one of them has an order of its own; to compare the values, "
            "cast that one to its values' type"
        )
    sides = [column.operand_batches(), other.in_runtime(column.runtime).operand_batches()]
    left, right = ordered_operands.in_one_order(sides, value_type)
    return _result(column, left, INT32), _result(column, right, INT32)


def _date_part(column: Column, part: str) -> Column:
    _require(column, types.is_date_or_timestamp, part, "dates or timestamps")
    plain = types.plain(column.type)
    if types.zone_of(plain) in (None, "UTC"):
        return _map_batches(column, partial(compute.date_part, column.runtime, part=part), column)
    # Only pyarrow knows other time zones.
    parts: list[RecordBatch] = []
    for batch in column.cast(plain).operand_batches():
        parts += columns.apply_on_host(batch, getattr(pc, part))
    return _result(column, parts)


def _any(flags: Column) -> bool:
    """Say whether any value of a boolean column is true."""
    batches = flags.operand_batches()
    return any(int_float.any_true(flags.runtime, batch.column(0)) for batch in batches)


def _require(column: Column, test: Callable[[pa.DataType], bool], what: str, wanted: str) -> None:
    if not test(types.plain(column.type)):
        raise TypeError(f"{what} takes {wanted}, not {_describe(column)}")


def _describe(operand: Any) -> str:
    if not isinstance(operand, Column):
        return repr(operand)
    return f"column {operand.field.name!r} ({operand.type})"


def _may_become_infinite(old: pa.DataType, new: pa.DataType) -> bool:
    """Say whether a cast to a float can overflow."""
    if not (types.is_number(old) and pa.types.is_floating(new)):
        return False
    if pa.types.is_floating(old):
        return bool(old.bit_width > new.bit_width)
    return bool(new.bit_width < 32)


def _ends_in_lone_backslash(pattern: str) -> bool:
    backslashes = len(pattern) - len(pattern.rstrip("\\"))
    return backslashes % 2 == 1


def _view_bytes(batch: RecordBatch, column_buffer: int) -> Array:
    """View a column buffer of level 0 in the compute tier."""
    buffer, start = batch.location(column_buffer)
    nbytes = batch.rows * int(batch.widths[column_buffer])
    return buffer_access.borrow_view(batch.runtime, buffer)[start : start + nbytes]


def _array_dtype(field: pa.Field) -> np.dtype[np.generic]:
    """Return the dtype of `Column.values`, or raise if there is none."""
    type = field.type
    if pa.types.is_boolean(type):
        return np.dtype(bool)
    if pa.types.is_floating(type):
        return np.dtype(f"f{type.byte_width}")
    if pa.types.is_unsigned_integer(type):
        return np.dtype(f"u{type.byte_width}")
    if pa.types.is_integer(type) or types.has_time_unit(type):
        return np.dtype(f"i{type.byte_width}")
    raise TypeError(
        f"column {field.name!r} is {type}, which no array of numbers can hold; use to_arrow()"
    )
