"""Writes expressions as `explain` shows them."""

from spanmem.query.expr.nodes import ColumnRef, Expr, Literal


def format_expr(expr: Expr) -> str:
    """Return an expression's text, which is the same in every process."""
    if isinstance(expr, ColumnRef):
        return expr.name
    if isinstance(expr, Literal):
        return str(expr.value)
    return f"{expr.function}({', '.join(map(format_expr, expr.arguments))})"
