"""One column of a table, and what can be computed from columns."""

from collections.abc import Callable, Iterable, Iterator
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
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import BOOL, INT32, FlatColumn
from spanmem.table.functions import columns, ordered, ordered_operands
from spanmem.table.interop.importing import import_table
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
from spanmem.table.ops.pack import concat_batches
from spanmem.table.record_batch import RecordBatch

_LESS, _EQUAL, _GREATER = CompareFlags.LESS, CompareFlags.EQUAL, CompareFlags.GREATER


def _arithmetic(op: ScalarOp, sign: str) -> tuple["_Operator", "_Operator"]:
    def apply(runtime: Runtime, a: Operand, b: Operand) -> FlatColumn | None:
        return compute.arithmetic(runtime, op, a, b)

    return _operator(apply, sign), _operator(apply, sign, reflected=True)


def _comparison(outcomes: CompareFlags, sign: str) -> "_Operator":
    return _operator(lambda runtime, a, b: int_float.compare(runtime, outcomes, a, b), sign)


def _inequality(outcomes: CompareFlags, sign: str) -> "_Operator":
    """Make ``<`` or one of its kind, which compares ordered dictionaries by their order."""
    by_value = _comparison(outcomes, sign)

    def method(self: "Column", other: Any) -> "Column":
        given = [side for side in (self, other) if isinstance(side, Column)]
        if any(types.has_category_order(side.type) for side in given):
            return by_value(*_as_positions(self, other, sign))
        return by_value(self, other)

    return method


def _as_positions(column: "Column", other: Any, sign: str) -> tuple["Column", Any]:
    """Replace an ordered dictionary, and what it is compared with, by positions in its order."""
    is_column = isinstance(other, Column)
    operand = other if is_column else literal(other, types.plain(column.type))
    values = types.common(types.plain(column.type), types.plain(operand.type))
    fault = f"cannot compute {_describe(column)} {sign} {_describe(other)}"
    if values is None:
        raise TypeError(fault)
    if not is_column:
        frames = ordered.unified(column.record_batches(), keys=[0])
        codes = column._with(ordered.sort_key(frame, 0) for frame in frames)
        if not operand.is_valid:
            return codes, None
        return codes, ordered_operands.position_of(operand, frames[0], column._field.name)
    if not (types.has_category_order(column.type) and types.has_category_order(other.type)):
        raise TypeError(
            f"{fault}, since only one of them has an order of its own; to compare the values, "
            "cast that one to its values' type"
        )
    sides = [column.record_batches(), other._under(column._runtime).record_batches()]
    left, right = ordered_operands.in_one_order(sides, values)
    return column._with(left, INT32), column._with(right, INT32)


def _logic(op: ScalarOp, sign: str) -> "_Operator":
    def apply(runtime: Runtime, a: Operand, b: Operand) -> FlatColumn | None:
        booleans = {a.type, b.type} <= {BOOL, pa.null()}
        return compute.logic(runtime, op, a, b) if booleans else None

    return _operator(apply, sign)


def _operator(
    apply: Callable[[Runtime, Operand, Operand], FlatColumn | None],
    sign: str,
    reflected: bool = False,
) -> "_Operator":
    def method(self: "Column", other: Any) -> "Column":
        sides = [self, other][:: -1 if reflected else 1]

        def refuse() -> NoReturn:
            raise TypeError(f"cannot compute {f' {sign} '.join(map(_describe, sides))}")

        if not all(types.is_flat(side.type) for side in sides if isinstance(side, Column)):
            refuse()
        if isinstance(other, Column):
            return self._map(lambda *v: apply(self._runtime, *v) or refuse(), *sides)
        constant = ScalarOperand.of(literal(other, types.plain(self.type)))
        if reflected:
            return self._map(lambda v: apply(self._runtime, constant, v) or refuse(), self)
        return self._map(lambda v: apply(self._runtime, v, constant) or refuse(), self)

    return method


def _may_become_infinite(old: pa.DataType, new: pa.DataType) -> bool:
    """Say whether a cast to a float can overflow."""
    if not (types.is_number(old) and pa.types.is_floating(new)):
        return False
    return bool(old.bit_width > new.bit_width if pa.types.is_floating(old) else new.bit_width < 32)


