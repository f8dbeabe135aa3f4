"""Lazy frames of files that are read by spanmem's own rules, for ``spanmem sql``."""

from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.scan.source import FileSource
from spanmem.polars import dtypes
from spanmem.polars._execution import jobs
from spanmem.polars._execution.plan_frames import PlanFrame
from spanmem.polars._execution.ranks import Ranks
from spanmem.polars._sources.stand_ins import IntegerStatistics
from spanmem.polars._translation.builder import project
from spanmem.polars._translation.plans import Query
from spanmem.polars.expressions import as_enum
from spanmem.query.expr.nodes import Expr, column
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.logical import nodes
from spanmem.table import types
from spanmem.table.layout import as_large, storage_of

_GUESSED_VALUE_BYTES = 8


def lazy_frame_of(engine: object, ranks: Ranks, source: FileSource) -> pl.LazyFrame:
    """Return a lazy frame of a source's rows, in the dtypes that Polars has for its types."""
    schema = pl.Schema({field.name: _dtype_of(field, ranks, source) for field in source.schema})
    wanted = dtypes.to_arrow_schema(schema)
    # Text is stored alike in all of Arrow's layouts, and an extension type as its storage is. So
    # these need only be called something else.
    fields = [
        own.with_type(polars.type) if _is_same_storage(own.type, polars.type) else own
        for own, polars in zip(source.schema, wanted, strict=True)
    ]
    any_source: Any = source
    scan = nodes.Scan(replace(any_source, schema=pa.schema(fields)))
    columns = {name: _as_dtype(column(scan.schema, name), dtype) for name, dtype in schema.items()}
    rows = source.rows
    if rows is None:
        rows = source.nbytes // (_GUESSED_VALUE_BYTES * len(schema)) + 1
    query = Query(project(scan, columns), schema)
    return PlanFrame(engine, ranks, query, rows, _statistics(source)).lazy()


def _dtype_of(field: pa.Field, ranks: Ranks, source: FileSource) -> Any:
    """Return a column's dtype. Ordered categories become an Enum, so that they keep their order."""
    type = field.type
    if types.has_category_order(type) and types.is_string(type.value_type):
        return pl.Enum(_categories(field.name, ranks, source))
    try:
        dtype = dtypes.to_polars(storage_of(type))
        dtypes.to_arrow(dtype)
        if pl.Struct([]) not in dtypes.parts_of(dtype):
            return dtype
    except Unsupported:
        pass
    raise Unsupported(
        f"Polars' SQL has no type for the column {field.name!r} of {source.name}, which is {type}; "
        "write the table without it, or with another type"
    )


def _categories(name: str, ranks: Ranks, source: FileSource) -> list[str]:
    """Read a column's categories, in order. No footer has them, and each file may have others."""
    values = nodes.Distinct(nodes.select(nodes.Scan(source), [name]), (name,))
    table, _ = ranks.run(jobs.collect, nodes.Sort(values, (nodes.SortKey(name),)))
    assert table is not None
    categories: list[str] = table[name].combine_chunks().dictionary.drop_null().to_pylist()
    return categories


def _is_same_storage(own: pa.DataType, wanted: pa.DataType) -> bool:
    stored = storage_of(own)
    return bool((as_large(stored) or stored) == wanted)


def _as_dtype(value: Expr, dtype: Any) -> Expr:
    if isinstance(dtype, pl.Enum):
        return as_enum(cast(value, pa.large_string()), dtype, "strict")
    return cast(value, dtypes.to_arrow(dtype))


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
