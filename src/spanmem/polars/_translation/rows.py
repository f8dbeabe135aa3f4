"""Translates the nodes that choose, compute, number, sort or concatenate rows.

Each function is a `NodeTranslation`, and is called with Polars' plan moved to its node.
"""

from collections.abc import Sequence
from typing import Any

from spanmem.errors import Unsupported
from spanmem.polars._translation import scans
from spanmem.polars._translation.aggregates import AggregateScope
from spanmem.polars._translation.builder import (
    PlanBuilder,
    all_columns,
    filtered,
    project,
    rows_reached,
    sliced,
    with_row_index,
)
from spanmem.query.expr.nodes import Expr
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan

Inputs = Sequence[LogicalPlan]


def translate_filter(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    scope = _scope(builder, viewed, inputs)
    plan, (predicate,) = scope.for_each_row([scope.translate(viewed.predicate.node)])
    return nodes.select(filtered(plan, predicate), inputs[0].schema.names)


def translate_simple_projection(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs
) -> LogicalPlan:
    return nodes.select(inputs[0], builder.polars_plan.column_names())


def translate_select(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    """Give one row if every expression is a scalar, and else repeat the scalars for each row."""
    scope = _scope(builder, viewed, inputs)
    columns = _columns(builder, scope, viewed.expr)
    if columns and all(map(scope.is_scalar, columns.values())):
        return scope.for_each_group(columns)
    _check_broadcast(scope, viewed, columns)
    plan, exprs = scope.for_each_row(list(columns.values()))
    return project(plan, dict(zip(columns, exprs, strict=True)))


def translate_reduce(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    scope = _scope(builder, viewed, inputs)
    return scope.for_each_group(_columns(builder, scope, viewed.exprs))


def translate_with_columns(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs
) -> LogicalPlan:
    scope = _scope(builder, viewed, inputs)
    columns = _columns(builder, scope, viewed.exprs)
    _check_broadcast(scope, viewed, columns)
    plan, exprs = scope.for_each_row(list(columns.values()))
    return project(plan, all_columns(inputs[0]) | dict(zip(columns, exprs, strict=True)))


def translate_sort(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    is_stable, nulls_last, descending = viewed.sort_options
    scope = _scope(builder, viewed, inputs)
    plan, exprs = scope.for_each_row([scope.translate(key.node) for key in viewed.by_column])
    plan, names = builder.with_keys(plan, exprs)
    keys = tuple(
        nodes.SortKey(name, _option(descending, index), not _option(nulls_last, index))
        for index, name in enumerate(names)
    )
    rows = viewed.slice
    plan = nodes.Sort(plan, keys, rows_reached(rows))
    if not is_stable:
        builder.unstable_sorts.add(plan)
    if rows and rows[0]:
        plan = sliced(plan, rows)
    return nodes.select(plan, inputs[0].schema.names)


def translate_slice(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    return sliced(inputs[0], (viewed.offset, viewed.len))


def translate_union(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    layouts = [(plan.schema.names, plan.schema.types) for plan in inputs]
    if any(layout != layouts[0] for layout in layouts):
        raise Unsupported("a concat of frames whose columns differ")
    return sliced(nodes.Union(tuple(inputs)), viewed.slice)


def translate_function(builder: PlanBuilder, node: int, viewed: Any, inputs: Inputs) -> LogicalPlan:
    match viewed.function:
        case ("rechunk",) | ("hint_sorted", _):
            return inputs[0]
        case "row_index", name, offset:
            return with_row_index(inputs[0], builder.polars_plan.stable_name(name), offset)
        case "fast_count", paths, scan_type, _:
            return scans.translate_count(builder, paths, scan_type)
    raise Unsupported(f"the step {viewed.function[0]}")


def _scope(builder: PlanBuilder, viewed: Any, inputs: Inputs) -> AggregateScope:
    """Prepare to translate expressions of a node's input."""
    builder.polars_plan.move_to(viewed.input)
    return AggregateScope(builder, inputs[0])


def _columns(builder: PlanBuilder, scope: AggregateScope, named: Sequence[Any]) -> dict[str, Expr]:
    return {builder.name_of(each): scope.translate(each.node) for each in named}


def _check_broadcast(scope: AggregateScope, viewed: Any, columns: dict[str, Expr]) -> None:
    if not viewed.should_broadcast and any(map(scope.is_scalar, columns.values())):
        raise Unsupported("a frame whose columns have differing lengths")


def _option(values: Sequence[bool], key: int) -> bool:
    """Return a sort's option for one key. A single value holds for all keys."""
    return values[key if len(values) > 1 else 0]
