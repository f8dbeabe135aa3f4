"""Checks the arguments of `Dataset`'s methods, and builds the plan nodes that they stand for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.query.logical.join import JOIN_TYPES, JoinSpec
from spanmem.query.physical.aggregate.functions import AggregateSpec
from spanmem.query.physical.aggregate.group_by import Distinct, GroupBy
from spanmem.query.physical.dictionary_codes import CastDictionaryCodes, with_wide_codes
from spanmem.query.physical.exchange import in_rank_order
from spanmem.query.physical.join.distributed import DistributedJoin
from spanmem.query.physical.limit import Limit, TopK
from spanmem.query.physical.plan import PlanNode, Projection, in_schema_order, select
from spanmem.query.physical.sort import RangeSort
from spanmem.table import schemas, types
from spanmem.table.schemas import find_column


def _listed(names: Any) -> list[Any]:
    """Flatten a name, or nested lists of names, into one list."""
    if isinstance(names, list | tuple):
        return [name for item in names for name in _listed(item)]
    return [names]


def columns(schema: pa.Schema, names: Any, what: str, at_least: int = 1) -> list[str]:
    """Return the columns that the operation ``what`` was given, which must exist and differ."""
    found = _listed(names)
    if len(found) < at_least:
        raise ValueError(f"{what} needs at least one column")
    for name in found:
        find_column(schema, name, "the dataset")
        if found.count(name) > 1:
            raise ValueError(f"{what} names column {name!r} twice")
    return found


def keys(schema: pa.Schema, names: Any, what: str, at_least: int = 1) -> list[str]:
    """Return `columns` whose types can be the keys of the operation ``what``."""
    found = columns(schema, names, what, at_least)
    for field in map(schema.field, found):
        if not (types.is_ordered if what == "sort" else types.is_flat)(field.type):
            raise TypeError(
                f"column {field.name!r} cannot be a key of {what}, because values of {field.type} "
                "cannot be compared; name columns of flat types"
            )
    return found


def sort(plan: PlanNode, by: Any, descending: Any) -> PlanNode:
    names, directions = keys(plan.schema, by, "sort"), _listed(descending)
    if not all(isinstance(direction, bool | np.bool_) for direction in directions):
        raise TypeError(f"descending is a boolean or a list of them, not {descending!r}")
    if isinstance(descending, list | tuple) and len(directions) != len(names):
        raise ValueError(
            f"descending has {len(directions)} entries, but there are {len(names)} keys"
        )
    signs = [-1 if direction else 1 for direction in (directions * len(names))[: len(names)]]
    return with_wide_codes(lambda source: RangeSort(source, names, signs), plan)


def distinct(plan: PlanNode, on: list[str], first: bool) -> PlanNode:
    return with_wide_codes(lambda source: Distinct(source, on, first), plan)


def head(plan: PlanNode, count: int, ranks: int) -> PlanNode:
    """Limit a plan to its first rows.

    The limit goes below projections, and puts a top-k below a sort.
    """
    if isinstance(plan, Projection):
        return select(head(plan.inputs[0], count, ranks), plan.columns)
    if isinstance(plan, CastDictionaryCodes):
        return CastDictionaryCodes(head(plan.inputs[0], count, ranks), plan.wanted)
    if isinstance(plan, RangeSort) and count:
        plan = RangeSort(TopK(plan.inputs[0], plan.by, plan.signs, count), plan.by, plan.signs)
    return Limit(in_rank_order(plan, ranks), count)


def join(
    left: PlanNode,
    right: PlanNode,
    on: Any,
    left_on: Any,
    right_on: Any,
    how: str,
    suffix: str,
    nulls_equal: bool,
) -> PlanNode:
    if how not in JOIN_TYPES:
        raise ValueError(f"how must be one of {', '.join(JOIN_TYPES)}, not {how!r}")
    if not isinstance(suffix, str):
        raise TypeError(f"suffix must be a string, not {suffix!r}")
    if not (on is not None) == (left_on is None) == (right_on is None):
        raise ValueError("give the keys of a join either as on, or as both left_on and right_on")
    names = [_listed(on)] * 2 if on is not None else [_listed(left_on), _listed(right_on)]
    if len(names[0]) != len(names[1]) or not names[0]:
        raise ValueError(f"a join needs keys in pairs, not {names[0]} and {names[1]}")
    if how in ("semi", "anti"):
        for name in names[1]:
            find_column(right.schema, name, "the right dataset")
        right = right.push_down_projection(in_schema_order(right.schema, names[1]))
    sides = left.schema, right.schema
    spec = JoinSpec.of(sides, names, on is not None, how, suffix, bool(nulls_equal))
    return with_wide_codes(lambda a, b: DistributedJoin(a, b, spec), left, right)


def group_by(plan: PlanNode, by: list[str], given: Mapping[str, object]) -> PlanNode:
    wanted = [AggregateSpec.parse(plan.schema, name, each) for name, each in given.items()]
    if not wanted:
        raise ValueError("agg needs an aggregate, such as n=(None, 'count'); or use distinct")
    fields = [*map(plan.schema.field, by), *(each.field for each in wanted)]
    schemas.with_distinct_names(pa.schema(fields))
    plan = plan.push_down_projection(
        in_schema_order(plan.schema, by, [each.column for each in wanted])
    )
    return with_wide_codes(lambda source: _aggregated(source, by, given), plan)


def _aggregated(plan: PlanNode, by: list[str], given: Mapping[str, object]) -> PlanNode:
    """Plan the aggregates. Each distinct count has a plan of its own, joined to the others."""
    wanted = [AggregateSpec.parse(plan.schema, name, each) for name, each in given.items()]
    names = [*by, *(each.field.name for each in wanted)]
    usual = [each for each in wanted if each.function != "count_distinct"]
    parts: list[PlanNode] = [GroupBy(plan, by, usual)] if usual else []
    for each in wanted:
        if each.function == "count_distinct":
            pairs = in_schema_order(plan.schema, by, [each.column])
            distinct = Distinct(select(plan, {name: name for name in pairs}), pairs)
            parts.append(GroupBy(distinct, by, [replace(each, function="count")]))
    result = parts[0]
    for part in parts[1:]:
        spec = JoinSpec.of((result.schema, part.schema), (by, by), True, "inner", "", True)
        result = DistributedJoin(result, part, spec)
    return select(result, {name: name for name in names})
