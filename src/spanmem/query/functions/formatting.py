"""Writes expressions as `explain` shows them."""

import pyarrow as pa

from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.functions.cuda import stored_value
from spanmem.query.functions.registry import lookup
from spanmem.table import types

_MAX_LISTED_VALUES = 8
_MAX_TEXT_LENGTH = 60
_PRECEDENCE = {"or": 1, "and": 2, "not": 3, "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6}
_COMPARISON = 4
_TIGHTEST = 7


def format_expr(expr: Expr) -> str:
    """Return an expression's text, which is the same in every process. Long values are cut."""
    if isinstance(expr, ColumnRef):
        return expr.name
    if isinstance(expr, Literal):
        return _format_value(expr.value)
    symbol, own = _symbol(expr), _precedence(expr)
    if not symbol:
        parts = [*map(format_expr, expr.arguments), *map(_format_option, expr.options)]
        return f"{expr.function.rpartition('column.')[2]}({', '.join(parts)})"
    if len(expr.arguments) == 1:
        space = " " if symbol.isalpha() else ""
        return symbol + space + _format_operand(expr.arguments[0], _TIGHTEST)
    left, right = expr.arguments
    left_text = _format_operand(left, own + (own == _COMPARISON))
    right_text = _format_operand(right, own + (symbol not in ("and", "or")))
    return f"{left_text} {symbol} {right_text}"


def _symbol(call: Call) -> str:
    """Return a call's operator, or "" if it is written as a function, as it is with any option."""
    return "" if call.options else lookup(call.function).symbol


def _precedence(expr: Expr) -> int:
    if not (isinstance(expr, Call) and _symbol(expr)):
        return _TIGHTEST
    return _PRECEDENCE.get(_symbol(expr), _COMPARISON)


def _format_operand(expr: Expr, least_precedence: int) -> str:
    text = format_expr(expr)
    return text if _precedence(expr) >= least_precedence else f"({text})"


def _format_option(option: object) -> str:
    return str(option) if isinstance(option, pa.DataType) else _shortened(repr(option))


def _format_value(value: pa.Scalar) -> str:
    if not value.is_valid:
        return "null"
    if isinstance(value, pa.ListScalar):
        shown = [_format_value(item) for item in value.values[:_MAX_LISTED_VALUES]]
        if len(value) > len(shown):
            shown.append(f"... {len(value) - len(shown):,} more")
        return f"[{', '.join(shown)}]"
    if pa.types.is_duration(value.type):
        return f"{value.value}{value.type.unit}"
    if types.has_time_unit(value.type):
        try:
            return str(value.cast(pa.string()))
        except pa.ArrowInvalid:
            return f"{value.type}({stored_value(value)!r})"
    if types.is_text(types.plain(value.type)):
        return _shortened(repr(value.as_py()))
    return str(value).lower() if pa.types.is_boolean(value.type) else _shortened(str(value))


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."
