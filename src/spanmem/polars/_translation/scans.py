"""Translates the scans of files and of frames in memory."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars._private_api import as_frame
from spanmem.polars._sources import stand_ins
from spanmem.polars._sources.files import FileSet, list_files
from spanmem.polars._sources.frames import frame_plan
from spanmem.polars._sources.parquet import parquet_plan
from spanmem.polars._sources.text.formats import csv_source, json_lines_source
from spanmem.polars._translation.aggregates import COUNT_ROWS
from spanmem.polars._translation.builder import (
    PlanBuilder,
    filtered,
    project,
    rows_reached,
    sliced,
    with_row_index,
)
from spanmem.query.expr.nodes import column
from spanmem.query.functions.scalar.casts import cast
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan

_TABLE_FORMAT_OPTIONS = ("column_mapping", "default_values", "deletion_files")
_CLOUD_TUNING = ("file_cache_ttl", "retry_config", "rate_limit_config")


def translate_frame(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    if viewed.selection is not None:
        raise Unsupported("a filter inside the scan of a frame")
    frame = as_frame(viewed.df)
    names = list(builder.polars_plan.schema())
    frame = frame[names] if names else pl.DataFrame(height=frame.height)
    return _with_stable_names(builder, frame_plan(frame), names)


def translate_scan(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    """Read the files, and then number, slice and filter their rows, in Polars' order."""
    options = viewed.file_options
    schema = builder.polars_plan.schema()
    index_name, index_offset = options.row_index or (None, 0)
    wanted = {name: dtype for name, dtype in schema.items() if name != index_name}
    plan = stand_ins.plan_of(viewed.paths)
    if plan is None:
        plan = _read_files(viewed, wanted)
    plan = nodes.select(plan, list(wanted))
    if index_name in schema:
        plan = with_row_index(plan, index_name, index_offset)
    plan = sliced(_with_stable_names(builder, plan, list(schema)), options.n_rows)
    if viewed.predicate is not None:
        plan = filtered(plan, builder.expression(viewed.predicate.node, plan))
    return plan


def translate_count(builder: PlanBuilder, paths: list[str], scan_type: Any) -> LogicalPlan:
    """Translate the count of some files' rows, for which Polars has a node of its own."""
    ((name, dtype),) = builder.polars_plan.schema().items()
    rows = stand_ins.plan_of(paths)
    if rows is None:
        format, options = _format_and_options(paths, scan_type)
        files = FileSet(list_files(paths), {}, {}, inserts_missing=True, ignores_extra=True)
        rows = _plan_of_format(format, options, files, None)
    counted = nodes.Aggregate(rows, (), (("rows", COUNT_ROWS),))
    count = cast(column(counted.schema, "rows"), dtypes.to_arrow(dtype))
    return project(counted, {builder.polars_plan.stable_name(name): count})


def _read_files(viewed: Any, wanted: Mapping[str, Any]) -> LogicalPlan:
    options = viewed.file_options
    format, format_options = _format_and_options(viewed.paths, viewed.scan_type)
    for name in _TABLE_FORMAT_OPTIONS:
        if getattr(options, name) is not None:
            raise Unsupported(f"the scan of a Delta or an Iceberg table, with {name}")
    if not viewed.paths:  # Polars has ruled them all out.
        return frame_plan(pl.DataFrame(schema=wanted, height=0))

    constants = {} if viewed.hive_parts is None else as_frame(viewed.hive_parts).to_dict()
    if options.include_file_paths:
        constants[options.include_file_paths] = pl.Series(viewed.paths)
    files = FileSet(
        listing=list_files(viewed.paths),
        stored={name: dtype for name, dtype in wanted.items() if name not in constants},
        constants={
            name: constants[name].cast(wanted[name]) for name in wanted if name in constants
        },
        inserts_missing=options.missing_columns_policy == "insert",
        ignores_extra=options.extra_columns_policy == "ignore",
    )
    return _plan_of_format(format, format_options, files, rows_reached(options.n_rows))


def _plan_of_format(
    format: str, options: dict[str, Any], files: FileSet, limit: int | None
) -> LogicalPlan:
    """Return a plan with at least the files' wanted columns, and their first ``limit`` rows."""
    if format == "parquet":
        return parquet_plan(files, options)
    if format == "csv":
        return nodes.Scan(csv_source(files, options, limit))
    if format == "ndjson":
        return nodes.Scan(json_lines_source(files, options, limit))
    raise Unsupported(f"the scan of {format} files")


def _format_and_options(paths: list[str], scan_type: Any) -> tuple[str, dict[str, Any]]:
    """Read a scan's options, and refuse remote files that we would reach in another way."""
    format, options, *cloud = scan_type
    remote = [path for path in paths if "://" in path and not path.startswith("file://")]
    if remote:
        if not (cloud and all(path.startswith("s3://") for path in remote)):
            raise Unsupported(f"the scan of {format} files at {remote[0].partition('://')[0]}://")
        if _is_set(json.loads(cloud[0])):
            raise Unsupported("a scan with storage_options or a credential_provider")
    return format, json.loads(options)


def _is_set(cloud_option: Any) -> bool:
    """Say whether any option, at any depth, changes where requests go or how they are signed."""
    if not isinstance(cloud_option, dict):
        return bool(cloud_option)
    return any(_is_set(part) for name, part in cloud_option.items() if name not in _CLOUD_TUNING)


def _with_stable_names(builder: PlanBuilder, plan: LogicalPlan, names: list[str]) -> LogicalPlan:
    stable_name = builder.polars_plan.stable_name
    return project(plan, {stable_name(name): column(plan.schema, name) for name in names})
