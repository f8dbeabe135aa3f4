"""Checks the arguments of `Dataset`'s steps, and builds the logical nodes that they stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.query.expr.nodes import AggregateCall, column
from spanmem.query.functions.aggregates import result_type
from spanmem.query.logical.join import JOIN_TYPES, Join, JoinSpec
from spanmem.query.logical.nodes import Aggregate, Project, Sort, SortKey
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table import schemas, types
from spanmem.table.schemas import find_column

_AGGREGATES = ("sum", "count", "min", "max", "mean", "var", "std", "count_distinct")
"""The aggregates that `Grouping.agg` takes by name."""


def listed(names: Any) -> list[Any]:
    """Flatten a name, or nested lists of names, into one list."""
    if isinstance(names, list | tuple):
        return [name for item in names for name in listed(item)]
    return [names]


def columns(schema: pa.Schema, names: Any, what: str, at_least: int = 1) -> list[str]:
    """Return the columns that the operation ``what`` was given, which must exist and differ."""
    found = listed(names)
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


def sort(plan: LogicalPlan, by: Any, descending: Any) -> LogicalPlan:
    names, directions = keys(plan.schema, by, "sort"), listed(descending)
    if not all(isinstance(direction, bool | np.bool_) for direction in directions):
        raise TypeError(f"descending is a boolean or a list of them, not {descending!r}")
    if isinstance(descending, list | tuple) and len(directions) != len(names):
        raise ValueError(
            f"descending has {len(directions)} entries, but there are {len(names)} keys"
        )
    all_directions = (directions * len(names))[: len(names)]
    return Sort(plan, tuple(map(SortKey, names, map(bool, all_directions))))


def rename(plan: LogicalPlan, names: Mapping[str, str]) -> LogicalPlan:
    if not isinstance(names, Mapping) or not all(isinstance(n, str) for n in names.values()):
        raise TypeError(f"rename takes a dict of old names to new ones, not {names!r}")
    schema = plan.schema
    columns(schema, list(names), "rename", at_least=0)
    renamed = Project(plan, tuple((names.get(n, n), column(schema, n)) for n in schema.names))
    schemas.with_distinct_names(renamed.schema)
    return renamed


def join(
    left: LogicalPlan,
    right: LogicalPlan,
    on: Any,
    left_on: Any,
    right_on: Any,
    how: str,
    suffix: str,
    nulls_equal: bool,
) -> LogicalPlan:
    if how not in JOIN_TYPES:
        raise ValueError(f"how must be one of {', '.join(JOIN_TYPES)}, not {how!r}")
    if not isinstance(suffix, str):
        raise TypeError(f"suffix must be a string, not {suffix!r}")
    if not (on is not None) == (left_on is None) == (right_on is None):
        raise ValueError("give the keys of a join either as on, or as both left_on and right_on")
    names = [listed(on)] * 2 if on is not None else [listed(left_on), listed(right_on)]
    if len(names[0]) != len(names[1]) or not names[0]:
        raise ValueError(f"a join needs keys in pairs, not {names[0]} and {names[1]}")
    sides = left.schema, right.schema
    spec = JoinSpec.of(sides, names, on is not None, how, suffix, bool(nulls_equal))
    return Join(left, right, spec)


def group_by(plan: LogicalPlan, by: list[str], given: Mapping[str, object]) -> LogicalPlan:
    if not given:
        raise ValueError("agg needs an aggregate, such as n=(None, 'count'); or use distinct")
    calls = tuple((name, _aggregate_call(plan.schema, name, each)) for name, each in given.items())
    grouped = Aggregate(plan, tuple(by), calls)
    schemas.with_distinct_names(grouped.schema)
    return grouped


def _aggregate_call(schema: pa.Schema, name: str, given: object) -> AggregateCall:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(f"give {name} as (column, aggregate), not as {given!r}")
    source, function = given
    if not isinstance(function, str) or function not in _AGGREGATES:
        raise ValueError(
            f"{function!r} is not an aggregate, for {name} of column {source!r}; "
            f"choose from {', '.join(_AGGREGATES)}"
        )
    if source is None:
        if function != "count":
            raise ValueError(f"{function} needs a column, for {name}; only count takes None")
        return AggregateCall(function, None, pa.int64())
    find_column(schema, source, "the dataset")
    argument = column(schema, source)
    type = result_type(function, argument.type)
    if type is None:
        raise TypeError(
            f"cannot take the {function} of column {source!r}, which is {argument.type}"
        )
    return AggregateCall(function, argument, type)
