"""Builds the steps that are given Polars' expressions, which keep Polars' rules.

The translation lies in a higher layer, `spanmem.polars`. It is loaded only when such an expression
is met, and so only by a program that has imported Polars.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spanmem.device.arrays import loaded_class
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table.schemas import find_column


def is_expression(value: object) -> bool:
    return isinstance(value, loaded_class("polars", "Expr"))


def are_expressions(given: Mapping[str, object], operation: str) -> bool:
    """Say whether a step's keywords are Polars' expressions. Raises if only some of them are."""
    others = [name for name, value in given.items() if not is_expression(value)]
    if 0 < len(others) < len(given):
        raise TypeError(
            f"{operation} takes Polars' expressions for all of its columns or for none, but "
            f"{others[0]!r} is {given[others[0]]!r}; write that as an expression too"
        )
    return len(others) < len(given)


def _extend(plan: LogicalPlan, step: Callable[[Any], Any]) -> LogicalPlan:
    """Add to a plan what ``step`` does to a ``LazyFrame`` of its rows."""
    translator = importlib.import_module("spanmem.polars._dataset_steps")
    extended: LogicalPlan = translator.extend(plan, step)
    return extended


def _as_expressions(plan: LogicalPlan, columns: Sequence[Any]) -> list[Any]:
    """Refer to each named column by its position, since Polars reads some names as patterns."""
    nth = importlib.import_module("polars").nth
    return [
        each if is_expression(each) else nth(find_column(plan.schema, each, "the dataset"))
        for each in columns
    ]


def filter(plan: LogicalPlan, predicate: Any) -> LogicalPlan:
    return _extend(plan, lambda frame: frame.filter(predicate))


def with_columns(plan: LogicalPlan, columns: Mapping[str, Any]) -> LogicalPlan:
    named = [expr.alias(name) for name, expr in columns.items()]
    return _extend(plan, lambda frame: frame.with_columns(named))


def select(plan: LogicalPlan, columns: Sequence[Any]) -> LogicalPlan:
    chosen = _as_expressions(plan, columns)
    return _extend(plan, lambda frame: frame.select(chosen))


def group_by(plan: LogicalPlan, keys: Sequence[str], aggregates: Mapping[str, Any]) -> LogicalPlan:
    by = _as_expressions(plan, keys)
    named = [expr.alias(name) for name, expr in aggregates.items()]
    return _extend(plan, lambda frame: frame.group_by(by).agg(named) if by else frame.select(named))
