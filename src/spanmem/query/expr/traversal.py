"""Functions that inspect and rewrite expressions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from spanmem.query.expr.nodes import Call, ColumnRef, Expr

AND = "and"
"""The function that joins two booleans as SQL's AND does."""


def walk(expr: Expr) -> Iterator[Expr]:
    """Yield an expression and all that lie within it, each before its arguments."""
    waiting = [expr]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, Call):
            waiting += reversed(node.arguments)


def columns_of(exprs: Iterable[Expr]) -> list[str]:
    """List the columns that some expressions read, in the order of their first use."""
    nodes = (node for expr in exprs for node in walk(expr))
    return list(dict.fromkeys(node.name for node in nodes if isinstance(node, ColumnRef)))


def depth_of(expr: Expr) -> int:
    """Count the nodes on the longest path from an expression to a column or a literal."""
    return 1 + max(map(depth_of, expr.arguments), default=0) if isinstance(expr, Call) else 1


def substitute(expr: Expr, columns: Mapping[str, Expr]) -> Expr:
    """Replace some columns by expressions of the same types."""
    if isinstance(expr, ColumnRef):
        return columns.get(expr.name, expr)
    if isinstance(expr, Call):
        return replace(expr, arguments=tuple(substitute(each, columns) for each in expr.arguments))
    return expr


def conjuncts(predicate: Expr) -> list[Expr]:
    """Split a predicate into the conditions that must all be true, from left to right."""
    if isinstance(predicate, Call) and predicate.function == AND:
        return [part for argument in predicate.arguments for part in conjuncts(argument)]
    return [predicate]


def conjunction(conditions: Sequence[Expr]) -> Expr:
    """Join one condition or more with AND, as a balanced tree."""
    if len(conditions) == 1:
        return conditions[0]
    middle = len(conditions) // 2
    halves = conjunction(conditions[:middle]), conjunction(conditions[middle:])
    return Call(AND, halves, pa.bool_())
