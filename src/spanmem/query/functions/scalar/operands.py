"""Questions about a call's arguments, which decide whether a form applies to it."""

from collections.abc import Callable

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr, Literal
from spanmem.query.functions.cuda import c_type
from spanmem.table import types


def kind_of(type: pa.DataType) -> object:
    """Return a value that is equal for two types if generated code holds their values alike."""
    if c_type(type) == "Text":
        return "string" if types.is_string(type) else "binary"
    return type


def are_alike(*exprs: Expr) -> bool:
    """Say whether expressions have one type, but for the layout of text."""
    return all(kind_of(expr.type) == kind_of(exprs[0].type) for expr in exprs)


def all_are(test: Callable[[pa.DataType], bool]) -> Callable[[Call], bool]:
    """Make the test of whether all of a call's arguments have types that pass ``test``."""
    return lambda call: all(test(argument.type) for argument in call.arguments)


def is_plain_number(type: pa.DataType) -> bool:
    """Say whether a type is an integer or a float."""
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))


def is_polars_time(type: pa.DataType) -> bool:
    """Say whether a type counts time in a unit that Polars keeps, and does not convert."""
    if pa.types.is_timestamp(type) or pa.types.is_duration(type):
        return bool(type.unit != "s")
    return type in (pa.date32(), pa.time64("ns"))


def literal_text(expr: Expr) -> str | None:
    """Return the text of a string literal, or None for a null and for any other expression."""
    if isinstance(expr, Literal) and types.is_string(expr.type):
        text: str | None = expr.value.as_py()
        return text
    return None
