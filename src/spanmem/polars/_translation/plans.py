"""Walks Polars' optimised plan, and translates each node onto the translations of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars._private_api import PolarsPlan, kind_of, read_plan
from spanmem.polars._translation import grouping, joins, rows, scans
from spanmem.polars._translation.builder import PlanBuilder, project
from spanmem.polars._translation.row_order import drop_unseen_sorts
from spanmem.query.expr.nodes import column
from spanmem.query.logical.plan import LogicalPlan

NodeTranslation = Callable[[PlanBuilder, int, Any, Sequence[LogicalPlan]], LogicalPlan]
"""Takes the builder, a node, its view, and the logical plans of its inputs."""

_TRANSLATIONS: dict[str, NodeTranslation] = {
    "Scan": scans.translate_scan,
    "DataFrameScan": scans.translate_frame,
    "Cache": lambda builder, node, viewed, inputs: inputs[0],
    "Filter": rows.translate_filter,
    "SimpleProjection": rows.translate_simple_projection,
    "Select": rows.translate_select,
    "Reduce": rows.translate_reduce,
    "HStack": rows.translate_with_columns,
    "Sort": rows.translate_sort,
    "Slice": rows.translate_slice,
    "Union": rows.translate_union,
    "MapFunction": rows.translate_function,
    "GroupBy": grouping.translate_group_by,
    "Distinct": grouping.translate_distinct,
    "Join": joins.translate_join,
    "HConcat": joins.translate_horizontal_concat,
}
_DESCRIPTIONS = {
    "PythonScan": "a source written in Python, or a result that other ranks keep",
    "Sink": "a lazy sink",
    "MergeSorted": "merge_sorted",
}


@dataclass(frozen=True)
class Query:
    """A translated query. ``schema`` has Polars' dtypes, which say more than Arrow's types."""

    plan: LogicalPlan
    schema: pl.Schema


def translate(lf: pl.LazyFrame, flags: pl.QueryOptFlags, checks_types: bool = True) -> Query:
    """Translate a query. Raises Polars' own error if it is invalid, and else `Unsupported`.

    ``checks_types`` makes sure that each column has just the type that Polars gives it in Arrow.
    """
    query = read_plan(lf, flags, _translate_plan)
    if checks_types:
        _check_types(query.plan.schema, dtypes.to_arrow_schema(query.schema))
    return query


def _translate_plan(polars_plan: PolarsPlan) -> Query:
    schema = pl.Schema(polars_plan.schema())
    builder = PlanBuilder(polars_plan)
    plan = drop_unseen_sorts(_translate_nodes(builder), builder)
    names = {name: polars_plan.stable_name(name) for name in schema}
    plan = project(plan, {name: column(plan.schema, own) for name, own in names.items()})
    return Query(plan, schema)


def _translate_nodes(builder: PlanBuilder) -> LogicalPlan:
    """Translate each node after its inputs. A plan may be too deep to recurse over."""
    polars_plan = builder.polars_plan
    translated: dict[int, LogicalPlan] = {}
    cached: dict[int, LogicalPlan] = {}
    waiting: list[tuple[int, Any]] = [(polars_plan.root, None)]
    while waiting:
        node, viewed = waiting.pop()
        polars_plan.move_to(node)
        is_first_visit = viewed is None
        if is_first_visit:
            viewed = polars_plan.view()
        kind = kind_of(viewed)
        if kind not in _TRANSLATIONS:
            raise Unsupported(_DESCRIPTIONS.get(kind, f"the step {kind}"))
        if kind == "Cache" and viewed.id_ in cached:
            translated[node] = cached[viewed.id_]
            continue
        inputs = polars_plan.inputs()
        if is_first_visit and inputs:
            waiting.append((node, viewed))
            waiting += [(each, None) for each in reversed(inputs) if each not in translated]
            continue
        plans = [translated[each] for each in inputs]
        translated[node] = _TRANSLATIONS[kind](builder, node, viewed, plans)
        if kind == "Cache":
            cached[viewed.id_] = translated[node]
    return translated[polars_plan.root]


def _check_types(found: pa.Schema, wanted: pa.Schema) -> None:
    for field, type in zip(found, wanted.types, strict=True):
        if field.type != type:
            raise Unsupported(f"the column {field.name!r}, which would be {field.type}, not {type}")
