"""Lazy frames over our own plans, such as the rows that the ranks keep."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import polars as pl
from polars.io.plugins import register_io_source

from spanmem.errors import Unsupported
from spanmem.polars._execution.batches import stream_frames
from spanmem.polars._execution.ranks import ProcessRanks, Ranks
from spanmem.polars._sources.stand_ins import IntegerStatistics, StandIn
from spanmem.polars._translation.plans import Query, translate
from spanmem.query.logical import nodes

_translating_for: ContextVar[Ranks | None] = ContextVar("spanmem translation", default=None)


def translate_for(ranks: Ranks, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> Query:
    """Translate a query for some ranks, which then read the rows that they keep in place."""
    previous = _translating_for.set(ranks)
    try:
        return translate(lf, flags)
    finally:
        _translating_for.reset(previous)


class PlanFrame:
    """The source of a lazy frame of a query's rows. The frame keeps this and ``engine`` alive.

    A translation for the same ranks sees a stand-in. Any other reader fetches the rows from them.
    """

    def __init__(
        self,
        engine: object,
        ranks: Ranks,
        query: Query,
        rows: int,
        statistics: Mapping[str, IntegerStatistics],
    ) -> None:
        self.ranks = ranks
        self.query = query
        self.rows = rows
        self._engine = engine
        self._stand_in = (
            StandIn(query.plan, query.schema, rows, statistics) if query.schema else None
        )

    def lazy(self) -> pl.LazyFrame:
        if self._stand_in is None:
            return pl.DataFrame(height=self.rows).lazy()
        return pl.LazyFrame().pipe_with_schema(self._source)

    def _source(self, *unused: object) -> pl.LazyFrame:
        """Choose what Polars plans with. It asks each time that it plans."""
        reader = _translating_for.get()
        if reader and self._stand_in and self.ranks.shares_rows_with(reader):
            return self._stand_in.scan
        return register_io_source(self._fetch, schema=self.query.schema)

    def _fetch(
        self,
        columns: list[str] | None,
        predicate: pl.Expr | None,
        limit: int | None,
        batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        if isinstance(self.ranks, ProcessRanks) and self.ranks.size > 1:
            raise Unsupported(
                "Polars cannot fetch rows that a job's ranks keep; collect them first"
            )
        names = columns or self.query.schema.names()
        plan = nodes.select(self.query.plan, names)
        if limit is not None:
            plan = nodes.Slice(plan, 0, limit)
        schema = pl.Schema({name: self.query.schema[name] for name in names})
        with contextlib.closing(stream_frames(self.ranks, Query(plan, schema))) as frames:
            for frame in frames:
                passing = frame if predicate is None else frame.filter(predicate)
                yield pl.DataFrame(height=passing.height) if columns == [] else passing