def _describe(side: Any) -> str:
    if not isinstance(side, Column):
        return repr(side)
    return f"column {side._field.name!r} ({side.type})"


class Column:
    """What ``table[name]`` gives. It shares the table's memory.

    Its operators and methods compute at once, on the rank's device, and take another column of
    the same length or a Python value. A result is null where an operand is.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to us

    def __init__(
        self,
        runtime: Runtime,
        field: pa.Field,
        batches: list[BatchData],
        _in_expression: bool = False,
    ) -> None:
        self._in_expression = _in_expression  # where ``and`` for & would silently drop a condition
        self._runtime, self._field, self._batches = runtime, field, batches
        self._form = physical_layout_of([field.type])

    @property
    def type(self) -> pa.DataType:
        return self._field.type

    def __len__(self) -> int:
        return sum(batch.rows for batch in self._batches)

    def __sizeof__(self) -> int:
        sizes = (self._form.sizes(batch.counts, batch.widths).sum() for batch in self._batches)
        return object.__sizeof__(self) + int(sum(sizes))

    def __repr__(self) -> str:
        return f"<spanmem.Column {self._field.name!r}: {len(self):,} of {self.type}>"

    def __bool__(self) -> bool:
        if not (self._in_expression or self.type == BOOL):
            return len(self) > 0
        raise TypeError(
            "a Column is neither true nor false; combine conditions with &, | and ~, "
            "each in parentheses"
        )

    __add__, __radd__ = _arithmetic(ScalarOp.ADD, "+")
    __sub__, __rsub__ = _arithmetic(ScalarOp.SUBTRACT, "-")
    __mul__, __rmul__ = _arithmetic(ScalarOp.MULTIPLY, "*")
    __truediv__, __rtruediv__ = _arithmetic(ScalarOp.DIVIDE, "/")
    __and__ = __rand__ = _logic(ScalarOp.AND, "&")
    __or__ = __ror__ = _logic(ScalarOp.OR, "|")
    __lt__, __le__ = _inequality(_LESS, "<"), _inequality(_LESS | _EQUAL, "<=")
    __gt__, __ge__ = _inequality(_GREATER, ">"), _inequality(_GREATER | _EQUAL, ">=")
    __eq__, __ne__ = _comparison(_EQUAL, "=="), _comparison(~_EQUAL, "!=")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Column":
        return self * -1

    def __invert__(self) -> "Column":
        self._require(lambda type: type == BOOL, "~", "booleans")
        return self._map(partial(compute.negation, self._runtime), self)

    def is_null(self) -> "Column":
        """Never null itself. A NaN is not null."""
        return self._with(columns.is_null(frame) for frame in self.record_batches())

    def fill_null(self, value: Any) -> "Column":
        return where(self.is_null(), value, self)

    def is_in(self, values: Iterable[Any]) -> "Column":
        """Never null: a null is in ``values`` if None is. As in a join, all NaNs are equal."""
        self._require(types.is_flat, "is_in", "flat values")
        if isinstance(values, str | bytes) or not isinstance(values, Iterable | Column):
            raise TypeError(f"is_in takes a list of values, not {values!r}")
        listed = values.to_arrow() if isinstance(values, Column) else values
        return self._map(columns.membership(self._runtime, self._field, listed), self)

    def cast(self, type: pa.DataType | str) -> "Column":
        """What does not fit is an error. Digits are cut off toward zero, and times rounded down."""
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
        parts = (
            part for old in self.record_batches() for part in columns.cast(old, self._field, type)
        )
        result = self._with(parts, type)
        if _may_become_infinite(types.plain(self.type), type):
            # A number less itself is 0 only if it is finite.
            infinite = (result - result) != 0
            if infinite._any() and (infinite & ((self - self) == 0))._any():
                raise OverflowError(f"a value of {_describe(self)} does not fit {type}")
        return result

    def like(self, pattern: str) -> "Column":
        """As in SQL: % is any run of characters, _ is any one, and a backslash escapes."""
        self._require(types.is_text, "like", "text")
        if not isinstance(pattern, str) or (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise ValueError(f"like takes text that ends in no lone backslash, not {pattern!r}")
        return self._map(lambda text: compute.like(self._runtime, text, pattern), self)

    def year(self) -> "Column":
        return self._date_part("year")

    def month(self) -> "Column":
        return self._date_part("month")

    def day(self) -> "Column":
        return self._date_part("day")

    def hash(self) -> "Column":
        """The uint64 that a shuffle gives this key. Never null."""
        self._require(types.is_flat, "hash", "flat values")
        return self._map(lambda key: hashtable.hashes(self._runtime, [key]), self)

    def to_arrow(self) -> pa.ChunkedArray:
        return pa.chunked_array([record[0] for record in self._records()], self.type)

    def _records(self) -> Iterator[pa.RecordBatch]:
        fetch, schema = (
            partial(buffer_access.to_host_array, self._runtime),
            pa.schema([self._field]),
        )
        return columns.records(self._runtime, self._form, schema, self._batches, fetch)

    @property
    def values(self) -> Array:
        """A NumPy or CuPy view, on the current stream, which must not be written to.

        It holds its memory against the budget until it is collected. Dates and times come as the
        integers that Arrow stores. Raises where nulls or a type's meaning would be lost. A column
        that lies in several batches is copied into one first. So is a `Dataset`'s, because CuPy
        and torch have no read-only arrays, and writing to one would change the dataset.
        """
        runtime, form, dtype = self._runtime, self._form, self._dtype()
        if not self._batches:
            return arrays.namespace(runtime.gpu).empty(0, dtype)
        batch = self._batches[0]
        if len(self._batches) > 1 or self._in_expression:
            batch = concat_batches(runtime, form, self._batches)
        node = form.columns[0]
        if batch.widths[node.mask] and not self._strip(batch, node.mask).all():
            raise ValueError(
                f"column {self._field.name!r} has nulls, which an array would lose; use to_arrow()"
            )
        values = self._strip(batch, node.data).view(dtype)
        if not runtime.gpu:
            values.flags.writeable = False
        return values

    def _date_part(self, part: str) -> "Column":
        self._require(types.is_date_or_timestamp, part, "dates or timestamps")
        if types.zone_of(types.plain(self.type)) in (None, "UTC"):
            return self._map(lambda moments: compute.date_part(self._runtime, moments, part), self)
        function, plain = getattr(pc, part), self.cast(types.plain(self.type))
        return self._with(
            f for old in plain.record_batches() for f in columns.apply_on_host(old, function)
        )

    def _any(self) -> bool:
        """Say whether any value of a boolean column is true."""
        return any(
            int_float.any_true(self._runtime, frame.column(0)) for frame in self.record_batches()
        )

    def _require(self, test: Callable[[pa.DataType], bool], what: str, wanted: str) -> None:
        if not test(types.plain(self.type)):
            raise TypeError(f"{what} takes {wanted}, not {_describe(self)}")

    def _under(self, runtime: Runtime) -> "Column":
        """Itself, or a copy if it is another manager's: two must never spill one buffer."""
        if self._runtime is runtime:
            return self
        reader = pa.RecordBatchReader.from_batches(pa.schema([self._field]), self._records())
        intake = import_table(runtime, reader)
        return Column(runtime, self._field, list(intake.batches))

    def record_batches(self) -> list[RecordBatch]:
        """One at least, so that an empty column's results have types too."""
        frames = [RecordBatch(self._runtime, self._form, batch) for batch in self._batches]
        return frames or [RecordBatch.empty(self._runtime, [self.type])]

    def _map(self, function: Callable[..., FlatColumn], *operands: "Column") -> "Column":
        aligned = columns.aligned(
            [column._under(self._runtime).record_batches() for column in operands]
        )
        return self._with(function(*(frame.column(0) for frame in frames)) for frames in aligned)

    def _with(
        self, parts: Iterable[RecordBatch | FlatColumn], type: pa.DataType | None = None
    ) -> "Column":
        lowered = [p.lowered() if isinstance(p, FlatColumn) else (p.layout, p.batch) for p in parts]
        field = pa.field(self._field.name, lowered[0][0].types[0] if type is None else type)
        return Column(self._runtime, field, [batch for _, batch in lowered], True)

    def _strip(self, batch: BatchData, strip: int) -> Array:
        start = int(batch.byte_offsets[strip])
        whole = buffer_access.borrow_view(self._runtime, batch.buffers[batch.buffer_indices[strip]])
        return whole[start : start + batch.rows * int(batch.widths[strip])]

    def _dtype(self) -> np.dtype[np.generic]:
        type, kinds = self.type, pa.types
        if kinds.is_boolean(type):
            return np.dtype(bool)
        if kinds.is_floating(type):
            return np.dtype(f"f{type.byte_width}")
        if kinds.is_unsigned_integer(type):
            return np.dtype(f"u{type.byte_width}")
        if kinds.is_integer(type) or (kinds.is_temporal(type) and not kinds.is_interval(type)):
            return np.dtype(f"i{type.byte_width}")
        raise TypeError(
            f"column {self._field.name!r} is {type}, which no array of numbers can hold; "
            "use to_arrow()"
        )

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


