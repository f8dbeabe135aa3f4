"""Plans our Parquet reader so that it gives what Polars' would."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import DamagedData, Unsupported
from spanmem.io.parquet.reader.planning import ParquetScanPlan, plan_scan
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.schema.unification import FileColumns
from spanmem.polars import dtypes
from spanmem.polars._sources.files import PLACEHOLDER, FileSet, check_options
from spanmem.polars.expressions import as_enum
from spanmem.query.expr.nodes import Expr, column
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table.layout import as_large

_UNDERSTOOD = ("schema", "parallel", "low_memory", "use_statistics")


def parquet_plan(files: FileSet, options: Mapping[str, Any]) -> LogicalPlan:
    """Return the plan of the files' rows. Raises `Unsupported` where Polars would cast or raise."""
    check_options("Parquet", options, _UNDERSTOOD)
    stored = pa.schema([(name, _read_as(dtype)) for name, dtype in files.stored.items()])
    try:
        plan = plan_scan(files.listing, None, stored.names, stored)
    except DamagedData:
        raise
    except (KeyError, ValueError) as error:
        raise Unsupported(f"the scan of these Parquet files ({error})") from None
    _check_files(plan.unified.files, files, options["schema"])
    plan = replace(plan, trusts_statistics=options["use_statistics"])

    constants = {
        name: values.to_arrow().cast(_read_as(values.dtype))
        for name, values in files.constants.items()
    }
    if not stored and not constants:
        constants[PLACEHOLDER] = pa.repeat(True, len(files.listing.files))
    schema = pa.schema([*stored, *((name, values.type) for name, values in constants.items())])
    scan = nodes.Scan(ParquetSource(_with_constants(plan, constants, schema), schema))

    wanted = {**files.stored, **{name: values.dtype for name, values in files.constants.items()}}
    if not any(isinstance(dtype, pl.Enum) for dtype in wanted.values()):
        return scan
    columns = ((name, _as_dtype(column(schema, name), dtype)) for name, dtype in wanted.items())
    return nodes.Project(scan, tuple(columns))


def _read_as(dtype: Any) -> pa.DataType:
    """An Enum is read as text, since a row group's dictionary need not have its order."""
    return pa.large_string() if isinstance(dtype, pl.Enum) else dtypes.to_arrow(dtype)


def _as_dtype(value: Expr, dtype: Any) -> Expr:
    return as_enum(value, dtype, "strict") if isinstance(dtype, pl.Enum) else value


def _check_files(found: list[FileColumns], files: FileSet, given_schema: Any) -> None:
    """Refuse files whose columns Polars would convert, or for which it would raise."""
    expected = set(given_schema["fields"] if given_schema else found[0].schema.names)
    for file in {id(file.schema): file for file in reversed(found)}.values():
        extra = [name for name in file.schema.names if name not in expected]
        if extra and not files.ignores_extra:
            raise Unsupported(f"the scan of {file.label}, which has the extra column {extra[0]!r}")
        for name, dtype in files.stored.items():
            if not file.stores(name):
                if not files.inserts_missing:
                    raise Unsupported(f"the scan of {file.label}, which lacks {name!r}")
            elif not _is_read_as(type := file.schema.field(name).type, dtype):
                raise Unsupported(f"reading {name!r} of {file.label}, which is {type}, as {dtype}")


def _is_read_as(stored: pa.DataType, dtype: Any) -> bool:
    """Say whether Polars gives a stored column this dtype with no cast."""
    if (as_large(stored) or stored) == dtypes.to_arrow(dtype) or pa.types.is_null(stored):
        return True
    natural = dtypes.to_polars(stored)
    return bool(natural == dtype or (natural == pl.Categorical and isinstance(dtype, pl.Enum)))


def _with_constants(
    plan: ParquetScanPlan, constants: dict[str, pa.Array], schema: pa.Schema
) -> ParquetScanPlan:
    """Add the columns that come from the paths. They hide stored columns of the same names."""
    if not constants:
        return plan
    files = [
        replace(file, schema=pa.schema(f for f in file.schema if f.name not in constants))
        if any(map(file.stores, constants))
        else file
        for file in plan.unified.files
    ]
    unified = replace(
        plan.unified, schema=schema, files=files, folders=constants, constants=constants
    )
    return replace(plan, unified=unified)
