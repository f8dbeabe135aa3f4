"""The results of ``execute``, which stay on the ranks."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from spanmem.context import Context
from spanmem.errors import Unsupported
from spanmem.polars._execution import jobs
from spanmem.polars._execution.batches import stream_frames
from spanmem.polars._execution.ranks import Held, ProcessRanks, Ranks, held_in_session
from spanmem.polars._sources.frames import to_frame
from spanmem.polars._sources.stand_ins import IntegerStatistics, StandIn
from spanmem.polars._translation.aggregates import COUNT_ROWS
from spanmem.polars._translation.plans import Query, translate
from spanmem.query.expr.nodes import AggregateCall, column
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.physical.scan import MemoryScan

_HEAD_ROWS = 5
_MAX_DESCRIBED_COLUMNS = 64
_translating_for: ContextVar[Ranks | None] = ContextVar("spanmem translation", default=None)


def translate_for(ranks: Ranks, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> Query:
    """Translate a query for some ranks, which read the results that they keep in place."""
    previous = _translating_for.set(ranks)
    try:
        return translate(lf, flags)
    finally:
        _translating_for.reset(previous)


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

    def __init__(self, _engine: object, _ranks: Ranks, _query: Query) -> None:
        self._engine = _engine  # Its ranks stop when nothing refers to it.
        self._ranks = _ranks
        self._query = _query
        self._rows, statistics = _measure(_ranks, _query.plan)
        self._stand_in = None
        if _query.schema:
            self._stand_in = StandIn(_query.plan, _query.schema, self._rows, statistics)

    @property
    def n_rows_total(self) -> int:
        """The number of rows on all ranks."""
        return self._rows

    @property
    def head(self) -> pl.DataFrame:
        """The first five rows."""
        table, _ = self._ranks.run(jobs.collect, nodes.Slice(self._query.plan, 0, _HEAD_ROWS))
        return to_frame(table, self._query.schema)

    def lazy(self) -> pl.LazyFrame:
        """Return a lazy frame of the rows. Any other engine fetches them, a batch at a time."""
        if self._stand_in is None:
            return pl.DataFrame(height=self._rows).lazy()
        return pl.LazyFrame().pipe_with_schema(self._source)

    def _source(self, *unused: object) -> pl.LazyFrame:
        """Choose what Polars plans with. It asks each time that it plans."""
        reader = _translating_for.get()
        if reader and self._stand_in and self._ranks.shares_rows_with(reader):
            return self._stand_in.scan
        return register_io_source(self._fetch, schema=self._query.schema)

    def _fetch(
        self,
        columns: list[str] | None,
        predicate: pl.Expr | None,
        limit: int | None,
        batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        if isinstance(self._ranks, ProcessRanks) and self._ranks.size > 1:
            raise Unsupported(
                "Polars cannot fetch a result that the ranks of a job keep; collect it first"
            )
        names = columns or self._query.schema.names()
        plan = nodes.select(self._query.plan, names)
        if limit is not None:
            plan = nodes.Slice(plan, 0, limit)
        schema = pl.Schema({name: self._query.schema[name] for name in names})
        with contextlib.closing(stream_frames(self._ranks, Query(plan, schema))) as frames:
            for frame in frames:
                passing = frame if predicate is None else frame.filter(predicate)
                yield passing.drop(names) if columns == [] else passing

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}: {dtype}" for name, dtype in self._query.schema.items())
        return f"<spanmem.polars.KeptResult of {self._rows:,} rows: {columns}>"


def keep(engine: object, ranks: Ranks, query: Query, on_end: Callable[[str], None]) -> KeptResult:
    """Run a query, and leave its rows on the ranks. ``on_end`` gets the account of the run."""
    rows = KeptRows(ranks.new_token(), query.plan.schema, ranks.held)
    weakref.finalize(rows, ranks.release, rows.token)
    on_end(ranks.run(jobs.keep, query.plan, rows.token))
    return KeptResult(engine, ranks, Query(nodes.InMemory(rows), query.schema))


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
