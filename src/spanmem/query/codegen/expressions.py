"""Writes the C++ of an expression."""

from typing import Protocol

import pyarrow as pa

from spanmem.query.codegen.builder import CodeBuilder, Value
from spanmem.query.expr.nodes import Expr


class Scope(Protocol):
    """The columns that an expression can name. It hashes by identity."""

    def value(self, name: str) -> Value:
        """Return a column's value in the current row, writing the code for it if need be."""


def c_type(type: pa.DataType) -> str | None:
    """Return the C++ type in which generated code holds a value, or None if it has none.

    That is the type in which a batch stores it, but ``bool`` for a boolean and ``Text`` for text.
    """
    raise NotImplementedError


def has_cuda_form(expr: Expr) -> bool:
    """Say whether `emit` can write an expression. Its columns must have a `c_type` for that."""
    raise NotImplementedError


def emit(code: CodeBuilder, expr: Expr, scope: Scope) -> Value:
    """Write the statements that compute an expression, unless they are in scope already."""
    raise NotImplementedError
