"""The rule that tests each condition as early as it can, so that fewer rows are read and carried.

A condition that could raise stays where it is, and so sees no row that it would not have seen. No
condition goes into a shared sub-plan, whose other readers need the other rows. A `RankFilter` is
left as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.expr.nodes import ColumnRef, Expr, column
from spanmem.query.expr.traversal import columns_of, conjunction, conjuncts, substitute
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.logical.join import LEFT, RIGHT, Join
from spanmem.query.logical.nodes import (
    Aggregate,
    Distinct,
    Filter,
    Project,
    Repartition,
    Sort,
    Union,
)
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes
from spanmem.table import types

_MAX_MOVING = 64
"""The most conditions that move down together, which keeps the work linear in a plan's depth."""

_Columns = Mapping[str, Expr]
"""For some of a node's columns, the column of an input on which a condition can be tested."""


@dataclass(frozen=True)
class _Route:
    """Says where the conditions that reach a node go: ``above`` it, or ``down`` to each input."""

    above: Sequence[Expr]
    down: Sequence[Sequence[Expr]]


def push_down_filter(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan in which each condition lies as near to the scans as gives the same rows."""
    nodes = bottom_up(plan)
    shared = shared_nodes(nodes)
    routes: dict[LogicalPlan, _Route] = {}
    arriving: dict[LogicalPlan, Sequence[Expr]] = {}
    for node in reversed(nodes):
        conditions = arriving.get(node, ())
        if type(node) is Filter:
            if not conditions and (node.input in shared or not _can_move(node)):
                continue
            route = _dissolved(node, conditions)
        elif conditions:
            route = _route(node, conditions)
        else:
            continue
        routes[node] = route
        sent = zip(node.inputs, route.down, strict=True)
        arriving.update((source, down) for source, down in sent if source not in shared)
    if not routes:
        return plan

    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        inputs = [rebuilt[source] for source in node.inputs]
        if node not in routes:
            rebuilt[node] = on_inputs(node, inputs)
            continue
        for index, source in enumerate(node.inputs):
            if source in shared:
                inputs[index] = _filtered(inputs[index], routes[node].down[index])
        made = inputs[0] if type(node) is Filter else on_inputs(node, inputs)
        rebuilt[node] = _filtered(made, routes[node].above)
    return rebuilt[plan]


def _filtered(plan: LogicalPlan, conditions: Sequence[Expr]) -> LogicalPlan:
    return Filter(plan, conjunction(list(dict.fromkeys(conditions)))) if conditions else plan


def _can_move(node: Filter) -> bool:
    """Say whether any of a filter's conditions can go below its input."""
    if not node.input.inputs:
        return False
    (movable,) = _dissolved(node, ()).down
    if type(node.input) is Filter or not movable:
        return bool(movable)
    return any(_route(node.input, movable).down)


def _dissolved(node: Filter, arriving: Sequence[Expr]) -> _Route:
    """Route a filter's own conditions, and those that reach it. The route replaces the filter."""
    fixed, movable = list[Expr](), list[Expr]()
    for condition in conjuncts(node.predicate):
        is_fixed = can_fail(condition) or not columns_of([condition])
        (fixed if is_fixed else movable).append(condition)
    movable += arriving
    return _Route(fixed + movable[_MAX_MOVING:], [movable[:_MAX_MOVING]])


def _route(node: LogicalPlan, conditions: Sequence[Expr]) -> _Route:
    """Send each condition to every input on which it can be tested."""
    passages = _passages(node)
    above: list[Expr] = []
    down: list[list[Expr]] = [[] for _ in node.inputs]
    for condition in conditions:
        names = set(columns_of([condition]))
        is_sent = False
        for sent, columns in zip(down, passages, strict=False):
            if names <= columns.keys():
                sent.append(substitute(condition, columns))
                is_sent = True
        if not is_sent:
            above.append(condition)
    return _Route(above, down)


def _passages(node: LogicalPlan) -> Sequence[_Columns]:
    """List for each input the columns whose conditions may go to it, or give an empty list."""
    match node:
        case Project():
            return [{name: expr for name, expr in node.columns if isinstance(expr, ColumnRef)}]
        case Union():
            return [_unchanged(node.schema, node.schema.names)] * len(node.inputs)
        case _ if not node.inputs or any(map(types.has_category_order, node.schema.types)):
            return []  # The order of the categories may rest on the rows that a filter drops.
        case Sort(limit=None) | Repartition():
            return [_unchanged(node.schema, node.schema.names)]
        case Aggregate() | Distinct():
            keys = [key for key in node.keys if _equal_keys_are_alike(node.schema.field(key).type)]
            return [_unchanged(node.schema, keys)]
        case Join():
            return _join_passages(node)
    return []


def _unchanged(schema: pa.Schema, names: Sequence[str]) -> _Columns:
    return {name: column(schema, name) for name in names}


def _equal_keys_are_alike(type: pa.DataType) -> bool:
    """Say whether no function can tell equal keys apart, as one can 0.0 and -0.0."""
    return not pa.types.is_floating(types.plain(type))


def _join_passages(join: Join) -> list[_Columns]:
    """A condition goes to a side that is never filled with nulls. One on keys goes to both."""
    spec, schemas = join.spec, (join.left.schema, join.right.schema)
    passages: list[dict[str, Expr]] = [{}, {}]
    for output in spec.outputs:
        side = output.side
        other = RIGHT if side == LEFT else LEFT
        if output.is_shared or spec.keeps_unmatched(other):
            continue
        own = passages[side][output.name] = column(schemas[side], output.source)
        if output.source in spec.keys[side]:
            paired = column(schemas[other], spec.keys[other][spec.keys[side].index(output.source)])
            if paired.type == own.type and _equal_keys_are_alike(own.type):
                passages[other][output.name] = paired
    return list(passages)
