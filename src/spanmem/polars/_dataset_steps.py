"""Joins Polars to `Dataset`: `from_polars`, and the steps that are given Polars' expressions."""

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.context import Context
from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars._execution.kept import KeptRows
from spanmem.polars._execution.plan_frames import translate_for
from spanmem.polars._execution.ranks import ProcessRanks
from spanmem.polars._sources.frames import FrameRows
from spanmem.polars._sources.stand_ins import StandIn
from spanmem.polars._translation.plans import translate
from spanmem.query.expr.nodes import Call, ColumnRef, Expr
from spanmem.query.expr.traversal import walk
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan, bottom_up, transform_up
from spanmem.table import types

_ANY_ROWS = 1 << 20
"""A dataset's row count is not known, and Polars goes by that only to order joins."""
_ORDERING_FUNCTIONS = (
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "is_between",
    "clip",
    "min_horizontal",
    "max_horizontal",
)


def plan_of(frame: pl.LazyFrame | pl.DataFrame, ctx: Context) -> LogicalPlan:
    """Translate a query for `from_polars`, and copy its frames into the budget.

    The plan holds the rows of a kept result itself, so that it may outlive their engine.
    """
    if not isinstance(frame, pl.LazyFrame | pl.DataFrame):
        raise TypeError(f"from_polars takes a LazyFrame or a DataFrame, not {type(frame).__name__}")
    try:
        query = translate_for(ProcessRanks(ctx), frame.lazy(), pl.QueryOptFlags())
    except Unsupported as unsupported:
        raise Unsupported(f"spanmem cannot run {unsupported}") from None

    def in_budget(node: LogicalPlan) -> LogicalPlan:
        if isinstance(node, nodes.InMemory) and isinstance(node.rows, FrameRows | KeptRows):
            return nodes.InMemory(node.rows.open(ctx))
        return node

    return transform_up(query.plan, in_budget)


def extend(plan: LogicalPlan, step: Callable[[pl.LazyFrame], pl.LazyFrame]) -> LogicalPlan:
    """Add to a plan what ``step`` does to a lazy frame of its rows.

    A column that is only passed on keeps its type, even one that Polars lacks.
    """
    known = {field.name: _dtype_of(field.type) for field in plan.schema}
    schema = pl.Schema({name: dtype or pl.Binary() for name, dtype in known.items()})
    stand_in = StandIn(plan, schema, _ANY_ROWS, {})
    try:
        extended = translate(step(stand_in.scan), pl.QueryOptFlags(), checks_types=False).plan
        for expr in _new_expressions(extended, plan):
            _check_arguments(expr)
    except Unsupported as unsupported:
        raise Unsupported(f"spanmem cannot run {unsupported}") from None
    return extended


def _dtype_of(type: pa.DataType) -> Any:
    """Return the dtype that Polars would give a column, or None if we could not convert it back."""
    try:
        dtype = dtypes.to_polars(type)
        dtypes.to_arrow(dtype)
    except Unsupported:
        return None
    return None if pl.Struct([]) in dtypes.parts_of(dtype) else dtype


def _new_expressions(extended: LogicalPlan, plan: LogicalPlan) -> Iterator[Expr]:
    old = set(bottom_up(plan))
    for node in bottom_up(extended):
        match node:
            case nodes.Filter() if node not in old:
                yield from walk(node.predicate)
            case nodes.Project() if node not in old:
                yield from (part for _, expr in node.columns for part in walk(expr))
            case nodes.Aggregate() if node not in old:
                arguments = filter(None, (call.argument for _, call in node.aggregates))
                yield from (part for expr in arguments for part in walk(expr))


def _check_arguments(expr: Expr) -> None:
    """Refuse a function of a column that Polars would misunderstand."""
    for argument in expr.arguments if isinstance(expr, Call) else ():
        if not isinstance(argument, ColumnRef):
            continue
        if _dtype_of(argument.type) is None:
            raise Unsupported(f"an expression of {argument.name!r}, whose type is {argument.type}")
        assert isinstance(expr, Call)
        if types.has_category_order(argument.type) and expr.function in _ORDERING_FUNCTIONS:
            raise Unsupported(
                f"a comparison of {argument.name!r}, whose categories have an order that Polars "
                "does not know; cast it to pl.Enum([...]) for that order, or to pl.String"
            )
