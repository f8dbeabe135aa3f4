"""The empty table that a function is traced on, and its columns.

Each wraps a real one, which computes every result, and so gives its type and raises its errors.
Neither has the attributes that its base class keeps. So any use but the operators defined here
comes to ``__getattr__``, which makes the trace opaque and then answers as the real one does.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import MAX_DEPTH, Call, ColumnRef, Expr
from spanmem.query.functions.column_functions import ARITHMETIC, COMPARISONS
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.tracing import calls
from spanmem.query.tracing.trace import Trace
from spanmem.table.column import Column
from spanmem.table.table import Table

_MAX_CALLS = 500
"""The most operators in an expression, where one whose result is used twice counts twice."""
_MAX_LEVELS = MAX_DEPTH - 10
"""The deepest expression. It leaves room for the rules, which join conditions."""

_Operator = Callable[["TracedColumn", Any], Column]


@dataclass(frozen=True)
class Tracing:
    """What is known of a traced column. ``calls`` and ``levels`` bound its expression's size."""

    trace: Trace
    real: Column
    expr: Expr
    calls: int = 0
    levels: int = 1


class TracedTable(Table):
    """An empty table whose columns record what is computed from them."""

    def __init__(self, trace: Trace, real: Table) -> None:
        self._trace, self._real = trace, real

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        self._trace.is_opaque = True
        return found

    def __getitem__(self, name: str) -> Column:
        real = self._real[name]
        return TracedColumn(Tracing(self._trace, real, ColumnRef(real.field.name, real.type)))


def _arithmetic(name: str, reflected: bool = False) -> _Operator:
    _, apply = ARITHMETIC[name]
    return lambda self, other: self.record(
        (lambda a, b: apply(b, a)) if reflected else apply,
        lambda type, a, b: calls.arithmetic(name, type, a, b, reflected),
        other,
    )


def _comparison(name: str) -> _Operator:
    _, apply = COMPARISONS[name]
    return lambda self, other: self.record(apply, lambda _, *ab: calls.comparison(name, *ab), other)


def _logic(name: str, apply: Callable[..., Column]) -> Callable[..., Column]:
    return lambda self, *other: self.record(apply, lambda _, *ab: calls.logic(name, *ab), *other)


def _method(method: Callable[[Column], Column], name: str) -> Callable[["TracedColumn"], Column]:
    return lambda self: self.record(method, lambda type, a: Call(name, (a,), type))


class TracedColumn(Column):
    """An empty column that knows the expression of its values."""

    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.tracing.real, name)
        self.tracing.trace.is_opaque = True
        return found

    @property
    def type(self) -> pa.DataType:
        return self.tracing.real.type

    def record(
        self, compute: Callable[..., Column], build: Callable[..., Expr | None], *others: Any
    ) -> Column:
        """Internal: apply an operator to this column and to other operands.

        ``compute`` takes the real ones. ``build`` takes the result's type and their expressions.
        """
        trace = self.tracing.trace
        operands = [e.tracing if isinstance(e, TracedColumn) else e for e in (self, *others)]
        for operand in operands:
            is_foreign = isinstance(operand, Tracing) and operand.trace is not trace
            trace.is_opaque |= is_foreign or isinstance(operand, Column)
        real = compute(*(each.real if isinstance(each, Tracing) else each for each in operands))
        made = None if trace.is_opaque else _built(build, real, operands)
        if made is None or (trace.may_catch_errors() and can_fail(made.expr)):
            trace.is_opaque = True
            return real
        return TracedColumn(made)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", reflected=True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", reflected=True)
    __and__ = __rand__ = _logic("and", operator.and_)
    __or__ = __ror__ = _logic("or", operator.or_)
    __invert__ = _logic("not", operator.invert)
    __lt__ = _comparison("less")
    __le__ = _comparison("less_equal")
    __gt__ = _comparison("greater")
    __ge__ = _comparison("greater_equal")
    __eq__ = _comparison("equal")
    __ne__ = _comparison("not_equal")
    __hash__ = object.__hash__
    is_null = _method(Column.is_null, "is_null")
    year = _method(Column.year, "column.year")
    month = _method(Column.month, "column.month")
    day = _method(Column.day, "column.day")
    hash = _method(Column.hash, "column.hash")

    def is_in(self, values: Iterable[Any]) -> Column:
        return self.record(
            Column.is_in,
            lambda _, a, b: calls.is_in(a, b.given) if isinstance(b, calls.Value) else None,
            list(values) if isinstance(values, Iterator) else values,
        )

    def cast(self, type: pa.DataType | str) -> Column:
        return self.record(
            lambda real: real.cast(type),
            lambda made, a: calls.cast(a, made) if isinstance(made, Hashable) else None,
        )

    def like(self, pattern: str) -> Column:
        return self.record(
            lambda real: real.like(pattern),
            lambda type, a: Call("column.like", (a,), type, (pattern,)),
        )

    def choose(self, then: Any, otherwise: Any) -> Column:
        return self.record(Column.choose, calls.where, then, otherwise)


def _built(build: Callable[..., Expr | None], real: Column, operands: list[Any]) -> Tracing | None:
    """Build an operator's expression, or give None if it has none or that is too large."""
    given = [each.expr if isinstance(each, Tracing) else calls.Value(each) for each in operands]
    try:
        expr = build(real.type, *given)
    except pa.ArrowException:  # pyarrow cannot make a literal of every value.
        return None
    inner = [each for each in operands if isinstance(each, Tracing)]
    count = 1 + sum(each.calls for each in inner)
    own_levels = 2 if build is calls.where else 1  # It may cast its operands.
    levels = own_levels + max(each.levels for each in inner)
    if expr is None or count > _MAX_CALLS or levels > _MAX_LEVELS:
        return None
    return Tracing(inner[0].trace, real, expr, count, levels)


def call_traced(function: Callable[[Table], Any], empty: Table) -> tuple[Any, Expr | None]:
    """Call a function on an empty table. Return its result, and its expression if it has one."""
    trace = Trace()
    result = trace.call(function, TracedTable(trace, empty))
    if isinstance(result, TracedColumn) and result.tracing.trace is trace and not trace.is_opaque:
        return result, result.tracing.expr
    return result, None
