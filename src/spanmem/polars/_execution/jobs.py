"""The functions that run on the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from spanmem.polars._execution.progress import reporting
from spanmem.polars._execution.ranks import Rank
from spanmem.query import actions
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.physical.plan import PlanNode
from spanmem.query.planning import physical_plan
from spanmem.table.table import Table


def explain(rank: Rank, plan: LogicalPlan) -> str:
    return "\n".join(physical_plan(rank.ctx, plan).explain())


def collect(rank: Rank, plan: LogicalPlan) -> tuple[pa.Table | None, str]:
    """Return all rows, and the account of the run."""
    operators = physical_plan(rank.ctx, plan)
    with reporting(rank.ctx, operators, rank.on_progress):
        table = actions.collect(rank.ctx, operators, rank.root)
    return None if table is None else _with_a_column(table), _account_of(operators)


def keep(rank: Rank, plan: LogicalPlan, token: int) -> str:
    """Hold this rank's rows under a token, and return the account of the run."""
    operators = physical_plan(rank.ctx, plan)
    with reporting(rank.ctx, operators, rank.on_progress):
        rank.held[token] = actions.keep(rank.ctx, operators)
    return _account_of(operators)


@dataclass(frozen=True)
class _Cursor:
    operators: PlanNode
    tables: Iterator[Table]


def open_cursor(rank: Rank, plan: LogicalPlan, token: int) -> None:
    """Make all of a plan's collective calls, so that each rank can then be read by itself."""
    operators = physical_plan(rank.ctx, plan)
    with reporting(rank.ctx, operators, rank.on_progress):
        tables = actions.iter_batches(rank.ctx, operators, None, False)
    rank.held[token] = _Cursor(operators, tables)


def next_table(rank: Rank, token: int) -> pa.Table | str:
    """Return this rank's next rows, outside the budget, or at the end the account of the run."""
    if token not in rank.held:
        raise RuntimeError("the engine that made these batches is closed")
    cursor: _Cursor = rank.held[token]
    with reporting(rank.ctx, cursor.operators, rank.on_progress):
        table = next(cursor.tables, None)
    if table is None:
        return _account_of(cursor.operators)
    batches = list(table.arrow_batches(lending=False))
    return _with_a_column(pa.Table.from_batches(batches, table.schema))


def _with_a_column(table: pa.Table) -> pa.Table:
    """A table of no columns would forget its rows when it is pickled."""
    return table if table.num_columns else pa.table({"": pa.nulls(table.num_rows)})


def _account_of(operators: PlanNode) -> str:
    return "\n".join(operators.explain(measured=True))
