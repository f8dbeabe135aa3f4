"""`PlanBuilder`, which the translations of all nodes share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars import dtypes, expressions
from spanmem.polars._private_api import PolarsPlan
from spanmem.query.expr.nodes import ColumnRef, Expr, Literal, column
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join, JoinColumn, JoinSpec
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table import types

HELPER_PREFIX = "__spanmem_"
_ALL_ROWS = (1 << 32) - 1
"""The length that Polars gives a slice with no end. We may have more rows than that."""


class PlanBuilder:
    """Makes the pieces of a logical plan that several of Polars' nodes need."""

    def __init__(self, polars_plan: PolarsPlan) -> None:
        self.polars_plan = polars_plan
        self.restoring_sorts: set[LogicalPlan] = set()
        """The sorts that only keep an order which Polars promises. See row_order.py."""
        self.unstable_sorts: set[LogicalPlan] = set()
        """The sorts that may give ties in any order."""
        self._names = Counter[str]()

    def new_name(self, purpose: str) -> str:
        """Name a column that only the translation needs."""
        self._names[purpose] += 1
        return f"{HELPER_PREFIX}{purpose}_{self._names[purpose]}"

    def expression(
        self, node: int, plan: LogicalPlan, hook: expressions.Hook = lambda node, viewed: None
    ) -> Expr:
        """Translate an expression of each row of ``plan``, where Polars' plan has been moved to."""
        polars_plan = self.polars_plan
        return expressions.translate(polars_plan, node, plan.schema, hook, lambda: polars_plan.text)

    def name_of(self, named_expression: Any) -> str:
        return self.polars_plan.stable_name(named_expression.output_name)

    def with_keys(
        self, plan: LogicalPlan, keys: Sequence[Expr]
    ) -> tuple[LogicalPlan, tuple[str, ...]]:
        """Add a column for each key that is not one already, and name the keys' columns."""
        names, added = [], {}
        for key in keys:
            check_key(key)
            if isinstance(key, ColumnRef) and key.name not in names:
                names.append(key.name)
            else:
                names.append(self.new_name("key"))
                added[names[-1]] = key
        return with_columns(plan, added), tuple(names)

    def numbered(self, plan: LogicalPlan) -> tuple[LogicalPlan, str]:
        """Add a column of row numbers, by which `in_order` can restore the rows' order."""
        name = self.new_name("row")
        return nodes.RowIndex(plan, name), name

    def in_order(self, plan: LogicalPlan, row_numbers: Sequence[str]) -> LogicalPlan:
        """Sort by some row numbers, unless it turns out that nothing depends on the order."""
        if not row_numbers:
            return plan
        restored = nodes.Sort(plan, tuple(map(nodes.SortKey, row_numbers)))
        self.restoring_sorts.add(restored)
        return restored

    def broadcast(
        self, plan: LogicalPlan, values: LogicalPlan, keys: tuple[str, ...] = ()
    ) -> LogicalPlan:
        """Give each row, in order, the columns of the one row of ``values`` that has its keys."""
        plan, row_number = self.numbered(plan)
        outputs = [JoinColumn(name, (name, None)) for name in plan.schema.names]
        added = [name for name in values.schema.names if name not in keys]
        outputs += [JoinColumn(name, (None, name)) for name in added]
        spec = JoinSpec("inner", bool(keys), (keys, keys), tuple(outputs))
        return self.in_order(Join(plan, values, spec), [row_number])


def check_key(key: Expr) -> None:
    if not types.is_flat(key.type):
        raise Unsupported(f"a key of the nested type {key.type}")


def project(plan: LogicalPlan, columns: Mapping[str, Expr]) -> LogicalPlan:
    """Return a plan of these columns, which is ``plan`` itself if they are its own."""
    are_unchanged = (
        isinstance(expr, ColumnRef) and expr.name == name for name, expr in columns.items()
    )
    if list(columns) == plan.schema.names and all(are_unchanged):
        return plan
    return nodes.Project(plan, tuple(columns.items()))


def all_columns(plan: LogicalPlan) -> dict[str, Expr]:
    return {name: column(plan.schema, name) for name in plan.schema.names}


def with_columns(plan: LogicalPlan, columns: Mapping[str, Expr]) -> LogicalPlan:
    """Add columns, or replace those of the same names."""
    return project(plan, {**all_columns(plan), **columns}) if columns else plan


def sliced(plan: LogicalPlan, rows: Sequence[int] | None) -> LogicalPlan:
    """Apply the offset and the length that Polars has pushed into a node, if it has."""
    if rows is None:
        return plan
    return nodes.Slice(plan, rows[0], rows[1] if rows[1] < _ALL_ROWS else None)


def rows_reached(rows: Sequence[int] | None) -> int | None:
    """Return how many of the first rows a slice needs, or None if it may need all."""
    return rows[0] + rows[1] if rows and rows[0] >= 0 and rows[1] < _ALL_ROWS else None


def filtered(plan: LogicalPlan, predicate: Expr) -> LogicalPlan:
    if predicate.type != pa.bool_():
        raise Unsupported(f"a filter by values of the type {predicate.type}")
    is_true = isinstance(predicate, Literal) and predicate.value.as_py()
    return plan if is_true else nodes.Filter(plan, predicate)


def with_row_index(plan: LogicalPlan, name: str, offset: int) -> LogicalPlan:
    """Number the rows in a first column, which has the type of Polars' indices."""
    plan = nodes.RowIndex(plan, name, offset)
    index = cast(column(plan.schema, name), dtypes.to_arrow(pl.get_index_type()))
    return with_columns(plan, {name: index})
