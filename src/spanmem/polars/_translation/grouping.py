"""Translates ``group_by`` and ``unique``."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars._translation.aggregates import COUNT_ROWS, AggregateScope
from spanmem.polars._translation.builder import PlanBuilder, check_key, sliced
from spanmem.query.expr.nodes import AggregateCall, Expr, Literal, column
from spanmem.query.functions.registry import call
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join, JoinColumn, JoinSpec
from spanmem.query.logical.plan import LogicalPlan


def translate_group_by(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    options = viewed.options
    if options.dynamic is not None or options.rolling is not None:
        raise Unsupported("group_by_dynamic" if options.dynamic is not None else "rolling")
    builder.polars_plan.move_to(viewed.input)
    whole = AggregateScope(builder, inputs[0])
    plan, key_exprs = whole.for_each_row([whole.translate(key.node) for key in viewed.keys])
    plan, keys = builder.with_keys(plan, key_exprs)
    columns: dict[str, Expr] = {
        builder.name_of(key): column(plan.schema, name)
        for key, name in zip(viewed.keys, keys, strict=True)
    }
    if viewed.maintain_order:
        plan, row_number = builder.numbered(plan)

    scope = AggregateScope(builder, plan, keys)
    for aggregate in viewed.aggs:
        expr = scope.translate(aggregate.node)
        if not scope.is_scalar(expr):
            raise Unsupported("a list of each group's values")
        columns[builder.name_of(aggregate)] = expr
    names, first_rows = list(columns), []
    if viewed.maintain_order:
        first_row = scope.add(AggregateCall("min", column(plan.schema, row_number), pa.int64()))
        columns[first_row.name] = first_row
        first_rows.append(first_row.name)
    plan = builder.in_order(scope.for_each_group(columns), first_rows)
    return sliced(nodes.select(plan, names), options.slice)


def translate_distinct(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    keep, subset, maintains_order, rows = viewed.options
    plan = inputs[0]
    names = plan.schema.names
    keys = tuple(names if subset is None else map(builder.polars_plan.stable_name, subset))
    keys = tuple(dict.fromkeys(keys))
    if not keys:
        raise Unsupported("unique by no columns")
    for key in keys:
        check_key(column(plan.schema, key))
    if len(keys) == len(names) and keep != "none" and not maintains_order:
        keep = "any"
    if maintains_order or keep == "last":
        plan, row_number = builder.numbered(plan)

    match keep:
        case "any" if not maintains_order:
            plan = nodes.Distinct(plan, keys)
        case "any" | "first":
            plan = nodes.Distinct(plan, keys, "first")
        case "last":
            backwards = nodes.Sort(plan, (nodes.SortKey(row_number, descending=True),))
            plan = nodes.Distinct(backwards, keys, "first")
        case "none":
            plan = _rows_without_duplicates(builder, plan, keys)
        case _:
            raise Unsupported(f"unique with keep={keep!r}")
    plan = builder.in_order(plan, [row_number] if maintains_order else [])
    return sliced(nodes.select(plan, names), rows)


def _rows_without_duplicates(
    builder: PlanBuilder, plan: LogicalPlan, keys: tuple[str, ...]
) -> LogicalPlan:
    count = builder.new_name("count")
    counts = nodes.Aggregate(plan, keys, ((count, COUNT_ROWS),))
    is_one = call("equal", column(counts.schema, count), Literal(pa.scalar(1)))
    outputs = tuple(JoinColumn(name, (name, None)) for name in plan.schema.names)
    return Join(plan, nodes.Filter(counts, is_one), JoinSpec("semi", True, (keys, keys), outputs))
