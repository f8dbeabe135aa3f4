"""The rule that drops each column as early as it can, so that it is not read, computed or carried.

A shared sub-plan keeps the columns that any of its readers needs, and stays shared. Each reader of
a scan gets a scan of its own columns.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace

import pyarrow as pa

from spanmem.query.expr.nodes import AggregateCall
from spanmem.query.expr.traversal import columns_of
from spanmem.query.logical.join import LEFT, RIGHT, Join, JoinSpec
from spanmem.query.logical.nodes import (
    Aggregate,
    Distinct,
    Filter,
    InMemory,
    Project,
    Repartition,
    RowIndex,
    Scan,
    Slice,
    Sort,
    Union,
    select,
)
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes

_ROW_COUNT = AggregateCall("count", None, pa.int64())


def push_down_projection(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan in which each node gives only the columns that its readers need."""
    nodes = bottom_up(plan)
    shared = shared_nodes(nodes)
    needed = defaultdict[LogicalPlan, set[str]](set, {plan: set(plan.schema.names)})
    asked: dict[LogicalPlan, Sequence[Set[str]]] = {}
    for node in reversed(nodes):
        asked[node] = _columns_read(node, needed[node])
        for source, names in zip(node.inputs, asked[node], strict=True):
            needed[source] |= names

    narrowed: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        # These two run in one pipeline with their input, where a spare column costs nothing.
        takes_any = isinstance(node, Project) or (
            isinstance(node, Filter) and isinstance(node.input, Filter) and node.input not in shared
        )
        inputs = []
        for source, names in zip(node.inputs, asked[node], strict=True):
            given = _narrow_scan(source, names) if isinstance(source, Scan) else narrowed[source]
            inputs.append(given if takes_any else _only(given, names))
        made = _rebuilt(node, inputs, needed[node])
        is_computed_once = node in shared and not isinstance(node, Scan | InMemory)
        narrowed[node] = _only(made, needed[node]) if is_computed_once else made
    return narrowed[plan]


def _columns_read(node: LogicalPlan, needed: Set[str]) -> Sequence[Set[str]]:
    """List the columns that each input must give, for a node to give the ``needed`` ones."""
    match node:
        case Project():
            return [set(columns_of(expr for name, expr in node.columns if name in needed))]
        case Filter():
            return [{*needed, *columns_of([node.predicate])}]
        case Join():
            spec = _narrow_spec(node.spec, needed)
            return [set(spec.columns_read(LEFT)), set(spec.columns_read(RIGHT))]
        case Aggregate():
            arguments = (call.argument for name, call in node.aggregates if name in needed)
            return [{*node.keys, *columns_of(filter(None, arguments))}]
        case Sort():
            return [{*needed, *(key.name for key in node.keys)}]
        case Distinct() | Repartition():
            return [{*needed, *node.keys}]
        case RowIndex():
            return [needed - {node.name}]
        case Slice() | Union():
            return [needed] * len(node.inputs)
    return [set(source.schema.names) for source in node.inputs]


def _rebuilt(node: LogicalPlan, inputs: Sequence[LogicalPlan], needed: Set[str]) -> LogicalPlan:
    """Put a node on its narrowed inputs, without what it computes that is not needed."""
    match node:
        case Project() if len(needed) < len(node.columns):
            return Project(inputs[0], tuple(each for each in node.columns if each[0] in needed))
        case Join() if len(needed) < len(node.spec.outputs):
            return Join(inputs[LEFT], inputs[RIGHT], _narrow_spec(node.spec, needed))
        case Aggregate() if any(name not in needed for name, _ in node.aggregates):
            kept = tuple(each for each in node.aggregates if each[0] in needed)
            first_name, _ = node.aggregates[0]
            return Aggregate(inputs[0], node.keys, kept or ((first_name, _ROW_COUNT),))
        case RowIndex() if node.name not in needed:
            return inputs[0]
    return on_inputs(node, inputs)


def _narrow_spec(spec: JoinSpec, needed: Set[str]) -> JoinSpec:
    if len(needed) == len(spec.outputs):
        return spec
    return replace(spec, outputs=tuple(each for each in spec.outputs if each.name in needed))


def _narrow_scan(scan: Scan, names: Set[str]) -> Scan:
    """Return a scan of these columns. Rows are counted by reading one, if there are none."""
    if len(names) == len(scan.schema):
        return scan
    kept = [name for name in scan.schema.names if name in names]
    return Scan(scan.source.select(kept or [_cheapest_column(scan.schema)]))


def _cheapest_column(schema: pa.Schema) -> str:
    """Choose the first column of a fixed width, or else the first."""
    fixed = (field.name for field in schema if pa.types.is_primitive(field.type))
    return str(next(fixed, schema.names[0]))


def _only(plan: LogicalPlan, names: Set[str]) -> LogicalPlan:
    """Return a plan of only these columns, in the order that they have."""
    if len(names) == len(plan.schema):
        return plan
    return select(plan, [name for name in plan.schema.names if name in names])