_Operator = Callable[[Column, Any], Column]


def where(condition: Column, then: Any, otherwise: Any) -> Column:
    """``then`` where the condition is true, and ``otherwise`` where it is false or null.

    Each is a column or a Python value, which takes the other's type if it fits.
    """
    if not isinstance(condition, Column):
        raise TypeError(f"the condition must be a Column of booleans, not {condition!r}")
    condition._require(lambda type: type == BOOL, "where", "booleans first")
    sides = [
        s._under(condition._runtime) if isinstance(s, Column) else s for s in (then, otherwise)
    ]
    given = [side for side in sides if isinstance(side, Column)]
    if given and all(types.has_category_order(side.type) for side in given):
        return _where_ordered(condition, sides, given)
    sides = [
        side if isinstance(side, Column) else columns.scalar_for(side, given and given[0].type)
        for side in sides
    ]
    type = sides[0].type
    if type != sides[1].type and not (type := types.common(*(types.plain(s.type) for s in sides))):
        raise TypeError(f"{_describe(then)} and {_describe(otherwise)} have no type in common")
    for side in given:
        if int_float.may_round(types.plain(side.type), type) and (side != side.cast(type))._any():
            raise OverflowError(
                f"{_describe(side)} has integers that {type} would round; give an integer beside "
                "it, or cast it first"
            )
    sides = [side.cast(type) for side in sides]
    lists = [
        condition.record_batches(),
        *(side.record_batches() for side in sides if isinstance(side, Column)),
    ]

    def one(flags: RecordBatch, *frames: RecordBatch) -> RecordBatch | FlatColumn:
        rest = iter(frames)
        yes, no = (next(rest) if isinstance(side, Column) else side for side in sides)
        return columns.choose(flags, yes, no)

    named = given[-1] if given else condition
    return named._with((one(*frames) for frames in columns.aligned(lists)), type)


def _where_ordered(condition: Column, sides: list[Any], given: list[Column]) -> Column:
    """Compute `where` for ordered dictionaries. The result is one too, with the wider codes."""
    type = max((side.type for side in given), key=lambda type: type.bit_width)
    plain = types.plain(type)
    operands = [side if isinstance(side, Column) else literal(side, plain) for side in sides]
    if not all(types.common(plain, types.plain(operand.type)) for operand in operands):
        raise TypeError(f"{' and '.join(map(_describe, sides))} have no type in common")
    lists = [condition.record_batches(), *(side.cast(type).record_batches() for side in given)]

    def one(flags: RecordBatch, *frames: RecordBatch) -> RecordBatch:
        rest = iter(frames)
        yes, no = (next(rest) if isinstance(side, Column) else side for side in operands)
        return ordered_operands.choose(flags, yes, no, given[-1]._field.name)

    return given[-1]._with((one(*frames) for frames in columns.aligned(lists)), type)
