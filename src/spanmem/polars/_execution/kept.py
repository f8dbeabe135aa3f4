"""The results of ``execute``, which stay on the ranks."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from spanmem.context import Context
from spanmem.polars._execution import jobs
from spanmem.polars._execution.plan_frames import PlanFrame
from spanmem.polars._execution.ranks import Held, Ranks, held_in_session
from spanmem.polars._sources.frames import to_frame
from spanmem.polars._sources.stand_ins import IntegerStatistics
from spanmem.polars._translation.aggregates import COUNT_ROWS
from spanmem.polars._translation.plans import Query
from spanmem.query.expr.nodes import AggregateCall, column
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.physical.scans.memory import MemoryScan

_HEAD_ROWS = 5
_MAX_DESCRIBED_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class KeptRows:
    """The `RowsHandle` of rows that the ranks hold. They are freed once no plan has it."""

    token: int
    schema: pa.Schema
    held: Held | None

    def open(self, ctx: Context) -> MemoryScan:
        held = held_in_session(ctx) if self.held is None else self.held
        if self.token not in held:
            raise RuntimeError("the engine that kept this result is closed, and so it is gone")
        rows: MemoryScan = held[self.token]
        return rows


class KeptResult:
    """What ``LazyFrame.execute`` returns: rows that the engine's ranks keep, spillable.

    They are freed when this and the lazy frames made from it are gone, or when the engine closes.
    """

    def __init__(self, _frame: PlanFrame) -> None:
        self._frame = _frame

    @property
    def n_rows_total(self) -> int:
        """The number of rows on all ranks."""
        return self._frame.rows

    @property
    def head(self) -> pl.DataFrame:
        """The first five rows."""
        query = self._frame.query
        table, _ = self._frame.ranks.run(jobs.collect, nodes.Slice(query.plan, 0, _HEAD_ROWS))
        return to_frame(table, query.schema)

    def lazy(self) -> pl.LazyFrame:
        """Return a lazy frame of the rows. Any other engine fetches them, a batch at a time."""
        return self._frame.lazy()

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}: {dtype}" for name, dtype in self._frame.query.schema.items())
        return f"<spanmem.polars.KeptResult of {self.n_rows_total:,} rows: {columns}>"


def keep(engine: object, ranks: Ranks, query: Query, on_end: Callable[[str], None]) -> KeptResult:
    """Run a query, and leave its rows on the ranks. ``on_end`` gets the account of the run."""
    rows = KeptRows(ranks.new_token(), query.plan.schema, ranks.held)
    weakref.finalize(rows, ranks.release, rows.token)
    on_end(ranks.run(jobs.keep, query.plan, rows.token))
    plan = nodes.InMemory(rows)
    return KeptResult(PlanFrame(engine, ranks, Query(plan, query.schema), *_measure(ranks, plan)))


def _measure(ranks: Ranks, plan: LogicalPlan) -> tuple[int, dict[str, IntegerStatistics]]:
    """Count the rows, and find the ranges from which Polars estimates the size of a join."""
    keys = [field for field in plan.schema if _may_be_dense(field.type)][:_MAX_DESCRIBED_COLUMNS]
    aggregates = [COUNT_ROWS]
    for field in keys:
        values = column(plan.schema, field.name)
        aggregates.append(AggregateCall("count", values, pa.int64()))
        aggregates += [AggregateCall(name, values, field.type) for name in ("min", "max")]
    named = tuple((str(number), aggregate) for number, aggregate in enumerate(aggregates))
    table, _ = ranks.run(jobs.collect, nodes.Aggregate(plan, (), named))
    assert table is not None
    found = (pl.Series(values).to_physical().item() for values in table.columns)
    rows, statistics = next(found), {}
    for field, count, least, greatest in zip(keys, found, found, found, strict=False):
        if count:
            statistics[field.name] = IntegerStatistics(rows - count, least, greatest)
    return rows, statistics


def _may_be_dense(type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_date(type) or pa.types.is_timestamp(type))
