"""Lazy frames of files that are read by spanmem's own rules, for ``spanmem sql``."""

from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.scan.source import FileSource
from spanmem.polars import dtypes
from spanmem.polars._execution.plan_frames import PlanFrame
from spanmem.polars._execution.ranks import Ranks
from spanmem.polars._sources.stand_ins import IntegerStatistics
from spanmem.polars._translation.builder import project
from spanmem.polars._translation.plans import Query
from spanmem.query.expr.nodes import column
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.logical.nodes import Scan
from spanmem.table import types
from spanmem.table.layout import as_large

_GUESSED_VALUE_BYTES = 8


def lazy_frame_of(engine: object, ranks: Ranks, source: FileSource) -> pl.LazyFrame:
    """Return a lazy frame of a source's rows, in the dtypes that Polars has for its types."""
    schema = pl.Schema({field.name: dtypes.to_polars(field.type) for field in source.schema})
    wanted = dtypes.to_arrow_schema(schema)
    # Text is stored alike in all of Arrow's layouts, so it need only be called something else.
    fields = [
        own.with_type(polars.type) if as_large(own.type) == polars.type else own
        for own, polars in zip(source.schema, wanted, strict=True)
    ]
    any_source: Any = source
    scan = Scan(replace(any_source, schema=pa.schema(fields)))
    columns = {field.name: cast(column(scan.schema, field.name), field.type) for field in wanted}
    rows = source.rows
    if rows is None:
        rows = source.nbytes // (_GUESSED_VALUE_BYTES * len(schema)) + 1
    query = Query(project(scan, columns), schema)
    return PlanFrame(engine, ranks, query, rows, _statistics(source)).lazy()


def _statistics(source: FileSource) -> dict[str, IntegerStatistics]:
    """Gather the ranges of a Parquet table's integers and dates, by which Polars orders joins."""
    if not isinstance(source, ParquetSource) or not source.plan.row_groups:
        return {}
    statistics = {}
    for field in source.schema:
        is_date = pa.types.is_date32(field.type)
        if not (is_date or pa.types.is_integer(field.type)):
            continue
        zones = source.zone_map(field.name, source.plan.row_groups)
        if zones.has_bounds.all() and zones.factor == 1:
            nulls = None if zones.may_have_nulls.any() else 0
            least, greatest = int(zones.bounds.min()), int(zones.bounds.max())
            unit = types.DAY if is_date else 1
            statistics[field.name] = IntegerStatistics(nulls, least // unit, greatest // unit)
    return statistics
